"""Quantises products: data to uint8 over the range that the samples reach, and weights to int8 by output channel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.artifact.samples import Inputs
from compiler.errors import InputError, first_line
from compiler.onnx_tools.session import open_session
from compiler.precision.products import Product, round_data, round_weights
from compiler.system.blame import raise_if_ours

MAX_SAMPLES = 512


@dataclass(frozen=True)
class _Seen:
    """Of one tensor, over the samples."""

    low: float
    high: float
    means: np.ndarray  # by channel


def _add_probes(graph: onnx.GraphProto, product: Product) -> list[str]:
    """Makes outputs of its data's least value, its greatest, and its mean by channel."""
    data = product.node.input[0]
    low, high, means, shape, rows, planes = (f"{data}/{end}" for end in ("low", "high", "means", "shape", "rows", "T"))
    nodes = [helper.make_node("ReduceMin", [data], [low]), helper.make_node("ReduceMax", [data], [high])]
    if product.node.op_type != "Conv":
        graph.initializer.append(numpy_helper.from_array(np.array([1, -1, product.channels]), shape))
        nodes.append(helper.make_node("Reshape", [data, shape], [rows]))
        nodes.append(helper.make_node("Transpose", [rows], [data := planes], perm=[0, 2, 1]))
    graph.node.extend([*nodes, helper.make_node("GlobalAveragePool", [data], [means])])
    graph.output.extend(helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None) for end in (low, high, means))
    return [low, high, means]


def _calibrate(model: onnx.ModelProto, products: list[Product], samples: Sequence[Inputs]) -> dict[str, _Seen]:
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    by_data = {product.node.input[0]: product for product in products}
    ends = [end for product in by_data.values() for end in _add_probes(probe.graph, product)]
    try:
        session = open_session(probe.SerializeToString())
        runs = [session.run(ends, sample) for sample in samples[:MAX_SAMPLES]]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise_if_ours(error)
        raise InputError(f"The model cannot be calibrated on these samples: {first_line(error)}") from error
    seen = {}
    for number, name in enumerate(by_data):
        lows, highs, means = (np.concatenate([run[3 * number + i] for run in runs]) for i in range(3))
        if not all(np.isfinite(values).all() for values in (lows, highs, means)):
            raise InputError(f"The samples make {name!r} NaN or infinite, so it cannot be quantised.")
        seen[name] = _Seen(float(lows.min(initial=0)), float(highs.max(initial=0)), means.mean(axis=0).ravel())
    return seen


def _round_without_bias(exact: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Rounds each row so that its errors, weighted by `means`, about cancel. The nearest ties go the other way."""
    steps = exact.round()
    errors = exact - steps
    needed = (errors * means).sum(axis=1, keepdims=True)
    gains = np.sign(errors) * means * np.sign(needed)
    useful = (gains > 0) & (gains < 2 * np.abs(needed))
    gains = np.where(useful, gains, 0)
    order = np.argsort(np.where(useful, (0.5 - np.abs(errors)) / np.maximum(gains, 1e-30), np.inf), axis=1)
    ranked, turned = np.take_along_axis(gains, order, axis=1), np.zeros(exact.shape, bool)
    np.put_along_axis(turned, order, ranked.cumsum(axis=1) - ranked / 2 < np.abs(needed), axis=1)
    return steps + np.sign(errors) * (turned & useful)


def _on_grid(weights: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives int8 steps, and each output's scale.

    Neighbours of one sign share the range, so that x86's instruction for bytes cannot saturate.
    """
    outputs, channels = weights.shape[:2]
    parts = (weights, weights[:, :-1:2] + weights[:, 1::2])
    unit = np.maximum(*(np.abs(part).reshape(outputs, -1).max(axis=1, keepdims=True) for part in parts)) / 127
    exact = (weights.reshape(outputs, -1) / np.where(unit > 0, unit, 1)).clip(-127, 127)
    groups = means.reshape(-1, channels)
    means = groups.repeat(exact.shape[1] // channels, axis=1).repeat(outputs // len(groups), axis=0)
    return _round_without_bias(exact, means).astype(np.int8).reshape(weights.shape), unit.ravel()


def _rounded_up(scale: float) -> np.float32:
    """To seven bits, since an exact scale would give away the largest value in the samples."""
    fraction, exponent = math.frexp(scale)
    return np.float32(math.ldexp(math.ceil(fraction * 128) / 128, exponent))


def quantise(model: onnx.ModelProto, products: list[Product], samples: Sequence[Inputs]) -> None:
    seen = _calibrate(model, products, samples)

    def rounding(data: str, result: str) -> list[onnx.NodeProto]:
        low = seen[data].low
        scale = _rounded_up(max((seen[data].high - low) / 255, 1e-20))
        grid = [f"{result}/scale", f"{result}/zero"]
        values: list[np.ndarray] = [np.array(scale), np.array(round(-low / scale), np.uint8)]
        model.graph.initializer.extend(map(numpy_helper.from_array, values, grid))
        return [
            helper.make_node("QuantizeLinear", [data, *grid], [f"{result}/steps"], f"{data} (quantised)"),
            helper.make_node("DequantizeLinear", [f"{result}/steps", *grid], [result], f"{data} (dequantised)"),
        ]

    round_weights(model, products, lambda weights, data: _on_grid(weights, seen[data].means))
    round_data(model, products, rounding)
