"""Fourier transforms, as matrix products. A complex tensor is held as floats, with its two parts on a last axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire

MAX_LENGTH = 8192  # the table grows with its square
TAKE_COMPLEX = frozenset({"Cast", "ComplexAbs", "FFT", "Imag", "Real"})


def _transform(w: OnnxWriter, x: Wire, length: int | None, bins: int, parts: int) -> Wire:
    """From [..., length * parts] to [..., bins, 2]."""
    if length is None or not 0 < length <= MAX_LENGTH:
        raise UnsupportedAttributeError(f"a length that is free, or over {MAX_LENGTH}, is not supported.")
    waves = np.exp(-2j * np.pi * (np.outer(np.arange(length), np.arange(bins)) % length) / length)
    table = np.stack([waves, waves * 1j][:parts], axis=1).view(np.float64).astype(x.dtype)
    y = w.MatMul(x, table.reshape(length * parts, 2 * bins))
    return w.Reshape(y, w.joined(w.Shape(y, end=-1), bins, 2))


def _fitted(w: OnnxWriter, x: Wire, axis: int, length: int) -> Wire:
    """Cut, or padded with zeros."""
    missing = w.Max(w.Sub(length, w.length(x, axis)), 0)
    return w.Slice(w.Pad(x, w.joined(0, missing), None, [axis]), [0], [length], [axis])


def _complex_transform(w: OnnxWriter, x: Wire, length: int | None) -> Wire:
    flat = w.Reshape(x, w.joined(w.Shape(x, end=-2), 2 * (length or 0)))
    return _transform(w, flat, length, length or 0, 2)


def real_transform(w: OnnxWriter, o: Any, x: Wire, lengths: Wire) -> Wire:
    """Over the last axis, or the last two."""
    *heights, width = lengths.known()
    y = _transform(w, _fitted(w, x, -1, width), width, width // 2 + 1, 1)
    if not heights:
        return y
    swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank]
    columns = w.Transpose(_fitted(w, y, -3, heights[0]), perm=swapped)
    return w.Transpose(_complex_transform(w, columns, heights[0]), perm=swapped)


def magnitude(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    """The parts are scaled first, so that their squares neither overflow nor vanish."""
    real, imaginary = (w.Abs(w.Gather(x, part, axis=-1)) for part in (0, 1))
    larger = w.Max(real, imaginary)
    ratio = w.Where(w.Equal(real, imaginary), 1.0, w.Div(w.Min(real, imaginary), larger))
    return w.Mul(larger, w.Sqrt(w.Add(w.Mul(ratio, ratio), 1.0)))


def part(number: int, w: OnnxWriter, o: Any, x: Wire) -> Wire:
    return w.Gather(x, number, axis=-1)


def cast(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    """A complex number becomes real by losing its imaginary part."""
    if o.from_complex and not o.to_complex:
        return w.Gather(x, 0, axis=-1)
    if o.to_complex and not o.from_complex:
        return w.Pad(w.leading(x, 1), [0, 1], None, [-1])
    return x


CONVERTERS: dict[str, Callable[..., Any]] = {
    "Cast": cast,
    "ComplexAbs": magnitude,
    "FFT": lambda w, o, x: _complex_transform(w, x, x.shape[x.rank - 2]),
    "Imag": partial(part, 1),
    "Real": partial(part, 0),
    "RFFT": real_transform,
    "RFFT2D": real_transform,
}
