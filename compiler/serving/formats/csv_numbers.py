"""Applies the rules for cells to a CSV body, to thousands of cells at once where they are all ordinary."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from compiler.serving.failures import bad_input
from compiler.serving.formats.arrays import Spec, from_numbers, takes_integers
from compiler.serving.formats.csv_lines import Cells
from compiler.serving.formats.number_text import PIECE
from compiler.tables.cells import (
    DOUBTFUL,
    MISSING,
    TRUTH_VALUES,
    UNSURE,
    CellError,
    Notation,
    either_way,
    notation_of,
    shown_decimal,
    unproved_decimal,
)

_USUAL_SPELLINGS = {
    space + spelled: float(value)
    for word, value in (dict.fromkeys(MISSING, "nan") | TRUTH_VALUES).items()
    for spelled in (word, word.upper(), word.title())
    for space in ("", " ")
}
# The shortest cells are the most that a body can hold, and looking one up is quicker than parsing it.
_KNOWN = _USUAL_SPELLINGS | {str(number): float(number) for number in range(-99, 1000)}
_EXACT_IN_FLOAT64 = 2**53


def read_blocks(blocks: Iterable[Cells], separator: str, spec: Spec) -> list[np.ndarray]:
    """An array for each block. One that depends on the decimal mark waits until some block has shown that."""
    unproved = unproved_decimal(separator)
    decimal = None
    parts: list[np.ndarray | Cells] = []
    for cells in blocks:
        joined = "" if decimal else "".join(cells.texts)
        if "," in joined or ("." in joined and unproved == UNSURE):
            decimal = shown_decimal(cells.texts)
            if not decimal:
                parts.append(cells)
                continue
        elif "." in joined:
            decimal = "."
        parts.append(_read(cells, notation_of(decimal or "."), spec))
    notation = notation_of(decimal or unproved)
    return [_read(part, notation, spec) if isinstance(part, Cells) else part for part in parts]


def _read(cells: Cells, notation: Notation, spec: Spec) -> np.ndarray:
    """A row for each line, in the input's type or in float64."""
    pieces = []
    for start in range(0, len(cells.texts), PIECE):
        texts = cells.texts[start : start + PIECE]
        respelled = _as_python_spells(texts, notation)
        values = _all_at_once(respelled, spec) if respelled else None
        pieces.append(_one_by_one(texts, cells, notation, spec) if values is None else values)
    flat = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return flat.reshape(len(cells.lines), len(cells.columns))


def _as_python_spells(texts: list[str], notation: Notation) -> list[str] | None:
    """With decimal points and no grouping. None if `float` might then take a cell that the rules do not."""
    lines = "\n".join(texts)
    if not lines.isascii() or "_" in lines or (notation.decimal == UNSURE and "." in lines):
        return None
    other = notation.other_mark
    if notation.mark == "." and other not in lines:
        return texts
    if other in lines:
        surely_grouped = f"(?am)^(?!{either_way(other)}$){notation.grouped.pattern}$"
        if other in re.sub(surely_grouped, "", lines):
            return None
    respelled = lines.replace(other, "").replace(",", ".").split("\n")
    return respelled if len(respelled) == len(texts) else None


def _all_at_once(texts: list[str], spec: Spec) -> np.ndarray | None:
    """None if any cell needs a closer look."""
    for numbers in (map(_KNOWN.__getitem__, texts), map(float, texts), map(float, map(_KNOWN.get, texts, texts))):
        try:
            values = np.fromiter(numbers, np.float64, len(texts))
        except (KeyError, ValueError):
            continue
        if not takes_integers(spec):
            infinite = {texts[i] for i in np.isinf(values).nonzero()[0].tolist()}
            return values if all("inf" in text.lower() for text in infinite) else None
        if (np.abs(values) < _EXACT_IN_FLOAT64).all():
            whole = values.astype(np.int64).astype(spec["dtype"])
            return whole if (whole == values).all() else None
    return None


def _one_by_one(texts: list[str], cells: Cells, notation: Notation, spec: Spec) -> np.ndarray:
    whole = takes_integers(spec)
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    numbers = []
    for text in places:
        try:
            numbers.append(notation.read(text, whole))
        except (CellError, OverflowError) as error:
            line, column = cells.place(text)
            problem = f"is too large for {spec['dtype']}" if isinstance(error, OverflowError) else str(error)
            advice = " Separate the cells with commas, and do not group digits." if problem == DOUBTFUL else ""
            raise bad_input(f"Line {line}, column {column}: {text.strip()!r:.40} {problem}.{advice}") from None
    return from_numbers(spec, numbers)[list(map(places.__getitem__, texts))]
