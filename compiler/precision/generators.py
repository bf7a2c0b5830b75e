"""`--precision int8` for a generator: rounds its weights, and leaves wider the layers that would lose too much."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from compiler.artifact.measures import divergences
from compiler.ir.transformer import Matrix, Transformer
from compiler.loaders.source import ScoredText
from compiler.precision.transformer_in_numpy import simulated_logits

MOST_DIVERGENCE = 0.01
_MARGIN = 0.7  # of the bound, since other text will diverge a little more or less than ours
_LEAST_COLUMN_SCALE = 1 / 64  # smaller ones would cost those inputs too many of their own bits
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rounding:
    matrices: dict[Matrix, Matrix] = field(default_factory=dict)  # what stands in for each
    wide_layers: list[str] = field(default_factory=list)


def _as_integers(matrix: Matrix, dtype: str) -> Matrix:
    """One that is as narrow already stays as it is.

    Columns get scales as well as rows, since the inputs with the smallest weights tend to have the largest values.
    """
    if np.dtype(matrix.dtype).itemsize <= np.dtype(dtype).itemsize:
        return matrix
    steps = np.empty(matrix.shape, dtype)
    pieces = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(steps), _ROWS_AT_ONCE)]
    row_peaks = np.empty(len(steps), np.float32)
    column_peaks = np.full(steps.shape[1], _LEAST_COLUMN_SCALE, np.float32)
    for rows in pieces:
        sizes = np.abs(matrix.values(rows))
        row_peaks[rows] = np.maximum(sizes.max(-1), 1e-30)
        column_peaks = np.maximum(column_peaks, (sizes / row_peaks[rows, None]).max(0))
    scale = row_peaks / np.iinfo(dtype).max
    for rows in pieces:
        steps[rows] = np.rint(matrix.values(rows) / scale[rows, None] / column_peaks)
    return Matrix((steps,), dtype, scale, column_peaks)


def round_to_int8(network: Transformer, texts: list[ScoredText], bound: float) -> Rounding:
    layers = network.named_layers()
    narrow = {matrix: _as_integers(matrix, "int8") for matrices in layers.values() for matrix in matrices}
    expected = np.vstack([text.logits for text in texts])
    budget = bound * _MARGIN

    def divergence(names: Collection[str]) -> float:
        rounded = {matrix: narrow[matrix] for name in names for matrix in layers[name]}
        return float(divergences(simulated_logits(network, rounded, texts), expected).mean())

    def fits(wide: list[str]) -> bool:
        return divergence(layers.keys() - wide) <= budget

    # The output projection is the usual cause, so it is tried before each layer is measured alone.
    wide = [] if fits([]) else list(layers)[:1]
    if wide and not fits(wide):
        costs = {name: divergence([name]) for name in layers}
        ranked = sorted(layers, key=costs.__getitem__, reverse=True)
        count = next(n for n in range(1, len(ranked) + 1) if sum(costs[name] for name in ranked[n:]) <= budget)
        while count < len(ranked) and not fits(ranked[:count]):
            count += 1
        wide = [name for name in layers if name in ranked[:count]]
    widened = {matrix: _as_integers(matrix, "int16") for name in wide for matrix in layers[name]}
    return Rounding(narrow | widened, wide)
