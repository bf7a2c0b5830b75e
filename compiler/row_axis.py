"""Whether a model answers each row of a batch on its own, so that rows may be merged, split and padded.

An exported Triton model carries a copy of this file, so it needs only numpy and the runtime.
"""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compiler.runtime.neo_runtime import Model, ModelError, element_errors, unpack

Arrays = list[np.ndarray]
Spec = Mapping[str, Any]

_ROUNDING = 1e-3  # another batch size may take another kernel, which adds in another order
_FEW_ROWS, _MANY_ROWS, _SMALL_ROW = 4, 16, 256
_GUESSED_SIZES = (8, 64)  # for free dimensions, where the artifact stores no inputs
_ORDINARY = 1e9


@dataclass(frozen=True)
class RowAxis:
    """The first axis of every input and output. `size` is the number of rows that a call takes, or None if free."""

    size: int | None


def find_row_axis(model: Model, artifact: Path) -> RowAxis | None:
    """None if a row's answer depends on the other rows or on its place among them, or if we cannot tell.

    This is an experiment of a few calls and not a proof: it misses an effect that only rare values set off.
    """
    inputs, outputs = (model.metadata["Model"][kind] for kind in ("Inputs", "Outputs"))
    if (axis := _declared_axis(inputs, outputs)) is None:
        return None
    if axis.size == 1 or is_tabular(model):  # no tabular step that we convert looks at another row
        return axis
    for rows in _example_rows(model, artifact):
        with suppress(ModelError), np.errstate(all="ignore"):
            return axis if _independent(model, rows, axis) else None
    return None


def is_tabular(model: Model) -> bool:
    return model.metadata.get("Compilation", {}).get("Framework") in ("XGBOOST", "LIGHTGBM", "SKLEARN")


def dimensions(spec: Spec) -> list[int | str]:
    """The shape of an input or output, with each free dimension as its name."""
    names = spec.get("dimension_names") or [None] * len(spec["shape"])
    return [name or extent for name, extent in zip(names, spec["shape"], strict=True)]


def _declared_axis(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> RowAxis | None:
    shapes = [dimensions(spec) for spec in (*inputs, *outputs)]
    if not inputs or not all(shapes):
        return None
    firsts = {shape[0] for shape in shapes[: len(inputs)]}
    if any(shape[0] not in firsts for shape in shapes):
        return None
    if all(isinstance(first, str) for first in firsts):
        return None if any(firsts.intersection(shape[1:]) for shape in shapes) else RowAxis(None)
    size = firsts.pop()
    return RowAxis(size) if not firsts and isinstance(size, int) and size > 0 else None


def _example_rows(model: Model, artifact: Path) -> Iterator[Arrays]:
    """Inputs that the model is likely to take, best first: those of its self-test, and then made-up ones."""
    specs, random = model.metadata["Model"]["Inputs"], np.random.default_rng(0)
    groups: dict[tuple[Any, ...], list[Arrays]] = {}
    for sample in _stored_samples(artifact, len(specs)):
        if all(x.ndim and x.size for x in sample) and len(set(map(len, sample))) == 1:
            groups.setdefault(tuple(x.shape[1:] for x in sample), []).append(sample)
    pools = [_ordinary([np.concatenate(parts) for parts in zip(*group, strict=True)]) for group in groups.values()]
    yield from sorted((rows for rows in pools if len(rows[0])), key=lambda rows: -sum(x.size for x in rows))
    for size in _GUESSED_SIZES:
        shapes = [(_FEW_ROWS, *(size if n < 0 else n for n in spec["shape"][1:])) for spec in specs]
        yield [_made_up(random, shape, np.dtype(spec["dtype"])) for shape, spec in zip(shapes, specs, strict=True)]


def _stored_samples(artifact: Path, inputs: int) -> list[Arrays]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if artifact.is_file():
                unpack(artifact, artifact := Path(scratch), ["check.npz"])
            with np.load(artifact / "check.npz") as check:
                return [[check[f"{n}.input.{i}"] for i in range(inputs)] for n in range(int(check["samples"]))]
    except (ModelError, OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile):
        return []


def _ordinary(rows: Arrays) -> Arrays:
    """Without the rows that hold NaN or huge values, which would drown an effect between rows."""
    fine = np.ones(len(rows[0]), bool)
    for x in (x for x in rows if x.dtype.kind == "f"):
        fine &= (np.abs(x.reshape(len(x), -1).astype(np.float64)) < _ORDINARY).all(axis=1)
    return [x[fine] for x in rows]


def _made_up(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind == "f":
        return random.uniform(0.1, 1, shape).astype(dtype)
    high = 100 if dtype.kind != "b" and dtype.itemsize == 1 else 2  # wider integers may index a small table
    return random.integers(0, high, shape).astype(dtype)


def _neighbours(rows: Arrays, random: np.random.Generator) -> Iterator[Arrays]:
    """Other rows, the most different first, since a model may refuse those."""

    def shuffled(x: np.ndarray) -> np.ndarray:
        return random.permutation(x.ravel()).reshape(x.shape)

    for factor in (30, -30):
        yield [(shuffled(x) * factor + factor).astype(x.dtype) if x.dtype.kind == "f" else shuffled(x) for x in rows]
    yield [np.full_like(x, x.min()) for x in rows]
    yield [np.roll(x, 1, axis=0) for x in rows]


def _agree(actual: Arrays, expected: Arrays, tolerance: float) -> bool:
    return all(
        a.shape == b.shape and element_errors(a, b).max(initial=0) <= tolerance * (10 if a.itemsize == 2 else 1)
        for a, b in zip(actual, expected, strict=True)
    )


def _pick(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return [x[rows] for x in arrays]


def _independent(model: Model, pool: Arrays, axis: RowAxis) -> bool:
    random = np.random.default_rng(0)
    cheap = all(x.dtype.kind == "f" and x[0].size <= _SMALL_ROW for x in pool)
    places = np.arange(axis.size or (_MANY_ROWS if cheap else _FEW_ROWS))
    rows = _pick(pool, places % len(pool[0]))
    answers = model.run(rows)
    if any(len(y) != len(places) for y in answers):
        return False
    if any(y.size and np.isnan(y).all() for y in answers):
        raise ModelError("These rows show nothing.")

    trials = 0
    for others in _neighbours(rows, random):
        kept = places[trials % 2 :: 2]
        for other, x in zip(others, rows, strict=True):
            other[kept] = x[kept]
        if not all(map(np.array_equal, others, rows)):
            with suppress(ModelError):
                changed = model.run(others)
                if [y.shape for y in changed] != [y.shape for y in answers]:
                    return False
                # The same kernels did the same work for these rows, so not even rounding may differ.
                if not _agree(_pick(changed, kept), _pick(answers, kept), 0):
                    return False
                trials += 1
    if not trials:
        raise ModelError("The model takes no other rows that we can make.")

    orders = [np.roll(places, 1), *([] if axis.size else [places[-1:]])]
    return all(_agree(model.run(_pick(rows, order)), _pick(answers, order), _ROUNDING) for order in orders)
