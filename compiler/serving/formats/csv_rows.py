"""CSV: one row of the model's only input on each line."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, from_numbers, only_input, read_number, takes_integers
from compiler.serving.merging import Arrays

_MISSING = ("", "na", "n/a", "#n/a", "#na", "<na>", "null", "none", "\\n")
_WORDS = dict.fromkeys(_MISSING, math.nan) | {"true": 1, "false": 0}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")  # a little over one, or over a thousand

Line = tuple[int, list[str]]


def read(text: str, specs: Sequence[Spec]) -> np.ndarray:
    spec = only_input(specs, "CSV")
    row_shape, whole = spec["shape"][1:], takes_integers(spec)
    if len(row_shape) > 1 and -1 in row_shape:
        raise bad_input(f"CSV cannot give the free dimensions of input {spec['name']!r}. Send JSON or npy.")
    lines = _lines(text, separator := _separator(text))
    columns = _header(lines, spec)
    start, header = lines.pop(0) if columns else (0, [])
    if not lines:
        raise bad_input("The CSV has no rows.")
    if not row_shape and not header and len(lines) == 1:  # a vector may lie on one line
        lines = [(lines[0][0], [cell]) for cell in lines[0][1]]
    width = len(header) if header else len(lines[0][1]) if -1 in row_shape else math.prod(row_shape)
    for before, after in pairwise([start, *(number for number, _ in lines)] if width == 1 else ()):
        if after > before + 1:
            raise bad_input(
                f"Line {before + 1} is empty, which in one column may be a missing value. Write nan for it."
            )
    rows = []
    for number, cells in lines:
        if len(cells) != width:
            _numbers(number, cells, range(0 if header else len(cells)), whole)  # a title is the likelier fault
            other = "the header has" if header else "the first has" if -1 in row_shape else "the model takes"
            raise bad_input(f"Line {number} has {len(cells)} values, but {other} {width}.")
        if header and not "".join(cells).strip():
            raise bad_input(f"Line {number} has only separators. Remove it, or write nan for its missing values.")
        rows.append(_numbers(number, cells, columns or range(width), whole))
    if separator == ";":
        _refuse_thousands_points(lines, columns or range(width))
    return from_numbers(spec, rows).reshape(len(rows), *row_shape)


def _separator(text: str) -> str:
    first = text.lstrip().partition("\n")[0]
    return max(";\t,", key=lambda mark: first.count(mark) * (1 if mark == "," else 3))  # 1,5;2,5 has two cells


def _lines(text: str, separator: str) -> list[Line]:
    """Those that are not blank, with their numbers."""
    if "\0" in text:
        raise bad_input(
            "The body has NUL bytes, so it is not CSV. If it is UTF-16, add charset=utf-16 to Content-Type."
        )
    raw = list(io.StringIO(text, newline=""))
    reader = csv.reader(raw, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, cells) for cells in reader if len(cells) > 1 or raw[reader.line_num - 1].strip()]
    except csv.Error as error:
        raise bad_input(f"Line {reader.line_num} is not valid CSV: {error}.") from None


def _fold(name: str) -> str:
    """LightGBM writes a space in a feature's name as _."""
    return " ".join(name.replace("_", " ").split()).casefold()


def _header(lines: Sequence[Line], spec: Spec) -> list[int] | None:
    """Where each feature is, if the first line names them."""
    features = spec.get("feature_names")
    if not features or not lines or len(features) != math.prod(spec["shape"][1:]):
        return None
    cells = lines[0][1]
    if all(_cell(cell, False) is not None for cell in cells):
        if len(lines) > 1 and sorted(cells) == sorted(features):
            raise bad_input("The first line may be a header or a row, since the feature names are numbers. Remove it.")
        return None
    places: dict[str, list[int]] = {}
    for place, cell in enumerate(cells):
        places.setdefault(_fold(cell), []).append(place)
    if places.keys().isdisjoint(map(_fold, features)):
        return None
    columns = []
    for name in features:
        found = places.get(_fold(name), [])
        if len(found) > 1 or (found and found[0] in columns):  # names that differ only in case or spacing
            found = [place for place in found if cells[place].strip() == name]
        if len(found) != 1:
            raise bad_input(f"The header has {len(found) or 'no'} columns named {name!r}, and the model needs one.")
        columns += found
    return columns


def _cell(cell: str, whole: bool) -> float | None:
    try:
        return read_number(cell, whole)
    except ValueError:
        return _WORDS.get(cell.strip().lower())


def _numbers(number: int, cells: Sequence[str], columns: Sequence[int], whole: bool) -> list[float]:
    row = []
    for column in columns:
        if (value := _cell(cell := cells[column], whole)) is None:
            if "," in cell and _cell(cell.replace(".", "").replace(",", ""), False) is not None:
                advice = " Write it with a decimal point, and no other separator."
            else:
                advice = " The first line must be a row, or a header of the model's feature names." * (number == 1)
            raise bad_input(f"Line {number}, column {column + 1}: {cell!r:.40} is not a number.{advice}")
        row.append(value)
    return row


def _refuse_thousands_points(lines: Sequence[Line], columns: Sequence[int]) -> None:
    """Spreadsheets that separate by semicolons write 1234 as 1.234. A cell such as 1.5 shows that this one does not."""
    pointed = [(number, i, cells[i].strip()) for number, cells in lines for i in columns if "." in cells[i]]
    if pointed and all(_EITHER_WAY.fullmatch(cell) for _, _, cell in pointed):
        number, column, cell = pointed[0]
        raise bad_input(
            f"Line {number}, column {column + 1}: among semicolons, {cell!r} could have a decimal point or a thousands "
            "separator. Separate the cells with commas, and do not group digits."
        )


def write(outputs: Arrays, line_per_row: bool) -> bytes:
    """A row's outputs stand side by side. As in Neo, single numbers share one line."""
    outputs = [np.atleast_1d(output) for output in outputs]
    if len({len(output) for output in outputs}) > 1:
        raise Refusal(406, "The model's outputs have different numbers of rows, which CSV cannot hold. Accept JSON.")
    tables = [
        (y.astype(np.uint8) if y.dtype == bool else y).reshape(len(y), math.prod(y.shape[1:])).tolist() for y in outputs
    ]
    lines = [",".join(repr(value) for part in row for value in part) for row in zip(*tables, strict=True)]
    if line_per_row:
        return "".join(line + "\n" for line in lines).encode()
    return ("," if len(outputs) == 1 and outputs[0].size == len(lines) else "\n").join(lines).encode()
