"""The ways in which int8 may round the data of a group of products, each as ONNX nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.precision.calibration import Seen
from compiler.precision.products import Group
from compiler.precision.weights import loudest_channels, on_grid

LOUD_CHANNELS = 16
_TINY = 1e-30
_MAX_TOTAL = 2**31 - 1
MICROSOFT = "com.microsoft"  # whose QuantizeLinear has 16 bits in every opset


class Scheme(IntEnum):
    """From the fastest to the most exact. A row is a token or a table's row, or for a convolution a whole image."""

    FIXED = 0  # 8 bits, over the range that the samples reach; only for convolutions
    ROW_8 = 1  # 8 bits, over the range of each row
    SPLIT_8 = 2  # likewise, but a matrix's loudest channels are multiplied apart, in float32
    ROW_16 = 3  # like ROW_8, in as many of 16 bits as the sums have room for
    FLOAT = 4  # neither the data nor the weights are rounded


@dataclass
class Writer:
    """Collects nodes, and the constants that they read."""

    prefix: str
    opset: int
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(np.float32(operand) if isinstance(operand, float) else operand)
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}/constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def add(self, kind: str, *operands: Any, **attributes: Any) -> str:
        output = f"{self.prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self._name, operands)), [output], output, **attributes))
        return output

    def reduce(self, kind: str, data: str, axes: list[int]) -> str:
        return self.add(kind, data, np.array(axes)) if self.opset >= 18 else self.add(kind, data, axes=axes)

    def rounded(self, data: str, scale: float, zero: np.integer[Any]) -> str:
        steps = self.add("QuantizeLinear", data, scale, zero, domain=MICROSOFT if zero.itemsize == 2 else None)
        return self.add("DequantizeLinear", steps, scale, zero, domain=MICROSOFT if zero.itemsize == 2 else None)


def _rounded_up(scale: float) -> float:
    """To seven bits, since an exact scale would give away the largest value in the samples."""
    fraction, exponent = math.frexp(scale)
    return math.ldexp(math.ceil(fraction * 128) / 128, exponent)


@dataclass(frozen=True)
class Rounding:
    """What is needed to round one group, by any scheme."""

    group: Group
    seen: Seen
    factors: np.ndarray | None  # for each channel; convolutions have none
    knows_means: bool
    limits_pairs: bool

    def fixed(self, w: Writer, data: str) -> str:
        low = float(self.seen.lows.min())
        scale = _rounded_up(max((float(self.seen.highs.max()) - low) / 255, 1e-20))
        return w.rounded(data, scale, np.uint8(round(-low / scale)))

    def _by_range(self, w: Writer, data: str) -> str:
        low = w.reduce("ReduceMin", data, [-1])
        scale = w.add("Add", w.add("Mul", w.add("Sub", w.reduce("ReduceMax", data, [-1]), low), 1 / 255), _TINY)
        steps = w.rounded(w.add("Mul", w.add("Sub", data, low), w.add("Reciprocal", scale)), 1.0, np.uint8(0))
        return w.add("Add", w.add("Mul", steps, scale), low)

    def _by_peak(self, w: Writer, data: str, most: int, zero: np.integer[Any]) -> str:
        axes = list(range(1, len(self.group.products[0].weights.dims))) if self.group.is_image else [-1]
        scale = w.add("Add", w.add("Mul", w.reduce("ReduceMax", w.add("Abs", data), axes), 1 / most), _TINY)
        scaled = w.add("Mul", data, w.add("Reciprocal", scale))
        if zero.itemsize == 2:  # shows that the sums cannot overflow
            scaled = w.add("Clip", scaled, -float(most), float(most))
        return w.add("Mul", w.rounded(scaled, 1.0, zero), scale)

    @cached_property
    def _loud(self) -> np.ndarray:
        return loudest_channels([it.by_output() for it in self.group.products], self.seen.peaks, LOUD_CHANNELS)

    def _factors(self, scheme: Scheme) -> np.ndarray | None:
        """A factor of 0 leaves its channel out."""
        if self.factors is None or scheme is not Scheme.SPLIT_8:
            return self.factors
        factors = self.factors.copy()
        factors[self._loud] = 0
        return factors

    def _weights(self, scheme: Scheme) -> list[tuple[np.ndarray, np.ndarray]]:
        factors = self._factors(scheme)
        factors = np.ones(1, np.float32) if factors is None else factors
        means = self.seen.means * factors if self.knows_means else None
        limits_pairs = self.limits_pairs and scheme is not Scheme.ROW_16
        divisors = np.where(factors > 0, factors, np.float32(np.inf))
        return [on_grid(product.by_output() / divisors, means, limits_pairs) for product in self.group.products]

    def remainders(self, w: Writer) -> list[str]:
        """What SPLIT_8 leaves out of each product's result."""
        data = w.add("Gather", self.group.data, self._loud, axis=-1)
        matrices = (product.by_output()[:, self._loud].T * product.alpha for product in self.group.products)
        return [w.add("MatMul", data, matrix) for matrix in matrices]

    def operands(self, w: Writer, scheme: Scheme) -> list[str]:
        """What the products read, what a sum with the data reads, and then each product's weights."""
        group = self.group
        if scheme is Scheme.FLOAT:
            return [group.data, group.data, *(product.weights.name for product in group.products)]
        grids = self._weights(scheme)
        data = group.data if self.factors is None else w.add("Mul", group.data, self._factors(scheme))
        if scheme is Scheme.FIXED:
            data = self.fixed(w, data)
        elif scheme is Scheme.ROW_16:
            heaviest = max(int(np.abs(steps.astype(np.int32)).sum(axis=1).max()) for steps, _ in grids)
            data = self._by_peak(w, data, min(2**15 - 1, _MAX_TOTAL // max(heaviest, 1)), np.int16(0))
        elif group.is_image:  # whose padding must be a whole step
            data = self._by_peak(w, data, *((255, np.uint8(0)) if group.is_positive else (127, np.uint8(128))))
        else:
            data = self._by_range(w, data)
        weights = [
            w.add("DequantizeLinear", steps.T if product.transposed else steps, units, axis=int(product.transposed))
            for product, (steps, units) in zip(group.products, grids, strict=True)
        ]
        return [data, data if scheme is Scheme.FIXED else group.data, *weights]
