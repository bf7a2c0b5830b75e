"""Columns to numbers. It applies the rules for cells with Arrow, to a whole column at once."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from compiler.predict.tables import RowError
from compiler.tables.cells import (
    DOUBTFUL,
    MINUS,
    MISSING,
    TRUTH_VALUES,
    UNSURE,
    ZERO_FRACTION,
    Notation,
    either_way,
    notation_of,
    vote_on_decimal,
)

_VOTING_CELLS = 1 << 19
_SHOWN_LETTERS = 60


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def first_true(flags: pa.Array) -> int | None:
    index: int = pc.index(flags, True).as_py()
    return None if index < 0 else index


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _tidy(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), MINUS, "-")


def shown_decimal(columns: Sequence[pa.Array]) -> str | None:
    """The decimal mark that most cells prove, in the first rows where any does."""
    step = max(_VOTING_CELLS // max(len(columns), 1), 1)
    starts = range(0, len(columns[0]) if columns else 0, step)
    return next(filter(None, (_vote([cells.slice(start, step) for cells in columns]) for start in starts)), None)


def _vote(columns: Sequence[pa.Array]) -> str | None:
    cells = _tidy(pa.concat_arrays(columns))

    def count(wanted: str, unless: str) -> int:
        return pc.sum(pc.and_not(_matches(cells, wanted), _matches(cells, unless))).as_py() or 0

    return vote_on_decimal(count)


def _refuse(cells: pa.Array, flags: pa.Array, problem: str) -> None:
    if (row := first_true(flags)) is not None:
        value = cells[row].as_py()
        cut = isinstance(value, str) and len(value) > _SHOWN_LETTERS
        raise RowError(row, f"holds {value[:_SHOWN_LETTERS] + '...' if cut else value!r}, {problem}")


def _plain(cells: pa.Array, notation: Notation) -> pa.Array:
    """Each number as Arrow parses it, and each missing value as null. The steps are those of `Notation.read`."""
    text = _tidy(cells)
    text = pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)
    if notation.doubtful:
        problem = f"which {DOUBTFUL}. Say which with --decimal . or --decimal ,"
        _refuse(cells, _matches(text, notation.doubtful.pattern), problem)
    grouped = _matches(text, notation.grouped.pattern)
    if pc.any(grouped).as_py():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, notation.group_separator.pattern, ""), text)
    for word, digit in TRUTH_VALUES.items():
        text = pc.if_else(pc.equal(text, word), digit, text)
    wrong = pc.invert(_matches(text, notation.plain.pattern))
    if (row := first_true(wrong)) is not None:
        _refuse(cells, wrong, f"which {notation.misfit(cells[row].as_py())}")
    return pc.utf8_ltrim(pc.replace_substring(text, ",", "."), "+")


def _has_false_nan(cells: pa.Array, numbers: pa.Array) -> bool:
    """Arrow takes "nan(anything)" for NaN."""
    is_nan = pc.is_nan(numbers)
    return bool(is_nan.true_count and pc.match_substring(cells.filter(is_nan), "(").true_count)


def parse(cells: pa.Array, whole: bool, decimal: str, stated: bool) -> pa.Array:
    """To float64, or with `whole` to integers if all are. `stated` says that the user gave the decimal mark."""
    cells = cells.cast(pa.string())
    if not whole and (decimal == "." or (decimal == "," and not pc.any(pc.match_substring(cells, ".")).as_py())):
        with suppress(pa.ArrowInvalid):  # nearly every batch ends here
            numbers = (cells if decimal == "." else pc.replace_substring(cells, ",", ".")).cast(pa.float64())
            if not _has_false_nan(cells, numbers):
                return numbers
    text = _plain(cells, notation_of(decimal, stated))
    if whole:  # a float64 cannot hold every integer
        for kind in (pa.int64(), pa.uint64()):
            with suppress(pa.ArrowInvalid):
                return pc.replace_substring_regex(text, ZERO_FRACTION, "").cast(kind)
    return text.cast(pa.float64())


def holds_numbers(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return is_text(kind) or any(test(kind) for test in tests)


def to_numbers(cells: pa.Array, dtype: np.dtype[Any], decimal: str, stated: bool) -> np.ndarray:
    """Null becomes NaN. Rounding to a finite float is expected; any other change of value is an error."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_decimal(cells.type):  # Arrow's own cast does not round to the nearest float
        cells, decimal = cells.cast(pa.string()), "."
    unfit = f"which the model's {dtype.name} input cannot hold"
    if is_text(cells.type):
        text, cells = cells, parse(cells, dtype.kind != "f", decimal, stated)
        if pc.any(infinite := pc.is_inf(cells)).as_py():  # Arrow parses 1e999 as infinity
            spelt = pc.match_substring(text.cast(pa.string()), "inf", ignore_case=True)
            _refuse(text, pc.and_not(infinite, spelt), unfit)
    if cells.null_count and dtype.kind != "f":
        missing = first_true(cells.is_null()) or 0
        raise RowError(missing, f"is missing a value, which the model's {dtype.name} input cannot express")
    if not pa.types.is_floating(cells.type) and (cells.null_count or pa.types.is_null(cells.type)):
        cells = cells.cast(pa.float64(), safe=False)
    values: np.ndarray = cells.to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, copy=False)
    if converted is not values:
        changed = np.isinf(converted) & np.isfinite(values) if dtype.kind == "f" else converted != values
        if changed.any():
            _refuse(cells, pa.array(changed), unfit)
    return converted


def lossless_type(cells: pa.Array, decimal: str) -> pa.DataType:
    """int64 or float64 if that gives back what is written, unlike for 007 or 1.10; otherwise text."""
    cells = pc.utf8_trim_whitespace(cells).drop_null()
    if not len(cells := cells.filter(pc.not_equal(cells, ""))):
        return pa.null()
    if pc.all(_matches(cells, r"0|-?[1-9]\d*")).as_py():
        with suppress(pa.ArrowInvalid):
            largest = max(map(abs, pc.min_max(cells.cast(pa.int64())).as_py().values()))
            return pa.int32() if largest < 2**31 else pa.int64()
        return pa.string()
    mark = "," if decimal == "," else "."
    shortest = _matches(cells, rf"-?(0|[1-9]\d{{0,14}})([{mark}](0|\d*[1-9]))?([eE][+-]\d\d?)?")
    digits = pc.utf8_length(pc.replace_substring_regex(cells, r"^[-0.,]+|[.,]|[eE].*", ""))
    if decimal == UNSURE:
        shortest = pc.and_not(shortest, _matches(cells, either_way(mark)))
    return pa.float64() if pc.all(shortest).as_py() and pc.max(digits).as_py() <= 17 else pa.string()
