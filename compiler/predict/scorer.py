"""Runs the model over a batch of rows, in calls of a bounded size."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from compiler.artifact.row_axis import RowAxis, dimensions
from compiler.artifact.signature import show_shape
from compiler.errors import InputError
from compiler.predict.mapping import Feed, Kind
from compiler.predict.tables import RowError
from compiler.predict.tensors import Ragged, column_type, to_column
from compiler.runtime import Model, ModelError
from compiler.runtime.loaded import MAIN_ENTRY, WIDE_ENTRY
from compiler.runtime.tables import label_names

MAX_CALL_ROWS = 2048
MAX_ROW_ELEMENTS = 1 << 28
_CALL_ELEMENTS = 1 << 18
_INDEX_WEIGHT = 64  # a wide integer is likely a token, which becomes a long vector inside the model
_GUESSED_EXTENT = 64

Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Output:
    field: pa.Field
    shape: tuple[int | str, ...]  # of one row
    has_rows: bool  # otherwise a call holds one row and its copies, and the whole output is that row's
    labels: Sequence[str] | None  # what its numbers stand for


def _guess(shape: Sequence[int | str]) -> list[int]:
    return [_GUESSED_EXTENT if isinstance(n, str) else n for n in shape]


def _rows_of_a_call(signature: Mapping[str, Any]) -> int:
    """For a model that has no row axis: 1 if it takes a single row, or else its fixed batch."""
    inputs, outputs = (
        [spec["shape"][0] for spec in signature[kind] if spec["shape"]] for kind in ("Inputs", "Outputs")
    )
    if set(inputs) <= {-1, 1}:
        return 1
    if len(set(inputs)) == 1 and inputs[0] > 0 and inputs[0] in outputs:
        return int(inputs[0])
    shapes = ", ".join(f"{spec['name']!r} {show_shape(spec['shape'])}" for spec in signature["Inputs"])
    raise InputError(
        f"The model's first dimension does not count rows: its inputs ({shapes}) do not share it with each other and "
        "with an output. Compile it with a first dimension of 1."
    )


class Scorer:
    def __init__(
        self, signature: Mapping[str, Any], axis: RowAxis | None, feeds: Sequence[Feed], flags: Sequence[bool] | None
    ) -> None:
        """With `flags`, rows go to the float64 entry, and those follow each row."""
        self.feeds = feeds
        self.flags = flags
        self.alone = axis is None or not axis.independent  # each row is given a call of its own
        self.fixed_rows = axis.size if axis else _rows_of_a_call(signature)
        self._scalars = [not spec["shape"] for spec in signature["Inputs"]]
        self._described = {feed.source for feed in feeds}
        row_sizes = {self.fixed_rows, *(dimensions(spec)[0] for spec in signature["Inputs"] if spec["shape"])}
        self.outputs = []
        for spec in signature["Outputs"]:
            has_rows = bool(spec["shape"]) and dimensions(spec)[0] in row_sizes
            shape = tuple(dimensions(spec)[has_rows:])
            classes = {"classes": json.dumps(spec["classes"])} if "classes" in spec else None
            labels = label_names(spec)
            field = pa.field(spec["name"], column_type("str" if labels else spec["dtype"], shape), metadata=classes)
            self.outputs.append(Output(field, shape, has_rows, labels))

    def call_rows(self, shapes: Shapes | None = None) -> int:
        """For rows of these shapes, or else of likely ones."""
        if self.alone:
            return 1
        shapes = shapes or [_guess(feed.input.shape) for feed in self.feeds]
        types = [feed.input.dtype for feed in self.feeds]
        weights = [_INDEX_WEIGHT if dtype.kind in "iu" and dtype.itemsize > 2 else 1 for dtype in types]
        elements = max(math.prod(shape) * weight for shape, weight in zip(shapes, weights, strict=True))
        return self.fixed_rows or min(max(_CALL_ELEMENTS // max(elements, 1), 1), MAX_CALL_ROWS)

    def row_bytes(self) -> int:
        """An estimate, for a row's inputs and outputs together."""
        shapes = [feed.input.shape for feed in self.feeds] + [output.shape for output in self.outputs]
        return sum(8 * math.prod(_guess(shape)) for shape in shapes)

    def score(self, model: Model, columns: Sequence[pa.Array]) -> list[pa.Array]:
        """`columns` are those of `Source.read`, after the kept ones."""
        lists = dict(zip((feed.input.name for feed in self.feeds if feed.columns), columns, strict=True))
        parts, order = [], []
        for rows, shapes in self._groups(lists):
            step = self.call_rows(shapes)
            for chosen in (rows[start : start + step] for start in range(0, len(rows), step)):
                if chosen[-1] - chosen[0] < len(chosen):
                    picked = {name: it.slice(chosen[0], len(chosen)) for name, it in lists.items()}
                else:
                    picked = {name: it.take(chosen) for name, it in lists.items()}
                parts.append(self._call(model, picked, shapes, chosen))
            order.append(rows)
        results = [pa.concat_arrays(arrays) for arrays in zip(*parts, strict=True)]
        return results if len(order) == 1 else [it.take(np.argsort(np.concatenate(order))) for it in results]

    def _groups(self, lists: Mapping[str, pa.Array]) -> Iterator[tuple[np.ndarray, Shapes]]:
        """Rows share a call only if their free sizes are equal: padding to a neighbour's would change some answers."""
        count = len(next(iter(lists.values())))
        sizes: dict[str, np.ndarray] = {}
        for feed in (feed for feed in self.feeds if feed.columns and feed.input.width is None):
            extents = Ragged.of(lists[feed.input.name]).extents()
            if feed.input.name in self._described:  # its length says that this one step is only padding
                extents[:, 0] = np.maximum(extents[:, 0], 1)
            for name, found in zip(feed.input.shape, extents.T, strict=True):
                if isinstance(name, str) and (differs := sizes.setdefault(name, found) != found).any():
                    if (differs := differs & (np.maximum(sizes[name], found) > 1)).any():
                        row = int(differs.argmax())
                        problem = f"has {found[row]} along {name!r}, where another input has {sizes[name][row]}"
                        raise RowError(row, f"column {feed.columns[0]!r} {problem}")
                    sizes[name] = np.maximum(sizes[name], found)
        shapes = {feed.input.name: feed.input.shape for feed in self.feeds}
        for feed in (feed for feed in self.feeds if feed.kind is Kind.MASK):
            if isinstance(name := feed.input.shape[0], str):
                sizes.setdefault(name, sizes[str(shapes[feed.source][0])])
        groups, members = np.zeros((1, 0), int), np.zeros(count, int)
        if sizes:
            groups, members = np.unique(np.stack(list(sizes.values()), axis=1), axis=0, return_inverse=True)
        for index, group in enumerate(groups):
            size = dict(zip(sizes, map(int, group), strict=True))
            rows = np.flatnonzero(members == index)
            actual = [[size[n] if isinstance(n, str) else n for n in shape] for shape in shapes.values()]
            if max(map(math.prod, actual)) > MAX_ROW_ELEMENTS:
                raise RowError(int(rows[0]), f"once padded, it is over the limit of {MAX_ROW_ELEMENTS:,} elements")
            yield rows, actual

    def _tensor(self, feed: Feed, lists: Mapping[str, pa.Array], shape: Sequence[int]) -> np.ndarray:
        column = lists[feed.source or feed.input.name]
        if feed.kind is Kind.CELLS:
            dense: np.ndarray = column.flatten().to_numpy(zero_copy_only=False)
        elif feed.kind is Kind.LIST:
            dense = Ragged.of(column).padded(shape or [1])
        else:
            dense = Ragged.of(column).lengths[0]
            dense = np.arange(shape[0]) < dense[:, None] if feed.kind is Kind.MASK else dense
        return dense.reshape(len(column), *shape)

    def _run(self, model: Model, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        count = len(arrays[0])
        if self.fixed_rows and count < self.fixed_rows:  # with a real row, since zeros may be refused
            arrays = [np.concatenate([x, np.repeat(x[-1:], self.fixed_rows - count, axis=0)]) for x in arrays]
        inputs = [x[0] if scalar else x for x, scalar in zip(arrays, self._scalars, strict=True)]
        if self.flags:
            inputs = [np.hstack([x, np.broadcast_to(self.flags, (len(x), len(self.flags)))]) for x in inputs]
        entry = MAIN_ENTRY if self.flags is None else WIDE_ENTRY
        results = model._run_entry(entry, dict(zip(model.input_names, inputs, strict=True)))
        pairs = list(zip(results, self.outputs, strict=True))
        if any(output.has_rows and len(y) != len(arrays[0]) for y, output in pairs):
            raise ModelError("It does not give one row of each output for one row of input.")
        return [y[:count] if output.has_rows else y[None] for y, output in pairs]

    def _call(self, model: Model, lists: Mapping[str, pa.Array], shapes: Shapes, rows: np.ndarray) -> list[pa.Array]:
        arrays = [self._tensor(feed, lists, shape) for feed, shape in zip(self.feeds, shapes, strict=True)]
        try:
            results = self._run(model, arrays)
        except ModelError as error:
            for i, row in enumerate(rows):
                try:
                    self._run(model, [x[i : i + 1] for x in arrays])
                except ModelError as own:
                    raise RowError(int(row), f"the model cannot run on this row. {own}") from own
            raise RowError(int(rows[0]), f"the model cannot run on {len(rows)} rows from here. {error}") from error
        return [to_column(y, output.field.type, output.labels) for y, output in zip(results, self.outputs, strict=True)]
