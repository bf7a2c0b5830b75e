"""TFLite's operators. A converter takes the writer, the operator's options, and its inputs as real numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tensorflow.operators import (
    arithmetic,
    images,
    indexing,
    matrices,
    reductions,
    scattering,
    spectra,
)
from compiler.loaders.tensorflow.operators.windows import Window, convolve_transposed
from compiler.loaders.tflite import detection

Converter = Callable[..., Any]
_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_TO_NCDHW, _TO_NDHWC, _KERNEL_3D = [0, 4, 1, 2, 3], [0, 2, 3, 4, 1], [4, 3, 0, 1, 2]
_MAX_PARTS = 4096
_PADDING = ("SAME_UPPER", "VALID")
# By the schema's number for each fused activation.
ACTIVATIONS: dict[int, Callable[[OnnxWriter, Wire], Wire]] = {
    0: lambda w, x: x,
    1: lambda w, x: w.Relu(x) if x.dtype.startswith("float") else w.Max(x, 0.0),
    2: lambda w, x: w.Clip(x, -1.0, 1.0),
    3: lambda w, x: w.Clip(x, 0.0, 6.0),
}


def _sizes(w: OnnxWriter, x: Wire) -> Any:
    return w.Reshape(w.cast(x, "int64"), [-1]) if x.data is None else x.known()


def _biased(w: OnnxWriter, y: Wire, bias: Wire | None) -> Wire:
    return y if bias is None else w.Add(y, bias)


def _window(o: Any) -> dict[str, Any]:
    return {"strides": [o.strideH, o.strideW], "auto_pad": _PADDING[o.padding]}


def conv(depthwise: bool, w: OnnxWriter, o: Any, x: Wire, kernel: Wire, bias: Wire | None = None) -> Wire:
    kernel = w.Transpose(kernel, perm=[3, 0, 1, 2] if depthwise else _TO_NCHW)
    if x.shape[3] is None or not kernel.shape[1]:
        raise UnsupportedAttributeError("a free number of channels is not supported.")
    settings = {"group": x.shape[3] // kernel.shape[1], "dilations": [o.dilationHFactor, o.dilationWFactor]}
    y = w.Conv(w.Transpose(x, perm=_TO_NCHW), kernel, **settings, **_window(o))
    return _biased(w, w.Transpose(y, perm=_TO_NHWC), bias)


def transpose_conv(w: OnnxWriter, o: Any, shape: Wire, kernel: Wire, x: Wire, bias: Wire | None = None) -> Wire:
    padding = "VALID" if _PADDING[o.padding] == "VALID" else "SAME"
    steps = zip(kernel.shape[1:3], (o.strideH, o.strideW), strict=True)
    windows = [Window(taps or 1, stride, 1, padding) for taps, stride in steps]
    kernel = w.Transpose(kernel, perm=[3, 0, 1, 2])
    y = convolve_transposed(w, w.Transpose(x, perm=_TO_NCHW), kernel, windows, [w.item(shape, 1), w.item(shape, 2)])
    return _biased(w, w.Transpose(y, perm=_TO_NHWC), bias)


def channels_first(apply: Callable[..., Wire], w: OnnxWriter, o: Any, x: Wire) -> Wire:
    return w.Transpose(apply(w, o, w.Transpose(x, perm=_TO_NCHW)), perm=_TO_NHWC)


def pool(kind: str, w: OnnxWriter, o: Any, x: Wire) -> Wire:
    return getattr(w, kind)(x, kernel_shape=[o.filterHeight, o.filterWidth], **_window(o))


def lrn(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    return w.LRN(x, size=2 * o.radius + 1, alpha=o.alpha * (2 * o.radius + 1), beta=o.beta, bias=o.bias)


def fully_connected(w: OnnxWriter, o: Any, x: Wire, weights: Wire, bias: Wire | None = None) -> Wire:
    if o and o.weightsFormat:
        raise UnsupportedAttributeError("shuffled weights are not supported.")
    rows = x if (o and o.keepNumDims) else w.Reshape(x, [-1, weights.shape[1]])
    return _biased(w, w.MatMul(rows, w.Transpose(weights)), bias)


def lstm(w: OnnxWriter, o: Any, x: Wire, *given: Wire | None) -> Wire:
    """TFLite's gates go input, forget, cell, output; ONNX's go input, output, forget, cell."""
    kernels, recurrent, peepholes, biases = given[0:4], given[4:8], given[8:11], given[11:15]
    if None in (*kernels, *recurrent, *biases) or any((*given[15:17], *given[19:])) or o.diagonalRecurrentTensors:
        raise UnsupportedAttributeError("coupled gates, projection and layer normalisation are not supported.")
    if (cell := {1: "Relu", 4: "Tanh"}.get(o.fusedActivationFunction)) is None:
        raise UnsupportedAttributeError("only tanh and relu are supported as its activation.")

    def joined(parts: Any, order: tuple[int, ...] = (0, 3, 1, 2)) -> Wire:
        return w.Unsqueeze(w.Concat(*(parts[i] for i in order), axis=0), [0])

    hidden, x = given[4].shape[0] if given[4] else 0, x if o.timeMajor else w.Transpose(x, perm=[1, 0, 2])
    weights = joined(kernels), joined(recurrent), w.Pad(joined(biases), [0, 0, 0, 4 * (hidden or 0)])
    rest = None, None, None, joined(peepholes, (0, 2, 1)) if all(peepholes) else None
    y = w.LSTM(x, *weights, *rest, hidden_size=hidden, activations=["Sigmoid", cell, cell])
    if o.cellClip > 0:
        w.annotate(neo_cell_clip=float(o.cellClip))
    return w.Squeeze(y, [1]) if o.timeMajor else w.Transpose(w.Squeeze(y, [1]), perm=[1, 0, 2])


def resize(method: images.Method, w: OnnxWriter, o: Any, x: Wire, size: Wire) -> Wire:
    return images.resize(method, w, x, size, o.alignCorners, o.halfPixelCenters)


def strided_slice(w: OnnxWriter, o: Any, x: Wire, begin: Wire, end: Wire, strides: Wire) -> Wire:
    if getattr(o, "offset", False):
        raise UnsupportedAttributeError("ends given as offsets are not supported.")
    masks = indexing.Masks(o.beginMask, o.endMask, o.ellipsisMask, o.newAxisMask, o.shrinkAxisMask)
    return indexing.strided_slice(w, masks, x, begin, end, strides)


def _parts(count: int) -> int:
    if not 1 <= count <= _MAX_PARTS:
        raise UnsupportedAttributeError(f"{count} parts are not supported.")
    return count


def split_evenly(w: OnnxWriter, x: Wire, axis: int, count: int) -> list[Wire]:
    return w.Split(x, axis=axis, num_outputs=count, outputs=_parts(count))


def split_by_lengths(w: OnnxWriter, o: Any, x: Wire, lengths: Wire, axis: Wire) -> list[Wire]:
    return indexing.split_by_lengths(w, x, lengths, axis.known()[0], _parts(o.numSplits))


def reduce_axes(kind: str, w: OnnxWriter, o: Any, x: Wire, axes: Wire) -> Wire:
    chosen = w.constant(np.array(sorted({axis % x.rank for axis in axes.known()}), np.int64))
    keep = bool(o and o.keepDims)
    if kind == "ReduceMean":
        return reductions.mean(w, x, chosen, keep)
    return getattr(w, kind)(x, chosen, keepdims=int(keep), noop_with_empty_axes=1)


def floor_divide(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> Wire:
    """LiteRT divides floats in float64, so a quotient just under a whole number does not round up to it."""
    if a.is_float:
        a, b = w.cast(a, "float64"), w.cast(b, "float64")
    return arithmetic.floor_divide(w, o, a, b)


def conv_3d(w: OnnxWriter, o: Any, x: Wire, kernel: Wire, bias: Wire | None = None) -> Wire:
    steps = {"strides": [o.strideD, o.strideH, o.strideW], "auto_pad": _PADDING[o.padding]}
    dilations = [o.dilationDFactor, o.dilationHFactor, o.dilationWFactor]
    y = w.Conv(w.Transpose(x, perm=_TO_NCDHW), w.Transpose(kernel, perm=_KERNEL_3D), dilations=dilations, **steps)
    return _biased(w, w.Transpose(y, perm=_TO_NDHWC), bias)


def transpose_conv_3d(w: OnnxWriter, o: Any, shape: Wire, kernel: Wire, x: Wire, bias: Wire | None = None) -> Wire:
    padding = "VALID" if _PADDING[o.padding] == "VALID" else "SAME"
    dilations = (o.dilationDFactor, o.dilationHFactor, o.dilationWFactor)
    axes = zip(kernel.shape[:3], (o.strideD, o.strideH, o.strideW), dilations, strict=True)
    windows = [Window(taps or 1, stride, dilation, padding) for taps, stride, dilation in axes]
    sizes = [w.item(shape, axis) for axis in (1, 2, 3)]
    y = convolve_transposed(w, w.Transpose(x, perm=_TO_NCDHW), w.Transpose(kernel, perm=_KERNEL_3D), windows, sizes)
    return _biased(w, w.Transpose(y, perm=_TO_NDHWC), bias)


def update_slice(w: OnnxWriter, o: Any, x: Wire, update: Wire, starts: Wire) -> Wire:
    """A start is moved so that the update fits."""
    inside = w.scalar(True, "bool")
    for axis in range(x.rank):
        if x.shape[axis] is None or x.shape[axis] != update.shape[axis]:
            extent, length = w.length(x, axis), w.length(update, axis)
            places = w.Sub(w.count(extent), w.Min(w.Max(w.item(starts, axis), 0), w.Sub(extent, length)))
            nearest = w.Max(w.Min(places, w.Sub(length, 1)), 0)
            update = w.Gather(update, nearest, axis=axis)
            inside = w.And(inside, w.leading(w.Equal(places, nearest), x.rank - 1 - axis))
    return w.Where(inside, update, x)


def broadcast_shapes(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> Wire:
    rank = max(a.shape[0] or 0, b.shape[0] or 0)
    a, b = (w.Pad(w.integers(x), [rank - (x.shape[0] or 0), 0], 1) for x in (a, b))
    return w.Add(a, w.Mul(w.Sub(b, a), w.Sub(1, w.Min(w.Abs(w.Sub(a, 1)), 1))))  # in arithmetic, which sizes can follow


def _square(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    return w.Mul(x, x)


def _direct(kind: str, w: OnnxWriter, o: Any, *inputs: Wire) -> Wire:
    return getattr(w, kind)(*inputs)


_SAME_NAME = "Add Sub Mul Div Abs Neg Exp Log Sqrt Sin Cos Tanh Floor Ceil Round Sign Relu Elu Less Greater Equal"
_DIRECT = {name.upper(): name for name in _SAME_NAME.split()} | {
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "CAST", "DENSIFY"), "Identity"),  # the tensors' own types do the work
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
    "SELECT_V2": "Where",
    "SHAPE": "Shape",
}
_REDUCTIONS = {"MEAN": "Mean", "SUM": "Sum", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min", "REDUCE_PROD": "Prod"}
_REDUCTIONS |= {"REDUCE_ANY": "Max", "REDUCE_ALL": "Min"}

# Where LiteRT computes something else for signed quantised types.
FIXED_POINT_CONVERTERS: dict[str, Converter] = {"RESIZE_BILINEAR": partial(resize, images.fixed_point_linear)}
CONVERTERS: dict[str, Converter] = {
    **{name: partial(_direct, kind) for name, kind in _DIRECT.items()},
    **{name: partial(reduce_axes, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    detection.NAME: detection.post_process,
    "ADD_N": arithmetic.add_all,
    "ARG_MAX": partial(reductions.position_of, "ArgMax"),
    "ARG_MIN": partial(reductions.position_of, "ArgMin"),
    "AVERAGE_POOL_2D": partial(channels_first, partial(pool, "AveragePool")),
    "BATCH_MATMUL": lambda w, o, a, b: matrices.batched_product(w, a, b, o and o.adjX, o and o.adjY),
    "BATCH_TO_SPACE_ND": indexing.batch_to_space,
    "BROADCAST_ARGS": broadcast_shapes,
    "BUCKETIZE": arithmetic.bucketize,
    "BROADCAST_TO": lambda w, o, x, shape: w.Expand(x, _sizes(w, shape)),
    "COMPLEX_ABS": spectra.magnitude,
    "CONCATENATION": lambda w, o, *parts: w.Concat(*parts, axis=o.axis),
    "CONV_2D": partial(conv, False),
    "CONV_3D": conv_3d,
    "CONV_3D_TRANSPOSE": transpose_conv_3d,
    "CUMSUM": lambda w, o, x, axis: w.CumSum(x, axis.known()[0], exclusive=int(o.exclusive), reverse=int(o.reverse)),
    "DEPTHWISE_CONV_2D": partial(conv, True),
    "DEPTH_TO_SPACE": partial(channels_first, lambda w, o, x: w.DepthToSpace(x, blocksize=o.blockSize)),
    "DYNAMIC_UPDATE_SLICE": update_slice,
    "EMBEDDING_LOOKUP": lambda w, o, ids, table: w.Gather(table, ids),
    "EXPAND_DIMS": lambda w, o, x, axis: w.Unsqueeze(x, axis.known()),
    "FILL": lambda w, o, shape, value: w.Expand(value, _sizes(w, shape)),
    "FLOOR_DIV": floor_divide,
    "FLOOR_MOD": arithmetic.floor_modulo,
    "FULLY_CONNECTED": fully_connected,
    "GATHER": lambda w, o, x, indices: indexing.gather(w, x, indices, o.axis, o.batchDims),
    "GATHER_ND": lambda w, o, x, indices: w.GatherND(x, w.cast(indices, "int64")),
    "GELU": lambda w, o, x: w.Gelu(x, approximate="tanh" if o and o.approximate else "none"),
    "IMAG": partial(spectra.part, 1),
    "L2_NORMALIZATION": lambda w, o, x: w.Div(x, w.Max(w.ReduceL2(x, [-1]), 1e-6)),
    "LEAKY_RELU": lambda w, o, x: w.LeakyRelu(x, alpha=o.alpha),
    "LOCAL_RESPONSE_NORMALIZATION": partial(channels_first, lrn),
    "MAX_POOL_2D": partial(channels_first, partial(pool, "MaxPool")),
    "MIRROR_PAD": lambda w, o, x, widths: indexing.mirror_pad(w, x, widths, repeats_edge=o.mode == 1),
    "NOT_EQUAL": lambda w, o, a, b: w.Not(w.Equal(a, b)),
    "ONE_HOT": indexing.one_hot,
    "PACK": lambda w, o, *parts: w.Concat(*(w.Unsqueeze(part, [o.axis]) for part in parts), axis=o.axis),
    "PAD": indexing.pad,
    "PADV2": indexing.pad,
    "POW": arithmetic.power,
    "RANGE": lambda w, o, *bounds: w.Range(*bounds),
    "REAL": partial(spectra.part, 0),
    "RELU6": lambda w, o, x: w.Clip(x, 0.0, 6.0),
    "RELU_0_TO_1": lambda w, o, x: w.Clip(x, 0.0, 1.0),
    "RELU_N1_TO_1": lambda w, o, x: w.Clip(x, -1.0, 1.0),
    "RESHAPE": lambda w, o, x, shape=None: indexing.reshape(w, o, x, shape or w.constant(np.array(o.newShape))),
    "RESIZE_BILINEAR": partial(resize, images.linear),
    "RESIZE_NEAREST_NEIGHBOR": partial(resize, images.nearest),
    "REVERSE_V2": indexing.reverse,
    "RFFT2D": spectra.real_transform,
    "RSQRT": lambda w, o, x: w.Reciprocal(w.Sqrt(x)),
    "SCATTER_ND": scattering.scatter_nd,
    "SELECT": arithmetic.select,
    "SLICE": indexing.slice_,
    "SOFTMAX": lambda w, o, x: w.Softmax(x if o.beta == 1 else w.Mul(x, float(o.beta))),
    "SPACE_TO_BATCH_ND": indexing.space_to_batch,
    "SPACE_TO_DEPTH": partial(channels_first, lambda w, o, x: w.SpaceToDepth(x, blocksize=o.blockSize)),
    "SPLIT": lambda w, o, axis, x: split_evenly(w, x, axis.known()[0], o.numSplits),
    "SPLIT_V": split_by_lengths,
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": lambda w, o, a, b: _square(w, o, w.Sub(a, b)),
    "SQUEEZE": lambda w, o, x: w.Squeeze(
        x, list(o.squeezeDims) if np.size(o.squeezeDims) and o.squeezeDims is not None else None
    ),
    "STRIDED_SLICE": strided_slice,
    "TILE": lambda w, o, x, repeats: w.Tile(x, _sizes(w, repeats)),
    "TOPK_V2": reductions.top_k,
    "TRANSPOSE": lambda w, o, x, order: w.Transpose(x, perm=[axis % x.rank for axis in order.known()]),
    "TRANSPOSE_CONV": transpose_conv,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm,
    "UNPACK": lambda w, o, x: [w.Squeeze(part, [o.axis]) for part in split_evenly(w, x, o.axis, o.num)],
    "WHERE": lambda w, o, flags: w.Transpose(w.NonZero(flags), perm=[1, 0]),
    "ZEROS_LIKE": lambda w, o, x: w.Expand(np.zeros((), x.dtype), w.Shape(x)),
}
# For a complex operand, whose two parts lie on a last axis.
COMPLEX_CONVERTERS: dict[str, Converter] = {
    **{name: CONVERTERS[name] for name in ("COMPLEX_ABS", "IMAG", "REAL")},
    "RESHAPE": lambda w, o, x, shape: w.Reshape(x, w.joined(w.integers(shape), 2)),
    "SQUEEZE": lambda w, o, x: w.Squeeze(x, [int(axis) % (x.rank - 1) for axis in o.squeezeDims]),
}
