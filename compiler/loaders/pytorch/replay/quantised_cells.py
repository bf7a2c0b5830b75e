"""The LSTM and GRU that `quantize_dynamic` makes.

PyTorch quantises a layer's whole input at once, and its hidden state afresh at each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import refusal
from compiler.loaders.pytorch.replay.numbers import for_real
from compiler.loaders.pytorch.replay.packed_weights import Linear, half_linear, integer_linear
from compiler.loaders.pytorch.replay.sequences import Packed

# Takes the products of the input and of the hidden state, and then the states. The hidden one comes first.
Cell = Callable[..., list[Any]]


def _lstm(given: Any, own: Any, _: Any, memory: Any) -> list[Any]:
    admit, keep, new, show = (given + own).chunk(4, -1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
    return [show.sigmoid() * memory.tanh(), memory]


def _gru(given: Any, own: Any, hidden: Any) -> list[Any]:
    (reset, update, new), (own_reset, own_update, own_new) = given.chunk(3, -1), own.chunk(3, -1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [(hidden - new) * (update + own_update).sigmoid() + new]


def _linears(parameters: Any) -> list[Linear]:
    """That of the input, and that of the hidden state."""
    with for_real():
        (kind, _, _, reduce_range, packed), _ = parameters.__getstate__()
    if kind == "quantized_fp16":
        return list(map(half_linear, packed))
    if kind != "quantized_dynamic":
        raise refusal("quantized_lstm", ", with weights from before PyTorch 1.5")
    return [integer_linear(each, any(reduce_range)) for each in packed]


def _direction(cell: Cell, x: Any, parameters: Any, start: list[Any]) -> Sequence[Any]:
    """The last states, and then the output of every step."""
    of_input, of_hidden = _linears(parameters)

    def step(*operands: Any) -> list[Any]:
        states, (given, *weights) = operands[: len(start)], operands[len(start) :]
        following = cell(given, of_hidden.function(states[0], *weights), *states)
        return [*following, following[0].clone()]

    return torch.ops.higher_order.scan(step, start, [of_input(x)], tuple(map(torch.clone, of_hidden.tensors)))


def _recur(cell: Cell, x: Any, start: Any, *settings: Any) -> tuple[Any, ...]:
    if isinstance(x, Packed):
        raise refusal("quantized_lstm" if cell is _lstm else "quantized_gru", ", on a packed sequence")
    parameters, _, layers, _, _, bidirectional, batch_first, *_ = settings
    states = start if cell is _lstm else [start]
    ways = 1 + bidirectional
    x = x.transpose(0, 1) if batch_first else x
    ends = []
    for layer in range(layers):
        outputs = []
        for backwards in range(ways):
            number = layer * ways + backwards
            own = [state[number].clone() for state in states]
            *last, steps = _direction(cell, x.flip(0) if backwards else x, parameters[number], own)
            outputs.append(steps.flip(0) if backwards else steps)
            ends.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::quantized_lstm": partial(_recur, _lstm),
    "aten::quantized_gru": partial(_recur, _gru),
}
