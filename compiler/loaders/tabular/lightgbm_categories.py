"""Finds which features were pandas categories. LightGBM saves their lists in order, but not whose they are."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from compiler.errors import InputError
from compiler.loaders.tabular.input_columns import Coded
from compiler.runtime.names import fold

AMBIGUOUS = (
    "the model's file does not show which columns were pandas categories. Compile it with their names in the compiler "
    'option {"category_columns": [...]}'
)


def _field(text: str, pattern: str) -> str:
    found = re.search(f"(?m)^{pattern}$", text)
    return found[1] if found else ""


def _largest_code(info: str) -> float | None:
    """From a feature's `feature_infos`. It is -1 if it was never used, and None if its values cannot be codes."""
    if info == "none":
        return -1
    numbers = list(map(float, info.strip("[]").split(":")))
    are_codes = not info.startswith("[") or (min(numbers) >= 0 and all(number.is_integer() for number in numbers))
    return max(numbers) if are_codes else None


def _matchings(
    columns: Sequence[int], count: int, fits: Callable[[int, int], bool], needed: set[int]
) -> list[list[int]]:
    """Up to two ways to give each list a column, in order, that leave out no needed column."""
    ways: list[list[list[int]]] = [[[]], *([] for _ in range(count))]  # by how many lists they have placed
    for column in columns:
        taken = [[[*way, column] for way in ways[done]] if fits(done, column) else [] for done in range(count)]
        ways = [([] if column in needed else kept) + new for kept, new in zip(ways, [[], *taken], strict=True)]
        ways = [found[:2] for found in ways]
    return ways[count]


def _owners(text: str, lists: Sequence[Sequence[Any]]) -> list[int] | None:
    infos = _field(text, "feature_infos=(.*)").split(" ")
    largest = dict(enumerate(map(_largest_code, infos)))
    possible = [column for column, code in largest.items() if code is not None]
    declared = {int(number) for number in re.findall(r"\d+", _field(text, r"\[categorical_feature: ([\d,]*)\]"))}
    declared |= {column for column in possible if infos[column] != "none" and not infos[column].startswith("[")}

    def fits(number: int, column: int) -> bool:
        return (largest[column] or 0) < len(lists[number])

    def fits_closely(number: int, column: int) -> bool:
        """An ordered category counts as a number, and usually reaches its last code."""
        return fits(number, column) if column in declared else largest[column] == len(lists[number]) - 1

    # Integers can be declared categorical too, so the last attempts do not insist on the declared columns.
    for columns, rule, needed in (
        (sorted(declared.intersection(possible)), fits, declared),
        (possible, fits_closely, declared),
        (possible, fits, declared),
        (possible, lambda number, column: largest[column] == len(lists[number]) - 1, set()),
        (possible, fits, set()),
    ):
        found = _matchings(columns, len(lists), rule, needed)
        if found:
            return found[0] if len(found) == 1 else None
    return None


def pandas_categories(text: str, names: Sequence[str], stated: Sequence[str]) -> dict[int, Coded]:
    """`stated` names the columns, where the user has."""
    lists = json.loads(_field(text, "pandas_categorical:(.*)") or "null") or []
    owners = _owners(text, lists) if lists else []
    if stated:
        owners = [column for column, name in enumerate(names) if fold(name) in map(fold, stated)]
        if not len(stated) == len(owners) == len(lists):
            raise InputError(f"The compiler option category_columns must name {len(lists)} of the model's features.")
    if owners is None:
        infos = _field(text, "feature_infos=(.*)").split(" ")
        doubtful = (column for column, info in enumerate(infos) if (_largest_code(info) is not None and info != "none"))
        return {column: Coded(None, "error", booster=True, problem=AMBIGUOUS) for column in doubtful}
    return {column: Coded(values, "missing", booster=True) for column, values in zip(owners, lists, strict=True)}
