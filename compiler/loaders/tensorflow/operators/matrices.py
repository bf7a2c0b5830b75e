"""Matrix products, bands and diagonals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compiler.loaders.onnx_writer import OnnxWriter, Wire


def _turned(w: OnnxWriter, x: Wire) -> Wire:
    return w.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def product(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> Wire:
    a = w.Transpose(a, perm=[1, 0]) if o.transpose_a else a
    return w.MatMul(a, w.Transpose(b, perm=[1, 0]) if o.transpose_b else b)


def batched_product(w: OnnxWriter, a: Wire, b: Wire, turn_a: bool, turn_b: bool) -> Wire:
    a = _turned(w, a) if turn_a else a
    b = _turned(w, b) if turn_b else b
    return w.MatMulInteger(a, b) if a.dtype.endswith("int8") else w.MatMul(a, b)


def _offsets(w: OnnxWriter, rows: Wire, columns: Wire) -> Wire:
    """Each element's column less its row, which numbers its diagonal."""
    return w.Sub(w.count(columns), w.leading(w.count(rows), 1))


def band(w: OnnxWriter, o: Any, x: Wire, below: Wire, above: Wire) -> Wire:
    """A negative width keeps that whole triangle."""
    offsets = _offsets(w, w.length(x, -2), w.length(x, -1))
    below, above = w.integers(below), w.integers(above)
    too_low = w.And(w.GreaterOrEqual(below, 0), w.Greater(w.Neg(offsets), below))
    too_high = w.And(w.GreaterOrEqual(above, 0), w.Greater(offsets, above))
    return w.Where(w.Or(too_low, too_high), w.scalar(0, x.dtype), x)


@dataclass(frozen=True)
class _Diagonals:
    """Diagonals `low` to `high` of a matrix, packed as rows from the highest down. Shorter ones are padded."""

    w: OnnxWriter
    rows: Wire
    columns: Wire
    low: int
    high: int
    alignment: str  # of those above the main diagonal, then of those below

    def length(self, offsets: Any) -> Wire:
        w = self.w
        return w.Min(w.Add(self.rows, w.Min(offsets, 0)), w.Sub(self.columns, w.Max(offsets, 0)))

    def longest(self) -> Wire:
        return self.length(min(max(0, self.low), self.high))

    def padding(self, offsets: Wire) -> Wire:
        """How much comes before each diagonal."""
        w = self.w
        above, below = (int(side == "RIGHT") for side in self.alignment.split("_"))
        return w.Mul(w.Sub(self.longest(), self.length(offsets)), w.Where(w.Less(offsets, 0), below, above))


def _range(k: Wire | None) -> tuple[int, int]:
    return (0, 0) if k is None else (k.known()[0], k.known()[-1])


def _flattened(w: OnnxWriter, x: Wire) -> Wire:
    return w.Reshape(x, w.joined(w.Shape(x, end=-2), w.Mul(w.length(x, -2), w.length(x, -1))))


def diagonal_part(w: OnnxWriter, o: Any, x: Wire, k: Wire | None = None, fill: Wire | None = None) -> Wire:
    packing = _Diagonals(w, w.length(x, -2), w.length(x, -1), *_range(k), getattr(o, "align", "LEFT_LEFT"))
    numbers = range(packing.high, packing.low - 1, -1)
    offsets = w.leading(w.joined(*numbers), 1) if len(numbers) > 1 else w.scalar(packing.low)
    along = w.Sub(w.count(packing.longest()), packing.padding(offsets))
    inside = w.And(w.GreaterOrEqual(along, 0), w.Less(along, packing.length(offsets)))
    row = w.Sub(along, w.Min(offsets, 0))
    at = w.Add(w.Mul(row, packing.columns), w.Add(row, offsets))
    y = w.Gather(_flattened(w, x), w.Where(inside, at, 0), axis=-1)
    return y if fill is None else w.Where(inside, y, fill)


def _unpacked(w: OnnxWriter, packing: _Diagonals, diagonals: Wire, elsewhere: Wire) -> Wire:
    offsets = _offsets(w, packing.rows, packing.columns)
    inside = w.And(w.GreaterOrEqual(offsets, packing.low), w.LessOrEqual(offsets, packing.high))
    along = w.Add(w.Sub(w.count(packing.columns), w.Max(offsets, 0)), packing.padding(offsets))
    at = w.Add(w.Mul(w.Sub(packing.high, offsets), packing.longest()), along)
    flat = diagonals if packing.low == packing.high else _flattened(w, diagonals)
    return w.Where(inside, w.Gather(flat, w.Where(inside, at, 0), axis=-1), elsewhere)


def set_diagonal(w: OnnxWriter, o: Any, x: Wire, diagonals: Wire, k: Wire | None = None) -> Wire:
    packing = _Diagonals(w, w.length(x, -2), w.length(x, -1), *_range(k), getattr(o, "align", "LEFT_LEFT"))
    return _unpacked(w, packing, diagonals, x)


def from_diagonal(w: OnnxWriter, o: Any, diagonals: Wire, *given: Wire) -> Wire:
    """An extent of -1 is the least that fits, but two of them make a square."""
    k, rows, columns, fill = given or (None, w.scalar(-1), w.scalar(-1), w.scalar(0, diagonals.dtype))
    low, high = _range(k)
    longest = w.length(diagonals, -1)
    least = [w.Sub(longest, min(high, 0)), w.Add(longest, max(low, 0))]
    unset = [extent.data is not None and extent.known() == [-1] for extent in (rows, columns)]
    if all(unset):
        least = [w.Max(*least)] * 2
    rows, columns = (w.Max(w.integers(extent), fits) for extent, fits in zip((rows, columns), least, strict=True))
    return _unpacked(w, _Diagonals(w, rows, columns, low, high, getattr(o, "align", "LEFT_LEFT")), diagonals, fill)


CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), lambda w, o, a, b: batched_product(w, a, b, o.adj_x, o.adj_y)
    ),
    **dict.fromkeys(("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"), from_diagonal),
    **dict.fromkeys(("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3"), diagonal_part),
    **dict.fromkeys(("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3"), set_diagonal),
    "MatMul": product,
    "MatrixBandPart": band,
}
