"""The layers that `quantize_dynamic` makes, whose weights are held by opaque objects."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from compiler.loaders.pytorch.replay.numbers import for_real

_LEAST_SCALE = 6.1e-5  # FBGEMM's, which is float16's smallest normal number
_SCALE_OF_ZEROS = 0.1


def _quantised(x: Any, most: int) -> tuple[Any, Any, Any]:
    """The steps, scale and zero point that PyTorch chooses for the whole of `x`."""
    low = x.min().clamp(max=0).double()
    natural = (x.max().clamp(min=0).double() - low) / most
    natural = torch.where(natural == 0, _SCALE_OF_ZEROS, natural)
    zero = (-low / natural).round().to(torch.uint8)
    scale = natural.clamp(min=_LEAST_SCALE).float()
    limited = torch.minimum(x, (most - zero.float()) * scale)
    steps = torch.onnx.ops.symbolic("QuantizeLinear", [limited, scale, zero], dtype=torch.uint8, shape=x.shape)
    return steps, scale, zero


def _integer_product(most: int, x: Any, numbers: Any, scales: Any, bias: Any, zeros: Any = None) -> Any:
    steps, scale, zero = _quantised(x, most)
    shape = [*x.shape[:-1], numbers.shape[1]]
    totals = torch.onnx.ops.symbolic("MatMulInteger", [steps, numbers, zero, zeros], dtype=torch.int32, shape=shape)
    return totals.float() * (scale * scales) + bias


def _half_product(x: Any, weights: Any, bias: Any) -> Any:
    return torch.nn.functional.linear(x, weights.float(), bias)


class Linear(NamedTuple):
    """The tensors stand apart from the function, since a loop's body must be given them as arguments."""

    function: Callable[..., Any]
    tensors: tuple[Any, ...]

    def __call__(self, x: Any) -> Any:
        return self.function(x, *self.tensors)


def _bias(bias: Any, weights: Any) -> Any:
    return torch.zeros(len(weights)) if bias is None else bias.detach()


def integer_linear(packed: Any, reduce_range: bool = False) -> Linear:
    with for_real():
        weights, bias = torch.ops.quantized.linear_unpack(packed)
        per_channel = weights.qscheme() in (torch.per_channel_affine, torch.per_channel_symmetric)
        scales = weights.q_per_channel_scales().float() if per_channel else torch.tensor([weights.q_scale()])
        zeros = weights.q_per_channel_zero_points() if per_channel else torch.tensor(weights.q_zero_point())
        tensors = weights.int_repr().T.contiguous(), scales, _bias(bias, weights)
        given_zeros = (zeros.to(torch.int8),) if zeros.any() else ()
    return Linear(partial(_integer_product, 127 if reduce_range else 255), (*tensors, *given_zeros))


def half_linear(packed: Any) -> Linear:
    with for_real():
        weights, bias = torch.ops.quantized.linear_unpack_fp16(packed)
        return Linear(_half_product, (weights.half(), _bias(bias, weights)))


def _dynamic_linear(x: Any, packed: Any, reduce_range: bool = False) -> Any:
    return integer_linear(packed, reduce_range)(x)


def _dynamic_half_linear(x: Any, packed: Any) -> Any:
    return half_linear(packed)(x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "quantized::linear_dynamic": _dynamic_linear,
    "quantized::linear_relu_dynamic": lambda *operands: _dynamic_linear(*operands).relu(),
    "quantized::linear_dynamic_fp16": _dynamic_half_linear,
    "quantized::linear_relu_dynamic_fp16": lambda *operands: _dynamic_half_linear(*operands).relu(),
}
