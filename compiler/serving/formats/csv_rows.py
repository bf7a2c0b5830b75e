"""CSV: one row of the model's only input on each line."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, only_input, takes_integers
from compiler.serving.formats.csv_lines import Table, blocks, first_record
from compiler.serving.formats.csv_numbers import Points, is_number, read_cells
from compiler.serving.formats.number_text import write_rows
from compiler.serving.merging import Arrays

_FEW_PLAIN_ROWS = re.compile(r"[-+0-9.e,\r\n]{1,4096}")


def read(text: str, specs: Sequence[Spec]) -> np.ndarray:
    spec = only_input(specs, "CSV")
    row_shape = spec["shape"][1:]
    if len(row_shape) > 1 and -1 in row_shape:
        raise bad_input(f"CSV cannot give the free dimensions of input {spec['name']!r}. Send JSON or npy.")
    rows = _few_plain_rows(text, spec)
    if rows is None:
        rows = _any_rows(_with_line_feeds(text), spec)
    return rows.reshape(len(rows), *row_shape) if row_shape else rows.ravel()


def _few_plain_rows(text: str, spec: Spec) -> np.ndarray | None:
    """A shortcut for the usual request, in which there is nothing to detect. None for any other."""
    if takes_integers(spec) or not _FEW_PLAIN_ROWS.fullmatch(text):
        return None
    lines = text.splitlines()
    if len(lines) > 1 and lines[0].partition(",")[0] in spec.get("feature_names", ()):
        return None
    try:
        rows = [[float(cell or "nan") for cell in line.split(",")] for line in lines]
    except ValueError:
        return None
    width = math.prod(spec["shape"][1:])
    if width < 2 or any(len(row) != width or math.inf in map(abs, row) for row in rows):
        return None
    return np.array(rows)


def _any_rows(text: str, spec: Spec) -> np.ndarray:
    row_shape = spec["shape"][1:]
    separator = _separator(text)
    first, header_end = first_record(text, separator)
    if not first:
        raise bad_input("The CSV has no rows.")
    is_only_line = text.strip().count("\n") == 0
    features = _header(first, is_only_line, spec)
    if features:
        table = Table(separator, len(first), "the header has", header_end, "refuse")
    elif -1 in row_shape or (is_only_line and not row_shape):  # a vector may lie on one line
        table = Table(separator, len(first), "the first has")
    else:
        table = Table(separator, math.prod(row_shape), "the model takes")

    points, parts = Points(), []
    for cells in blocks(text, table):
        cells = cells.select(features) if features else cells
        parts.append(read_cells(cells, spec))
        if separator == ";":
            points.watch(cells)
    if not parts:
        raise bad_input("The CSV has no rows.")
    points.refuse_doubt()
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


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
