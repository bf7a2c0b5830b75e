"""Packed sequences and nested tensors, held as the padded tensors that they were made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.loaders.pytorch.decompositions import DECOMPOSITIONS
from compiler.loaders.pytorch.operators.arguments import refusal
from compiler.loaders.pytorch.replay.numbers import Number

_ENCODER_LAYER = DECOMPOSITIONS[torch.ops.aten._transformer_encoder_layer_fwd.default]
_PADDING_MASK = 1
# ONNX's operator, the order in which it takes PyTorch's gates, and its settings.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


@dataclass(frozen=True)
class Packed:
    padded: Any  # [steps, batch, ...]
    lengths: Any


@dataclass(frozen=True)
class BatchSizes:
    """How many sequences are still running at each step. Models ask only for its first element and its length."""

    lengths: Any

    def longest(self) -> Any:
        longest = self.lengths.max().item()
        torch._check(longest >= 1)
        return longest


@dataclass(frozen=True)
class Nested:
    padded: Any  # [batch, steps, width]
    present: Any  # [batch, steps]
    is_nested: Any  # false where PyTorch would have taken its ordinary path, which does not clear the padding


STAND_INS = (Packed, BatchSizes, Nested)


def _pack(x: Any, lengths: Any, batch_first: bool) -> tuple[Packed, BatchSizes]:
    return Packed(x.transpose(0, 1) if batch_first else x, lengths), BatchSizes(lengths)


def _unpack(packed: Packed, sizes: BatchSizes, batch_first: bool, padding: Any, total: Any) -> tuple[Any, Any]:
    steps = torch.arange(sizes.longest() if isinstance(total, int) and total <= 0 else total)
    padded = packed.padded.index_select(0, steps.clamp(max=packed.padded.shape[0] - 1))
    present = (steps[:, None] < packed.lengths)[(..., *[None] * (padded.dim() - 2))]
    padded = padded.masked_fill(~present, padding)
    return padded.transpose(0, 1) if batch_first else padded, packed.lengths


def _layer(name: str, packed: Packed, weights: Sequence[Sequence[Any]], states: Sequence[Any]) -> Sequence[Any]:
    """`weights` has those of each direction. Returns the outputs of every step, and then the last states."""
    kind, order, settings = _CELLS[name]
    steps, batch, _ = packed.padded.shape
    ways, _, width = states[0].shape

    def joined(*places: int) -> Any:
        return torch.stack(
            [torch.cat([own[i].chunk(len(order))[gate] for i in places for gate in order]) for own in weights]
        )

    operands = [packed.padded, joined(0), joined(1), joined(2, 3) if len(weights[0]) > 2 else None]
    settings = {key: value * ways if key == "activations" else value for key, value in settings.items()}
    outputs, *last = torch.onnx.ops.symbolic_multi_out(
        kind,
        [*operands, packed.lengths.to(torch.int32), *states],
        {"hidden_size": width, "direction": "bidirectional" if ways == 2 else "forward", **settings},
        dtypes=[packed.padded.dtype] * (1 + len(states)),
        shapes=[[steps, ways, batch, width], *[[ways, batch, width]] * len(states)],
    )
    return [outputs.transpose(1, 2).flatten(2), *last]


def _recur(name: str, packed: Packed, _: BatchSizes, start: Any, weights: list[Any], *settings: Any) -> tuple[Any, ...]:
    has_biases, layers, _, _, bidirectional = settings
    each = 4 if has_biases else 2
    ways = 1 + bidirectional
    if len(weights) != layers * ways * each:
        raise refusal(name, ", with projections, on a packed sequence")
    groups = [weights[first : first + each] for first in range(0, len(weights), each)]
    ends = []
    for first in range(0, layers * ways, ways):
        states = [state[first : first + ways] for state in (start if name == "lstm" else [start])]
        outputs, *last = _layer(name, packed, groups[first : first + ways], states)
        packed = replace(packed, padded=outputs)
        ends.append(last)
    return packed, *(torch.cat(states) for states in zip(*ends, strict=True))


def nest(x: Any, present: Any, was_asked: bool) -> Nested:
    """PyTorch takes all padding to come last. A script asks first whether it does, and otherwise does not nest."""
    leading = torch.arange(x.shape[1]) < present.sum(1, keepdim=True)
    if was_asked:
        return Nested(x, present, (leading == present).all())
    return Nested(x, leading, torch.ones((), dtype=torch.bool))


def _encoder_layer(x: Any, *settings: Any) -> Any:
    if not isinstance(x, Nested):
        return NotImplemented
    return replace(x, padded=_ENCODER_LAYER(x.padded, *settings[:17], ~x.present, _PADDING_MASK))


def _unnest(x: Nested, padding: float, shape: Any) -> Any:
    if shape is None:
        raise refusal("to_padded_tensor", ", without a size")
    return x.padded.masked_fill((~x.present & x.is_nested)[..., None], padding)


def on_stand_in(kind: str, first: Any, *rest: Any) -> Any:
    """The other operators that a stand-in may meet."""
    name = kind.partition("::")[2]
    match first, name, rest:
        case Packed(), _, _ if name in _CELLS:
            return _recur(name, first, *rest)
        case BatchSizes(), "select", (0, 0):
            return Number(first.lengths.shape[0], torch.int64)
        case BatchSizes(), "size", (0,):
            return first.longest()
        case Packed() | BatchSizes(), "dropout" | "to" | "cpu" | "data", _ if name != "to" or isinstance(
            first, BatchSizes
        ):
            return first
        case Packed(), "dim", _:
            return first.padded.dim() - 1
        case Packed(), "size", (-1,):
            return first.padded.shape[-1]
        case Nested(), "is_nested", _:
            return True
        case Packed() | Nested(), "dtype" | "device" | "dim" | "requires_grad" | "is_cuda" | "is_cpu", _:
            return NotImplemented
    raise refusal(name, ", on a nested tensor" if isinstance(first, Nested) else ", on a packed sequence")


OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::_pack_padded_sequence": _pack,
    "aten::_pad_packed_sequence": _unpack,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
    "aten::to_padded_tensor": _unnest,
}
