"""What a tabular model expects of its input's columns: which it reads, and which hold the codes of categories."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from compiler.errors import InputError

MAX_CATEGORIES = 1 << 24  # float32 holds every code up to this


def is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def plain_value(value: Any) -> Any:
    """A category as JSON holds it."""
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str | int | float | None):
        raise InputError("its categories are neither text nor numbers. Convert them to one of those, and fit it again.")
    return value


@dataclass
class Coded:
    """A column that the artifact takes as codes, which are positions in `values`. NaN stays NaN."""

    values: list[Any] | None = field(default_factory=list)  # None where the model's file does not list them
    unknown: Literal["other", "missing", "error"] = "other"  # "other" has the code -1
    booster: bool = False  # XGBoost or LightGBM reads it, as a pandas category
    knows_nan: bool = False
    cut: list[tuple[int, int]] = field(default_factory=list)  # the code and true length of each value that is cut short
    problem: str = ""  # why no table can be read

    def include(self, values: Iterable[Any], first: bool = False) -> None:
        known = self.values or []
        new = [plain_value(value) for value in values if not is_nan(value)]
        self.values = list(dict.fromkeys([*new, *known] if first else [*known, *new]))
        if len(self.values) > MAX_CATEGORIES:
            raise InputError(f"a column has over {MAX_CATEGORIES:,} categories.")

    def codes(self, values: Iterable[Any]) -> np.ndarray:
        places = {value: code for code, value in enumerate(self.values or ())}
        return np.array([np.nan if is_nan(value) else places[plain_value(value)] for value in values], np.float64)

    def record(self, column: int) -> dict[str, Any]:
        """As compiled.meta has it."""
        known = self.values or []
        rare = {"booster": self.booster, "cut": self.cut, "problem": self.problem}
        record = {"column": column, "values": self.values, "unknown": self.unknown}
        if None in known and not self.knows_nan:
            record["null_code"] = known.index(None)
        return record | {key: value for key, value in rare.items() if value}


@dataclass
class InputColumns:
    """A first walk through the model, the survey, fills this in. Later walks write graphs that rely on it."""

    count: int
    surveying: bool = True
    coded: dict[int, Coded] = field(default_factory=dict)
    encoded: set[int] = field(default_factory=set)  # coded columns whose order an encoder has settled
    read: set[int] = field(default_factory=set)
    # A ColumnTransformer computes on each of these in float32, if a data frame has that type for the whole group.
    float32_groups: list[list[int]] = field(default_factory=list)

    def details(self, names: Sequence[str]) -> dict[str, Any]:
        """For the input's entry in compiled.meta."""
        found: dict[str, Any] = {
            "feature_names": list(names),
            "categories": [self.coded[column].record(column) for column in sorted(self.coded)],
            "unused_columns": sorted(set(range(len(names) or self.count)) - self.read) if self.read else [],
        }
        return {key: value for key, value in found.items() if value}
