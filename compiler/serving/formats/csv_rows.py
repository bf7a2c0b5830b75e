"""CSV: one row of the model's only input on each line."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, only_input
from compiler.serving.formats.csv_lines import Lines, blocks
from compiler.serving.formats.csv_numbers import Cells, Points, is_number, read_cells
from compiler.serving.formats.number_text import write_rows
from compiler.serving.merging import Arrays


@dataclass(frozen=True)
class _Layout:
    width: int
    width_source: str  # as a message words it
    features: list[int] | None = None  # their columns, if there is a header


def read(text: str, specs: Sequence[Spec]) -> np.ndarray:
    spec = only_input(specs, "CSV")
    row_shape = spec["shape"][1:]
    if len(row_shape) > 1 and -1 in row_shape:
        raise bad_input(f"CSV cannot give the free dimensions of input {spec['name']!r}. Send JSON or npy.")
    text = _with_line_feeds(text)
    separator = _separator(text)
    rest = blocks(text, separator)
    opening = list(islice(rest, 2))
    if not opening:
        raise bad_input("The CSV has no rows.")
    layout = _layout(opening[0].cells_of(0), sum(map(len, opening)) == 1, spec)

    points, parts = Points(), []
    for lines in _rows(chain(opening, rest), layout, spec):
        cells = _feature_cells(lines, layout)
        parts.append(read_cells(cells, spec))
        if layout.features:
            _refuse_only_separators(lines, parts[-1])
        if separator == ";":
            points.watch(cells)
    if not parts:
        raise bad_input("The CSV has no rows.")
    points.refuse_doubt()
    rows = np.concatenate(parts)
    return rows.reshape(len(rows), *row_shape) if row_shape else rows.ravel()


def _with_line_feeds(text: str) -> str:
    if "\0" in text:
        raise bad_input(
            "The body has NUL bytes, so it is not CSV. If it is UTF-16, add charset=utf-16 to Content-Type."
        )
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


def _separator(text: str) -> str:
    first = text.lstrip().partition("\n")[0]
    return max(";\t,", key=lambda mark: first.count(mark) * (1 if mark == "," else 3))  # 1,5;2,5 has two cells


def _layout(first: list[str], is_only_line: bool, spec: Spec) -> _Layout:
    row_shape = spec["shape"][1:]
    if features := _header(first, is_only_line, spec):
        return _Layout(len(first), "the header has", features)
    if -1 in row_shape or (is_only_line and not row_shape):  # a vector may lie on one line
        return _Layout(len(first), "the first has")
    return _Layout(math.prod(row_shape), "the model takes")


def _fold(name: str) -> str:
    """LightGBM writes a space in a feature's name as _."""
    return " ".join(name.replace("_", " ").split()).casefold()


def _header(cells: list[str], is_only_line: bool, spec: Spec) -> list[int] | None:
    """Where each feature is, if the first line names them."""
    features = spec.get("feature_names")
    if not features or len(features) != math.prod(spec["shape"][1:]):
        return None
    if all(map(is_number, set(cells))):
        if not is_only_line and sorted(map(str.strip, cells)) == sorted(features):
            raise bad_input("The first line may be a header or a row, since the feature names are numbers. Remove it.")
        return None
    places: dict[str, list[int]] = {}
    for place, cell in enumerate(cells):
        places.setdefault(_fold(cell), []).append(place)
    if places.keys().isdisjoint(map(_fold, features)):
        return None
    columns: dict[int, str] = {}
    for name in features:
        found = places.get(_fold(name), [])
        if len(found) > 1 or (found and found[0] in columns):  # names that differ only in case or spacing
            found = [place for place in found if cells[place].strip() == name and place not in columns]
        if len(found) != 1:
            raise bad_input(f"The header has {len(found) or 'no'} columns named {name!r}, and the model needs one.")
        columns[found[0]] = name
    return list(columns)


def _rows(all_lines: Iterable[Lines], layout: _Layout, spec: Spec) -> Iterator[Lines]:
    """The lines below any header, once they are seen to have the layout's width."""
    last_number = 0
    for lines in all_lines:
        if layout.features and not last_number:
            last_number = lines.numbers[0]
            lines = lines.only(lines.numbers > last_number)
            if not len(lines):
                continue
        if layout.width == 1:
            _refuse_gaps(np.append(last_number, lines.numbers))
        _refuse_other_widths(lines, layout, spec)
        last_number = lines.numbers[-1]
        yield lines


def _refuse_gaps(numbers: np.ndarray) -> None:
    before_gaps = numbers[:-1][np.diff(numbers) > 1]
    if before_gaps.size:
        empty = before_gaps[0] + 1
        raise bad_input(f"Line {empty} is empty, which in one column may be a missing value. Write nan for it.")


def _refuse_other_widths(lines: Lines, layout: _Layout, spec: Spec) -> None:
    wrong = np.flatnonzero(lines.counts != layout.width)
    if wrong.size:
        texts, number = lines.cells_of(wrong[0]), lines.numbers[wrong[:1]]
        if not layout.features:  # a title is the likelier fault
            read_cells(Cells(texts, number, range(len(texts))), {**spec, "dtype": "float64"})
        raise bad_input(f"Line {number[0]} has {len(texts)} values, but {layout.width_source} {layout.width}.")


def _feature_cells(lines: Lines, layout: _Layout) -> Cells:
    if not layout.features:
        return Cells(lines.cells, lines.numbers, range(layout.width))
    table = np.fromiter(lines.cells, object, len(lines.cells)).reshape(len(lines), layout.width)
    return Cells(table[:, layout.features].ravel().tolist(), lines.numbers, layout.features)


def _refuse_only_separators(lines: Lines, values: np.ndarray) -> None:
    width = int(lines.counts[0])
    for row in np.flatnonzero(np.isnan(values).all(axis=1)).tolist():
        if not "".join(lines.cells[row * width : (row + 1) * width]).strip():
            number = lines.numbers[row]
            raise bad_input(f"Line {number} has only separators. Remove it, or write nan for its missing values.")


def write(outputs: Arrays, line_per_row: bool) -> bytes:
    """A row's outputs stand side by side. As in Neo, single numbers share one line."""
    outputs = [np.atleast_1d(output) for output in outputs]
    if len({len(output) for output in outputs}) > 1:
        raise Refusal(406, "The model's outputs have different numbers of rows, which CSV cannot hold. Accept JSON.")
    width = sum(math.prod(output.shape[1:]) for output in outputs)
    line = ",".join(["%s"] * width)
    between = "," if len(outputs) == width == 1 else "\n"
    if line_per_row:
        line += "\n"
        between = ""
    return write_rows(line, between, outputs, {"True": "1", "False": "0"}).encode()
