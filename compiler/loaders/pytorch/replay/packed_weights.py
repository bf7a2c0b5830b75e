"""The layers that `quantize_dynamic` makes, whose weights are held by opaque objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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


def _dynamic_linear(x: Any, packed: Any, reduce_range: bool = False) -> Any:
    with for_real():
        weights, bias = torch.ops.quantized.linear_unpack(packed)
        per_channel = weights.qscheme() in (torch.per_channel_affine, torch.per_channel_symmetric)
        scales = weights.q_per_channel_scales().float() if per_channel else torch.tensor([weights.q_scale()])
        zeros = weights.q_per_channel_zero_points() if per_channel else torch.tensor(weights.q_zero_point())
        zeros = zeros.to(torch.int8) if zeros.any() else None
        numbers = weights.int_repr().T.contiguous()
        bias = None if bias is None else bias.detach()
    steps, scale, zero = _quantised(x, 127 if reduce_range else 255)
    shape = [*x.shape[:-1], numbers.shape[1]]
    totals = torch.onnx.ops.symbolic("MatMulInteger", [steps, numbers, zero, zeros], dtype=torch.int32, shape=shape)
    y = totals.float() * (scale * scales)
    return y if bias is None else y + bias


def _half_linear(x: Any, packed: Any) -> Any:
    with for_real():
        weights, bias = torch.ops.quantized.linear_unpack_fp16(packed)
        weights, bias = weights.half(), None if bias is None else bias.detach()
    return torch.nn.functional.linear(x, weights.float(), bias)


OPERATORS: dict[str, Callable[..., Any]] = {
    "quantized::linear_dynamic": _dynamic_linear,
    "quantized::linear_relu_dynamic": lambda *operands: _dynamic_linear(*operands).relu(),
    "quantized::linear_dynamic_fp16": _half_linear,
    "quantized::linear_relu_dynamic_fp16": lambda *operands: _half_linear(*operands).relu(),
}
