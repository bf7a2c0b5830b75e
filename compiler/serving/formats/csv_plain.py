"""A shortcut for the usual CSV request: a few rows of bare numbers and commas, perhaps below a header."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from compiler.serving.formats.arrays import Spec, from_numbers, only_input, takes_integers
from compiler.serving.formats.csv_header import below_full_header
from compiler.serving.formats.csv_lines import Table
from compiler.system.text import decode
from compiler.tables.cells import is_value

_MAX_BYTES = 4096
_HEADER_AND_ROWS = re.compile(rb"([^\0\r\n]+\r?\n)??([-+0-9.e,\r\n]+)")


def read(body: bytes, charset: str | None, specs: Sequence[Spec]) -> np.ndarray | None:
    """None for any other body, and for one with a fault, which the full reader then names."""
    spec = only_input(specs, "CSV")
    found = _HEADER_AND_ROWS.fullmatch(body) if len(body) <= _MAX_BYTES and len(spec["shape"]) == 2 else None
    if not found:
        return None
    header, text = found.groups()
    lines = text.splitlines()
    features = spec.get("feature_names", ())
    number = int if takes_integers(spec) else float
    try:
        rows = [[number(cell or b"nan") for cell in line.split(b",")] for line in lines]
        table = _table(header, charset, tuple(features)) if header and features else None
    except (ValueError, LookupError):
        return None
    width = table.width if table else spec["shape"][1]
    for line, row in zip(lines, rows, strict=True):
        if len(row) != width or math.inf in map(abs, row) or not line.strip(b","):
            return None
    if table and len(table.features) == spec["shape"][1]:
        return from_numbers(spec, [[row[column] for column in table.features] for row in rows])
    may_have_header = header or (len(rows) > 1 and features and is_value(features[0]))
    return None if may_have_header else from_numbers(spec, rows)


@lru_cache(64)
def _table(header: bytes, charset: str | None, features: tuple[str, ...]) -> Table | None:
    table = below_full_header(decode(header, charset), features)
    return table if table and table.separator == "," else None
