"""The number that a cell's text stands for. A cell that could mean two numbers is refused.

The patterns are for tidied cells, and mean the same to `re` and to RE2, so Arrow can apply them to whole columns.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from functools import cache

from compiler.runtime.categories import EMPTY_CELL, Categories
from compiler.runtime.frames import NULL

_NAN = ("nan", "+nan", "-nan", "nan(ind)", "-nan(ind)")  # the last two are from Microsoft's C library
MISSING = ("", *_NAN, "na", "n/a", "null", "none", "<na>", "#n/a", "#na", "\\n")
TRUTH_VALUES = {"true": "1", "false": "0"}
MINUS = "\u2212"
UNSURE = "?"  # as a decimal mark: the table may well use commas, but no cell shows it
DOUBTFUL = "could have a decimal mark or a thousands separator"
ZERO_FRACTION = r"\.0*$"

_OTHER_MARK = {".": ",", ",": "."}
_EXPONENT = r"(e[+-]?\d+)?"
_GAP = "[ '\u2019\u00a0\u202f]"  # between groups of digits, in any notation
_DIGITS = rf"(\d+|\d{{1,3}}(([.,]|{_GAP})\d{{3}})+)([.,]\d*)?|[.,]\d+"
_ANY_NUMBER = re.compile(rf"[+\-{MINUS}]?(({_DIGITS}){_EXPONENT}|inf(inity)?)", re.I | re.ASCII)
_INTEGER = re.compile(r"([+-]?\d{1,40})(\.0*)?")


class CellError(ValueError):
    """Its text goes on from the cell's, as in "is not a number"."""


def tidy(cell: str) -> str:
    return cell.strip().lower().replace(MINUS, "-")


def is_number(cell: str) -> bool:
    """In any notation."""
    return bool(_ANY_NUMBER.fullmatch(cell.strip()))


def is_value(cell: str) -> bool:
    """Whether it could be a feature's value, and so is unlikely to be a name."""
    return is_number(cell) or tidy(cell) in MISSING or tidy(cell) in TRUTH_VALUES


def either_way(marks: str) -> str:
    """The pattern of cells such as 1,234: a little over one, or over a thousand."""
    return rf"[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}"


def _with_decimals(mark: str) -> str:
    whole_part = rf"\d[\d{_OTHER_MARK[mark]}]*|\d+({_GAP}\d{{3}})+"
    return rf"[+-]?({whole_part})?[{mark}]\d+{_EXPONENT}"


def vote_on_decimal(count: Callable[[str, str], int]) -> str | None:
    """The decimal mark that most cells prove, if any does.

    `count` gives the number of cells that match its first pattern and not its second.
    """
    votes = {mark: count(_with_decimals(mark), either_way(mark)) for mark in _OTHER_MARK}
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def shown_decimal(cells: Iterable[str]) -> str | None:
    lines = "\n".join(map(str.strip, cells)).lower().replace(MINUS, "-")
    return vote_on_decimal(lambda wanted, unless: len(re.findall(f"(?am)^(?!{unless}$){wanted}$", lines)))


def unproved_decimal(separator: str) -> str:
    """The mark to assume where no cell shows one. Spreadsheets that separate by semicolons write 1234 as 1.234."""
    return UNSURE if separator == ";" else "."


class Notation:
    """How one table writes its numbers."""

    def __init__(self, decimal: str, stated: bool) -> None:
        """`stated` says that the user gave the decimal mark, which leaves no cell in doubt."""
        self.decimal = decimal
        self.mark = mark = "," if decimal == "," else "."
        self.other_mark = _OTHER_MARK[mark]
        self.doubtful = None if stated else _compile(either_way(".," if decimal == UNSURE else self.other_mark))
        self.group_separator = _compile(f"([{self.other_mark}]|{_GAP})")
        self.grouped = _compile(rf"[+-]?[1-9]\d{{0,2}}({self.group_separator.pattern}\d{{3}})+([{mark}]\d*)?")
        self.plain = _compile(rf"[+-]?((\d+[{mark}]?\d*|[{mark}]\d+){_EXPONENT}|inf|infinity)")

    def misfit(self, cell: str) -> str:
        """What is wrong with a cell that is not plain, even without its group separators."""
        if is_number(cell):
            return f"is not a number with the decimal mark {self.mark!r} that the others have"
        return "is not a number"

    def read(self, cell: str, whole: bool) -> float | int:
        """NaN if it is missing. `whole` keeps every digit of an integer. Raises OverflowError past float64."""
        text = tidy(cell)
        if text in MISSING:
            return math.nan
        if self.doubtful and self.doubtful.fullmatch(text):
            raise CellError(DOUBTFUL)
        if self.grouped.fullmatch(text):
            text = self.group_separator.sub("", text)
        text = TRUTH_VALUES.get(text, text)
        if not self.plain.fullmatch(text):
            raise CellError(self.misfit(cell))
        text = text.replace(",", ".")
        integer = _INTEGER.fullmatch(text) if whole else None
        number = int(integer[1]) if integer else float(text)
        if math.isinf(number) and "inf" not in text:
            raise OverflowError(cell)
        return number


@cache
def notation_of(decimal: str, stated: bool = False) -> Notation:
    return Notation(decimal, stated)


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def category_in(cell: str, categories: Categories) -> object:
    """The value in a text cell. A listed category wins over a word for a missing value, as NA does for Namibia."""
    if categories.lists(cell):
        return cell or EMPTY_CELL
    return NULL if tidy(cell) in MISSING and not categories.lists(cell.strip()) else cell.strip() or EMPTY_CELL
