"""Operators that TorchScript records and the ONNX exporter lacks or gets wrong, in terms of ones that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def _convolution(x: Any, weight: Any, *settings: Any) -> Any:
    return torch.ops.aten.convolution(x, weight, *settings[:7])


def _batch_norm(
    x: Any, scale: Any, shift: Any, mean: Any, variance: Any, training: bool, _: float, epsilon: float
) -> Any:
    """The exporter would use the running statistics even in training mode."""
    shape, axes = [-1, *[1] * (x.dim() - 2)], [0, *range(2, x.dim())]
    if training:
        mean = x.mean(axes)
        variance = (x - mean.view(shape)).square().mean(axes)
    factor = (variance + epsilon).rsqrt()
    y = (x - mean.view(shape)) * (factor if scale is None else factor * scale).view(shape)
    saved = (mean, factor) if training else (x.new_zeros(0), x.new_zeros(0))
    return y if shift is None else y + shift.view(shape), *saved


def _attend(
    sources: list[Any], heads: int, weights: tuple[Any, ...], mask: Any, mask_type: int | None
) -> tuple[Any, Any]:
    projections = zip(sources, weights[0].chunk(3), weights[1].chunk(3), strict=True)
    query, key, value = (functional.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2) for parts in projections)
    scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1])
    if mask is not None:  # type 1 is a padding mask, with one row for each sequence
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf)
    attention = scores.softmax(-1)
    return functional.linear((attention @ value).transpose(1, 2).flatten(2), *weights[2:]), attention


def _multi_head_attention(query: Any, key: Any, value: Any, width: int, heads: int, *rest: Any) -> tuple[Any, Any]:
    given = dict(zip(("mask", "need_weights", "average", "mask_type"), rest[4:], strict=False))
    y, attention = _attend([query, key, value], heads, rest[:4], given.get("mask"), given.get("mask_type"))
    return y, attention.mean(1) if given.get("average", True) else attention


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    (gelu, norm_first, epsilon), (mask, mask_type) = rest[4:7], [*rest[15:], None, None][:2]

    def attention(y: Any) -> Any:
        return _attend([y] * 3, heads, rest[:4], mask, mask_type)[0]

    def feed_forward(y: Any) -> Any:
        return functional.linear(
            (functional.gelu if gelu else functional.relu)(functional.linear(y, *rest[11:13])), *rest[13:15]
        )

    for block, (scale, shift) in ((attention, rest[7:9]), (feed_forward, rest[9:11])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.native_batch_norm.default: _batch_norm,
    torch.ops.aten._convolution.default: _convolution,
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
