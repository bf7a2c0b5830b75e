"""ConvTranspose, as an ordinary convolution with no multiplications by inserted zeros.

Along an axis of stride s, output s * q + r is the sum over j of input[q - j] * weight[s * j + r]. So each of the s
phases r is a convolution with every s-th weight. One Conv computes all phases as channels, which are then interleaved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.ir.narrow import NarrowWeights
from compiler.ir.sizes import Size, ceildiv, estimate, maximum, product


def _flat(pairs: Any) -> list[Any]:
    return list(chain.from_iterable(pairs))


def _dilated(node: OnnxNode, weights: Tensor, dilations: Sequence[int]) -> Tensor:
    """The weights with zeros between their taps, and after the last."""
    o = node.ops
    channels, kernel = node.shape(1)[:2], node.shape(1)[2:]
    if set(dilations) == {1}:
        return weights
    spaced = o.Reshape(weights, [*channels, *_flat((size, 1) for size in kernel)])
    padded = o.Pad(spaced, [*[0] * (2 + 2 * len(kernel)), 0, 0, *_flat((0, step - 1) for step in dilations)])
    return o.Reshape(padded, [*channels, *(size * step for size, step in zip(kernel, dilations, strict=True))])


def _phase_weights(node: OnnxNode, weights: Tensor, strides: Sequence[int], groups: int) -> Tensor:
    """[channels, filters / groups, *kernel] as [groups * phases * filters / groups, channels / groups, *taps]."""
    o, (channels, filters, *kernel) = node.ops, node.context.shape(weights)
    rank, taps = len(kernel), [ceildiv(size, step) for size, step in zip(kernel, strides, strict=True)]
    extra = [count * step - size for count, step, size in zip(taps, strides, kernel, strict=True)]
    weights = o.Pad(weights, [*[0] * (rank + 4), *extra]) if any(extra) else weights
    weights = o.Reshape(weights, [groups, channels // groups, filters, *_flat(zip(taps, strides, strict=True))])
    tap_axes = [3 + 2 * i for i in range(rank)]
    weights = o.Slice(weights, [-1] * rank, [-(2**63)] * rank, tap_axes, [-1] * rank)
    weights = o.Transpose(weights, perm=[0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes])
    return o.Reshape(weights, [groups * product(strides) * filters, channels // groups, *taps])


def _arranged(weights: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `arrange`, which moves weights and adds zeros. Integers with a scale for each filter stay narrow."""
    if not isinstance(weights, NarrowWeights):
        return arrange(weights)
    if weights.scale is None or weights.group > 1 or not weights.varies_only_along(1) or weights.scale.min() < 0:
        return arrange(weights.widened())
    steps = arrange(weights.centred("int32"))
    scales = arrange(np.broadcast_to(weights.scale, weights.shape).copy())
    scale = scales.max(axis=tuple(range(1, scales.ndim)), keepdims=True)
    narrowest = np.result_type(np.min_scalar_type(min(steps.min(), -1)), np.min_scalar_type(-steps.max() - 1))
    return NarrowWeights(steps.astype(narrowest), weights.dtype, scale)


def _crop(node: OnnxNode, full: Sequence[Size], strides: Sequence[int]) -> tuple[list[Size], list[Size]]:
    """Where the output starts within the full result, and its size."""
    space, rank, mode = node.shape()[2:], len(full), node.attribute("auto_pad", "NOTSET")
    wanted: list[Size] = node.attribute("output_shape", [])[-rank:]
    if not wanted and mode.startswith("SAME"):
        wanted = [extent * step for extent, step in zip(space, strides, strict=True)]
    if not wanted:
        pads = node.attribute("pads", [0] * 2 * rank)
        return pads[:rank], [extent - pads[i] - pads[rank + i] for i, extent in enumerate(full)]
    totals = [maximum(have - want, 0) for have, want in zip(full, wanted, strict=True)]
    return [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals], wanted


def conv_transpose(node: OnnxNode) -> Tensor:
    o, (batch, _, *space), (_, filters, *kernel) = node.ops, node.shape(), node.shape(1)
    rank, groups = len(space), node.attribute("group", 1)
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    if min(*strides, *dilations, groups) < 1 or min(node.attribute("pads", [0])) < 0:
        raise node.invalid("strides, dilations and groups must be positive, and pads not negative")
    axes = zip(space, strides, kernel, dilations, node.attribute("output_padding", [0] * rank), strict=True)
    starts, sizes = _crop(node, [(n - 1) * s + (k - 1) * d + 1 + extra for n, s, k, d, extra in axes], strides)

    weights = _arranged(node.inputs[1], lambda x: _phase_weights(node, _dilated(node, x, dilations), strides, groups))
    before = [estimate(count) - 1 for count in node.context.shape(weights)[2:]]
    stops = [start + size for start, size in zip(starts, sizes, strict=True)]
    after = [maximum(ceildiv(stop, step) - n, 0) for stop, step, n in zip(stops, strides, space, strict=True)]
    if not all(isinstance(pad, int) for pad in after):
        raise node.unsupported("output_shape on a free dimension")
    y = o.Conv(node.inputs[0], weights, pads=before + after, group=groups)

    grid = [extent + pad for extent, pad in zip(space, after, strict=True)]
    y = o.Reshape(y, [batch, groups, *strides, filters, *grid])
    y = o.Transpose(y, perm=[0, *_flat((rank + 3 + i, 2 + i) for i in range(rank)), 1, rank + 2])
    y = o.Reshape(y, [batch, *(n * step for n, step in zip(grid, strides, strict=True)), groups * filters])
    y = o.Transpose(o.Slice(y, starts, stops, list(range(1, rank + 1))), perm=[0, rank + 1, *range(1, rank + 1)])
    return o.Add(y, o.along(node.inputs[2], 1, rank + 2)) if node.has(2) else y


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"ConvTranspose": conv_transpose}
