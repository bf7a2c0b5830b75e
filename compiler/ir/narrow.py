"""Weights that keep the width, scales and groups in which their file stored them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

_MIN_WEIGHTS_PER_SCALE = 4  # with fewer, the scales would take more room than the narrow type saves


@dataclass(frozen=True, eq=False)
class NarrowWeights:
    """A constant whose value is `(stored - zero) * scale`, computed in `dtype`.

    `zero` and `scale` have the rank of `stored`. Along an axis they hold one number, or one for each element, or along
    `group_axis` one for each `group` elements. Integers of under 8 `bits` are unsigned, and here take a byte each.
    """

    stored: np.ndarray
    dtype: str
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    bits: int = 0  # 0 means the width of the stored type
    group_axis: int = 0
    group: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def parameters(self) -> list[np.ndarray]:
        return [array for array in (self.scale, self.zero) if array is not None]

    def _for_each_element(self, parameter: np.ndarray) -> np.ndarray:
        if self.group == 1 or parameter.shape[self.group_axis] == 1:
            return parameter
        return parameter.take(np.arange(self.shape[self.group_axis]) // self.group, self.group_axis)

    def centred(self, dtype: str) -> np.ndarray:
        """The stored numbers less their zero points."""
        values = self.stored.astype(dtype)
        if self.zero is not None:
            values -= self._for_each_element(self.zero).astype(dtype)
        return values

    def widened(self) -> np.ndarray:
        values = self.centred("float32" if self.dtype == "float16" else self.dtype)
        if self.scale is not None:
            values *= self._for_each_element(self.scale)
        return values.astype(self.dtype, copy=False)

    def varies_only_along(self, *axes: int) -> bool:
        """Whether the scale and the zero point are the same along every other axis."""
        others = [axis for axis in range(self.stored.ndim) if axis not in axes]
        return all(array.shape[axis] == 1 for array in self.parameters for axis in others)

    def _with_parameters(self, change: Callable[[np.ndarray], np.ndarray]) -> NarrowWeights:
        scale = None if self.scale is None else change(self.scale)
        zero = None if self.zero is None else change(self.zero)
        return replace(self, scale=scale, zero=zero)

    def transpose(self, order: Sequence[int]) -> NarrowWeights:
        turned = self._with_parameters(lambda array: array.transpose(order))
        return replace(turned, stored=self.stored.transpose(order), group_axis=list(order).index(self.group_axis))

    def reshape(self, shape: Sequence[int]) -> NarrowWeights | None:
        """None where groups would be broken up, or where nearly every weight would need a scale of its own."""
        if self.group > 1:
            return self if tuple(shape) == self.shape else None
        runs = list(_matching_runs(self.shape, shape))

        def spread(array: np.ndarray) -> np.ndarray:
            old_shape: list[int] = []
            new_shape: list[int] = []
            for old, new in runs:
                varies = math.prod(array.shape[old]) > 1
                old_shape += self.shape[old] if varies else array.shape[old]
                new_shape += shape[new] if varies else [1] * len(shape[new])
            return np.broadcast_to(array, old_shape).reshape(new_shape)

        reshaped = replace(self._with_parameters(spread), stored=self.stored.reshape(shape), group_axis=0)
        worthwhile = all(array.size * _MIN_WEIGHTS_PER_SCALE <= self.stored.size for array in reshaped.parameters)
        return reshaped if worthwhile else None


def _matching_runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes of one size into the shortest runs of axes that hold the same elements."""
    old_start = new_start = 0
    for old_stop in range(1, len(old)):
        count = math.prod(old[:old_stop])
        new_stop = next((stop for stop in range(new_start, len(new) + 1) if math.prod(new[:stop]) == count), None)
        if new_stop is not None:
            yield slice(old_start, old_stop), slice(new_start, new_stop)
            old_start, new_start = old_stop, new_stop
    yield slice(old_start, None), slice(new_start, None)
