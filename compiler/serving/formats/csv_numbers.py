"""What the cells of a CSV body stand for."""

from __future__ import annotations

import math
import re

import numpy as np

from compiler.serving.failures import bad_input
from compiler.serving.formats.arrays import Spec, from_numbers, takes_integers
from compiler.serving.formats.csv_lines import Cells
from compiler.serving.formats.number_text import PIECE, read_number

_MISSING = ("", "na", "n/a", "#n/a", "#na", "<na>", "null", "none", "\\n")
_WORDS = dict.fromkeys(_MISSING, math.nan) | {"true": 1, "false": 0}
_USUAL_SPELLINGS = {
    space + spelled: value
    for word, value in _WORDS.items()
    for spelled in (word, word.upper(), word.title())
    for space in ("", " ")
}
_EITHER_WAY = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*")  # a little over one, or over a thousand
_EXACT_IN_FLOAT64 = 2**53


def is_number(text: str) -> bool:
    try:
        _number(text, whole=False)
    except ValueError:
        return False
    except OverflowError:
        pass
    return True


def read_cells(cells: Cells, spec: Spec) -> np.ndarray:
    """A row for each line, in the input's type or in float64."""
    pieces = []
    for start in range(0, len(cells.texts), PIECE):
        texts = cells.texts[start : start + PIECE]
        values = _all_at_once(texts, spec)
        pieces.append(_one_by_one(texts, cells, spec) if values is None else values)
    flat = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return flat.reshape(len(cells.lines), len(cells.columns))


def _number(text: str, whole: bool) -> float:
    word = text.strip().lower()
    return _WORDS[word] if word in _WORDS else read_number(text, whole)


def _all_at_once(texts: list[str], spec: Spec) -> np.ndarray | None:
    """None if any cell needs a closer look."""
    if "_" in "".join(texts):
        return None
    for attempt in (texts, map(_USUAL_SPELLINGS.get, texts, texts)):
        try:
            values = np.fromiter(map(float, attempt), np.float64, len(texts))
        except ValueError:
            continue
        if not takes_integers(spec):
            infinite = {texts[i] for i in np.isinf(values).nonzero()[0].tolist()}
            return values if all("inf" in text.lower() for text in infinite) else None
        if (np.abs(values) < _EXACT_IN_FLOAT64).all():
            whole = values.astype(np.int64).astype(spec["dtype"])
            return whole if (whole == values).all() else None
    return None


def _one_by_one(texts: list[str], cells: Cells, spec: Spec) -> np.ndarray:
    whole = takes_integers(spec)
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    numbers = []
    for text in places:
        try:
            numbers.append(_number(text, whole))
        except (ValueError, OverflowError) as error:
            line, column = cells.place(text)
            why = (
                f"is too large for {spec['dtype']}." if isinstance(error, OverflowError) else _not_a_number(text, line)
            )
            raise bad_input(f"Line {line}, column {column}: {text.strip()!r:.40} {why}") from None
    return from_numbers(spec, numbers)[list(map(places.__getitem__, texts))]


def _not_a_number(text: str, line: int) -> str:
    if "," in text and is_number(text.replace(".", "").replace(",", "")):
        return "is not a number. Write it with a decimal point, and no other separator."
    if line == 1:
        return "is not a number. The first line must be a row, or a header of the model's feature names."
    return "is not a number."


class Points:
    """Spreadsheets that separate by semicolons write 1234 as 1.234. A cell such as 1.5 shows that this one does not."""

    def __init__(self) -> None:
        self._decimal = False
        self._first_doubt = ""

    def watch(self, cells: Cells) -> None:
        if self._decimal or "." not in "".join(cells.texts):
            return
        pointed = [text for text in dict.fromkeys(cells.texts) if "." in text]
        self._decimal = not all(map(_EITHER_WAY.fullmatch, pointed))
        if not self._first_doubt:
            line, column = cells.place(pointed[0])
            self._first_doubt = f"Line {line}, column {column}: among semicolons, {pointed[0].strip()!r}"

    def refuse_doubt(self) -> None:
        if self._first_doubt and not self._decimal:
            raise bad_input(
                f"{self._first_doubt} could have a decimal point or a thousands separator. Separate the cells with "
                "commas, and do not group digits."
            )
