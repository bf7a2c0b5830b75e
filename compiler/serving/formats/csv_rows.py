"""CSV: one row of the model's only input on each line."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, only_input
from compiler.serving.formats.csv_header import find_table
from compiler.serving.formats.csv_lines import blocks
from compiler.serving.formats.csv_numbers import read_blocks
from compiler.serving.formats.number_text import write_rows
from compiler.serving.merging import Arrays


def read(text: str, specs: Sequence[Spec]) -> np.ndarray:
    spec = only_input(specs, "CSV")
    row_shape = spec["shape"][1:]
    if len(row_shape) > 1 and -1 in row_shape:
        raise bad_input(f"CSV cannot give the free dimensions of input {spec['name']!r}. Send JSON or npy.")
    text = with_line_feeds(text)
    table = find_table(text, spec)
    parts = read_blocks(blocks(text, table), table.separator, spec)
    if not parts:
        raise bad_input("The CSV has no rows.")
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    ignored = math.prod(row_shape) - rows.shape[1]
    if table.features and ignored > 0:  # a config may give a model more columns than it has features
        rows = np.pad(rows, [(0, 0), (0, ignored)])
    return rows.reshape(len(rows), *row_shape) if row_shape else rows.ravel()


def with_line_feeds(text: str) -> str:
    if "\0" in text:
        advice = "If it is UTF-16, add charset=utf-16 to Content-Type."
        raise bad_input(f"The body has NUL bytes, so it is not CSV. {advice}")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


def quoted(text: str) -> str:
    is_plain = text and text == text.strip() and not any(mark in text for mark in ',"\r\n')
    return text if is_plain else '"' + text.replace('"', '""') + '"'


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
