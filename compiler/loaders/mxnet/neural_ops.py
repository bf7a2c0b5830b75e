"""MXNet's layers. A converter takes the writer, the node, and its inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from compiler.errors import InputError, InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.mxnet.pooling import pooling
from compiler.loaders.mxnet.symbol import Node
from compiler.loaders.onnx_writer import OnnxWriter, Wire

Converter = Callable[..., Any]


def _window(node: Node, x: Wire) -> dict[str, Any]:
    rank = x.rank - 2
    node.choice("layout", ("NCW", "NCHW", "NCDHW"), "NCHW")
    return {"strides": node.integers("stride", [1] * rank), "pads": node.integers("pad", [0] * rank) * 2}


def _check_bias(node: Node, given: bool, no_bias_by_default: bool = False) -> None:
    if given == node.flag("no_bias", no_bias_by_default):
        raise InvalidAttributeError(f"no_bias is {given}, yet it has {'a' if given else 'no'} bias.")


def convolution(w: OnnxWriter, node: Node, x: Wire, *weights: Wire) -> Wire:
    _check_bias(node, len(weights) > 1)
    dilations = node.integers("dilate", [1] * (x.rank - 2))
    return w.Conv(x, *weights, dilations=dilations, group=node.integer("num_group", 1), **_window(node, x))


def deconvolution(w: OnnxWriter, node: Node, x: Wire, *weights: Wire) -> Wire:
    _check_bias(node, len(weights) > 1, no_bias_by_default=True)
    window = _window(node, x)
    dilations = node.integers("dilate", [1] * (x.rank - 2))
    extra = node.integers("adj", [0] * (x.rank - 2))
    if max(dilations) > 1 and max(window["strides"]) > 1:  # MXNet's own result there is not a transposed convolution
        raise UnsupportedAttributeError("dilate together with stride is not supported.")
    if any(target := node.integers("target_shape", [])):
        axes = zip(x.shape[2:], window["strides"], node.integers("kernel"), dilations, target, strict=True)
        if None in x.shape[2:]:
            raise UnsupportedAttributeError("target_shape on a free dimension is not supported.")
        surplus = [((n or 0) - 1) * step + (size - 1) * d + 1 - want for n, step, size, d, want in axes]
        if min(surplus) < 0:
            raise InvalidAttributeError(f"target_shape {target} is larger than its result.")
        extra = [total % 2 for total in surplus]
        window["pads"] = [(total + 1) // 2 for total in surplus] * 2
    group = node.integer("num_group", 1)
    return w.ConvTranspose(x, *weights, dilations=dilations, output_padding=extra, group=group, **window)


def fully_connected(w: OnnxWriter, node: Node, x: Wire, weights: Wire, *bias: Wire) -> Wire:
    _check_bias(node, bool(bias))
    y = w.MatMul(w.Flatten(x) if node.flag("flatten", True) else x, w.Transpose(weights))
    return reduce(w.Add, bias, y)


def _per_channel(w: OnnxWriter, values: Wire, axis: int, rank: int) -> Wire:
    return w.Reshape(values, [-1, *[1] * (rank - 1 - axis % rank)])


def batch_norm(w: OnnxWriter, node: Node, x: Wire, gamma: Wire, beta: Wire, mean: Wire, variance: Wire) -> Wire:
    scale = w.Div(1.0 if node.flag("fix_gamma", True) else gamma, w.Sqrt(w.Add(variance, node.number("eps", 1e-3))))
    parts = scale, w.Sub(beta, w.Mul(mean, scale))
    scale, shift = (_per_channel(w, w.cast(part, x.dtype), node.integer("axis", 1), x.rank) for part in parts)
    return w.Add(w.Mul(x, scale), shift)


def layer_norm(w: OnnxWriter, node: Node, x: Wire, gamma: Wire, beta: Wire) -> Wire:
    order, axis = list(range(x.rank)), node.integer("axis", -1)
    order[axis], order[-1] = order[-1], order[axis]
    y = w.LayerNormalization(w.Transpose(x, perm=order), gamma, beta, epsilon=node.number("eps", 1e-5))
    return w.Transpose(y, perm=order)


def activation(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    kinds = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus", "softsign": "Softsign"}
    return getattr(w, kinds[node.choice("act_type", kinds)])(x)


def _prelu(w: OnnxWriter, x: Wire, slopes: Wire) -> Wire:
    """The slopes' last axis is the channels' axis."""
    channels = x.shape[min(1, x.rank - 1)]
    if slopes.rank > min(x.rank, 2) or (channels and slopes.shape[-1] not in (1, channels)):
        raise UnsupportedAttributeError(f"a gamma of {slopes.shape} for an input of {x.shape} is not supported.")
    return w.PRelu(x, w.Unsqueeze(slopes, list(range(2 - x.rank, 0))) if x.rank > 2 else slopes)


def leaky_relu(w: OnnxWriter, node: Node, x: Wire, *slopes: Wire) -> Wire:
    kind = node.choice("act_type", ("leaky", "rrelu", "prelu", "elu", "selu", "gelu"), "leaky")
    if kind == "prelu":
        return _prelu(w, x, slopes[0])
    if kind == "rrelu":
        return w.LeakyRelu(x, alpha=(node.number("lower_bound", 0.125) + node.number("upper_bound", 0.334)) / 2)
    if kind in ("selu", "gelu"):
        return w.Selu(x) if kind == "selu" else w.Gelu(x)
    return (w.Elu if kind == "elu" else w.LeakyRelu)(x, alpha=node.number("slope", 0.25))


def _softmax_per_instance(w: OnnxWriter, x: Wire) -> Wire:
    return w.reshape(w.Softmax(w.Flatten(x)), [w.extent(x, axis) for axis in range(x.rank)])


def softmax_output(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    if node.flag("multi_output") or node.flag("preserve_shape"):
        return w.Softmax(x, axis=1 if node.flag("multi_output") else -1)
    return _softmax_per_instance(w, x)


def softmax_activation(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    by_channel = node.choice("mode", ("instance", "channel"), "instance") == "channel"
    return w.Softmax(x, axis=1 if by_channel else -1)  # on a CPU, MXNet takes each row for an instance


def softmax(w: OnnxWriter, node: Node, x: Wire, *lengths: Wire) -> Wire:
    if node.flag("use_length") or lengths:
        raise UnsupportedAttributeError("use_length is not supported.")
    result_type = node.choice("dtype", ("float16", "float32", "float64"), x.dtype)
    x = w.cast(x, np.promote_types(x.dtype, result_type).name)
    temperature = node.number("temperature", 1)
    if temperature <= 0:
        raise UnsupportedAttributeError(f"temperature={temperature:g} is not supported.")
    x = w.Div(x, temperature) if temperature != 1 else x
    y = (w.Softmax if node.op == "softmax" else w.LogSoftmax)(x, axis=node.integer("axis", -1))
    return w.cast(y, result_type)


def lrn(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    settings = {"alpha": node.number("alpha", 1e-4), "beta": node.number("beta", 0.75), "bias": node.number("knorm", 2)}
    return w.LRN(x, size=node.integer("nsize"), **settings)


def l2_normalization(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    axes = {"instance": range(1, x.rank), "channel": [1], "spatial": range(2, x.rank)}
    summed = list(axes[node.choice("mode", axes, "instance")])
    squares = w.ReduceSumSquare(x, summed) if summed else w.Mul(x, x)  # to ONNX, no axes would mean all of them
    return w.Div(x, w.Sqrt(w.Add(squares, node.number("eps", 1e-10))))


def up_sampling(w: OnnxWriter, node: Node, x: Wire, *others: Wire) -> Wire:
    scale = node.integer("scale")
    if node.choice("sample_type", ("nearest", "bilinear")) == "bilinear":
        return w.ConvTranspose(x, others[0], strides=[scale] * 2, pads=[scale // 2] * 4, group=others[0].shape[0])

    def enlarged(part: Wire) -> Wire:
        if part is not x and not (x.shape[2] and part.shape[2]):
            raise UnsupportedAttributeError("several inputs of free size are not supported.")
        factor = scale * (x.shape[2] or 1) // (part.shape[2] or 1)
        scales = np.array([1, 1, factor, factor], np.float32)
        return w.Resize(part, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    parts = list(map(enlarged, (x, *others)))
    joined = node.choice("multi_input_mode", ("concat", "sum"), "concat") == "concat"
    return w.Concat(*parts, axis=1) if joined and others else w.Sum(*parts)


def dropout(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    if node.text("mode", "training") == "always" and node.number("p", 0.5):
        raise InputError("with mode='always' its output is random, so it cannot be compiled.")
    return x


def embedding(w: OnnxWriter, node: Node, ids: Wire, table: Wire) -> Wire:
    return w.Gather(table, w.Clip(w.cast(ids, "int64"), 0, node.integer("input_dim") - 1))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Convolution", "Convolution_v1"), convolution),
    **dict.fromkeys(("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm"), batch_norm),
    **dict.fromkeys(("Pooling", "Pooling_v1"), pooling),
    **dict.fromkeys(("SoftmaxOutput", "Softmax"), softmax_output),
    **dict.fromkeys(("softmax", "log_softmax"), softmax),
    **dict.fromkeys(("LinearRegressionOutput", "MAERegressionOutput", "SVMOutput"), lambda w, node, x: x),
    "LogisticRegressionOutput": lambda w, node, x: w.Sigmoid(x),
    "Activation": activation,
    "Deconvolution": deconvolution,
    "Dropout": dropout,
    "Embedding": embedding,
    "FullyConnected": fully_connected,
    "InstanceNorm": lambda w, node, *inputs: w.InstanceNormalization(*inputs, epsilon=node.number("eps", 1e-3)),
    "L2Normalization": l2_normalization,
    "LayerNorm": layer_norm,
    "LeakyReLU": leaky_relu,
    "LRN": lrn,
    "SoftmaxActivation": softmax_activation,
    "UpSampling": up_sampling,
}
