"""Finds columns by name, whatever their case and spacing."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from compiler.runtime.failures import unfit_input

_NAMES_SHOWN = 12


@lru_cache(maxsize=1 << 17)  # each of a wide table's names is folded many times
def fold(name: str) -> str:
    """LightGBM writes a space in a feature's name as _, and numpy starts a header with #."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().removeprefix("# ")).casefold()


def as_identifier(name: str) -> str:
    """As skl2onnx names an input after a column."""
    return re.sub(r"^(?=\d)|\W", "_", name)


def show_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(repr(name[:80]) for name in names[:_NAMES_SHOWN]) + more or "none"


class Names:
    failure: Callable[[str], Exception] = staticmethod(unfit_input)

    def __init__(self, table: str, columns: Sequence[str]) -> None:
        self.table, self.columns = table, list(columns)
        self._folded: dict[str, list[str]] = defaultdict(list)
        for column in columns:
            self._folded[fold(column)].append(column)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._folded

    def find(self, names: Sequence[str], purpose: str) -> list[str]:
        """Each name as the table spells it. An exact match wins."""
        missing = [name for name in names if name not in self]
        if missing:
            raise self.failure(
                f"{self.table} lacks the {'column' if len(missing) == 1 else 'columns'} {show_names(missing)} "
                f"{purpose}. It has {show_names(self.columns)}."
            )
        found = []
        for name in names:
            alike = self._folded[fold(name)]
            matches = [column for column in alike if column == name] or alike
            if len(matches) > 1:
                raise self.failure(f"{self.table} has several columns that could be {name!r}: {show_names(matches)}.")
            found += matches
        if len(set(found)) < len(set(names)):
            twice = next(column for column in found if found.count(column) > 1)
            raise self.failure(f"{self.table} has one column {twice!r} for several names that differ only in spelling.")
        return found
