"""CSV: one row of the model's only input on each line."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, from_numbers, only_input, takes_integers
from compiler.serving.formats.csv_header import find_table
from compiler.serving.formats.csv_lines import blocks
from compiler.serving.formats.csv_numbers import read_blocks
from compiler.serving.formats.number_text import write_rows
from compiler.serving.merging import Arrays

_FEW_PLAIN_ROWS = re.compile(rb"[-+0-9.e,\r\n]{1,4096}")


def read_plain(body: bytes, specs: Sequence[Spec]) -> np.ndarray | None:
    """A shortcut for the usual request: a few rows of bare numbers, with nothing to detect. None for any other."""
    spec = only_input(specs, "CSV")
    if len(spec["shape"]) != 2 or not _FEW_PLAIN_ROWS.fullmatch(body):
        return None
    lines = body.splitlines()
    if len(lines) > 1 and lines[0].partition(b",")[0].decode() in spec.get("feature_names", ()):
        return None
    largest = 2**31 if takes_integers(spec) else math.inf
    try:
        rows = [[float(cell or "nan") for cell in line.split(b",")] for line in lines if line]
    except ValueError:
        return None
    if len(rows) < len(lines) or any(len(row) != spec["shape"][1] for row in rows):
        return None
    if any(abs(number) >= largest for row in rows for number in row):
        return None
    return from_numbers(spec, rows)


def read(text: str, specs: Sequence[Spec]) -> np.ndarray:
    spec = only_input(specs, "CSV")
    row_shape = spec["shape"][1:]
    if len(row_shape) > 1 and -1 in row_shape:
        raise bad_input(f"CSV cannot give the free dimensions of input {spec['name']!r}. Send JSON or npy.")
    text = _with_line_feeds(text)
    table = find_table(text, spec)
    parts = read_blocks(blocks(text, table), table.separator, spec)
    if not parts:
        raise bad_input("The CSV has no rows.")
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    ignored = math.prod(row_shape) - rows.shape[1]
    if table.features and ignored > 0:  # a config may give a model more columns than it has features
        rows = np.pad(rows, [(0, 0), (0, ignored)])
    return rows.reshape(len(rows), *row_shape) if row_shape else rows.ravel()


def _with_line_feeds(text: str) -> str:
    if "\0" in text:
        advice = "If it is UTF-16, add charset=utf-16 to Content-Type."
        raise bad_input(f"The body has NUL bytes, so it is not CSV. {advice}")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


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
