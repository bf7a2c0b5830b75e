"""The code that an artifact takes for each value of a categorical column."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

UNKNOWN_CODE = -1.0
REFUSED_CODE = -math.inf  # `Categories.objection` says why
EMPTY_CELL = object()  # of CSV, where the empty text is a category: it may be that, or a missing value
_FIRST_INEXACT = 2**53  # float64 rounds the next integer to this one


def is_null(value: Any) -> bool:
    """Whether it is None, or pandas' NA or NaT."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _as_number(value: Any) -> float | None:
    """A whole number stays exact, since float64 cannot tell large ids apart."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.lower(), None if "_" in value else value)
    for kind in (int, float) if isinstance(value, (str, int)) else (float,):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return kind(value)
    return None


def is_large_id(value: Any) -> bool:
    return isinstance(value, int) and abs(value) >= _FIRST_INEXACT


class Categories:
    """One of an input's `categories` in compiled.meta, which `docs/artifact.md` describes."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.problem: str | None = record.get("problem")
        self.is_listed = record["values"] is not None
        values = record["values"] or ()
        # An imputer's fill value may be of the other kind, as "missing" is among the numbers 1, 2 and 3.
        kinds = [isinstance(value, str) for value in values if value is not None]
        self.has_text = any(kinds) and 2 * sum(kinds) >= len(kinds)
        self.is_read_as_text = self.has_text or bool(self.problem) or any(map(is_large_id, values))  # from CSV
        # XGBoost before 3.4 cuts off the end of a list that is not ASCII, but keeps each category's length.
        self._cut = [(float(code), values[code], length) for code, length in record.get("cut", ())]
        cut = {code for code, _, _ in self._cut}
        self._codes = {value: float(code) for code, value in enumerate(values) if code not in cut}
        self._unknown = {"missing": math.nan, "other": UNKNOWN_CODE, "error": REFUSED_CODE}[record["unknown"]]
        self._from_booster = bool(record.get("booster"))
        # A reader of CSV turns the text "07030" into a number, and True into a flag. The keys say which were text.
        self._spelled: dict[tuple[float | None, bool], float] = {}
        for value, code in self._codes.items():
            key = _as_number(value), isinstance(value, str)
            if key[0] is not None:
                self._spelled[key] = REFUSED_CODE if key in self._spelled else code
        self.null_code = math.nan if record.get("null_code") is None else float(record["null_code"])
        self._nan_code = self.null_code if record.get("nan_is_null") else math.nan
        self._none_is_value = not self._from_booster and not record.get("nan_is_null")

    def lists(self, text: str) -> bool:
        return text in self._codes

    def _may_be_code(self, number: float | None) -> bool:
        """A booster's text column that holds small whole numbers has probably been encoded already."""
        return self._from_booster and self.has_text and not self._spelled and number in range(len(self._codes))

    def code(self, value: Any) -> float:
        """scikit-learn takes a None in a column of objects for a value, and not for a missing one."""
        if value is EMPTY_CELL:
            return self.null_code if self.null_code == self._codes[""] else REFUSED_CODE
        if is_null(value):
            is_value = value is None and self._none_is_value
            return self._codes.get(None, self._unknown) if is_value else self.null_code
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if value in self._codes:
            return self._codes[value]
        if value != value:
            return self._nan_code
        alike = [
            (code, start) for code, start, size in self._cut if str(value).startswith(start) and len(str(value)) == size
        ]
        if len(alike) == 1 and alike[0][1]:
            return alike[0][0]
        number = _as_number(value)
        if not self.is_listed:
            return REFUSED_CODE if number is None or self.problem else number
        otherwise = REFUSED_CODE if self._may_be_code(number) else self._unknown
        return self._spelled.get((number, not isinstance(value, str)), otherwise)

    def objection(self, value: Any) -> str:
        """Why the value has no code, as the end of a sentence that names its column."""
        if value is EMPTY_CELL:
            return "is empty, which in CSV may be a missing value or the model's category ''. Use Parquet or JSON"
        if not self.is_listed:
            why = self.problem or "the model's file does not list that column's categories. Give their codes"
        elif self._may_be_code(_as_number(value)):
            why = "the column's categories are text. A table must hold those, and not their codes"
        elif self._cut:
            why = "the model does not know that category, or XGBoost lost it. Train it with XGBoost 3.4 or later"
        else:
            why = "the model does not know that category"
        return f"holds {value!r:.60}, but {why}"
