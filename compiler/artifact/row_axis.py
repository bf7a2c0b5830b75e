"""What an artifact's metadata says about its rows: whether requests have any, and whether they may share a call.

An exported Triton model carries a copy of this file, so it needs only numpy and the runtime.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Spec = Mapping[str, Any]
Metadata = Mapping[str, Any]


@dataclass(frozen=True)
class RowAxis:
    """The first axis of every input and output."""

    size: int | None  # the rows that one call takes, or None for any number
    independent: bool = True  # otherwise a call holds only one request's rows, and copies of them


def find_row_axis(metadata: Metadata) -> RowAxis | None:
    """None for a model that must be given each request as it is."""
    axis = declared_axis(metadata["Model"]["Inputs"], metadata["Model"]["Outputs"])
    if axis is None or why_unproved(metadata) is None or axis.size == 1:
        return axis
    return RowAxis(axis.size, independent=False) if axis.size else None


def why_unproved(metadata: Metadata) -> str | None:
    """Why the model's rows are not known to be independent, as a sentence; or None if they are."""
    if "Rows" in metadata:
        return None if metadata["Rows"]["Independent"] is True else str(metadata["Rows"]["Reason"])
    if is_tabular(metadata):  # of the steps that were converted before the proof existed, none looks at another row
        return None
    return "An earlier neo-compile made the artifact, and recorded no proof. Compile the model again."


def is_tabular(metadata: Metadata) -> bool:
    return metadata.get("Compilation", {}).get("Framework") in ("XGBOOST", "LIGHTGBM", "SKLEARN")


def dimensions(spec: Spec) -> list[int | str]:
    """The shape of an input or output, with each free dimension as its name."""
    names = spec.get("dimension_names") or [None] * len(spec["shape"])
    return [name or extent for name, extent in zip(names, spec["shape"], strict=True)]


def declared_axis(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> RowAxis | None:
    """The row axis that the shapes alone suggest, or None if they do not all start with one."""
    shapes = [dimensions(spec) for spec in (*inputs, *outputs)]
    if not inputs or not all(shapes):
        return None
    firsts = {shape[0] for shape in shapes[: len(inputs)]}
    if any(shape[0] not in firsts for shape in shapes):
        return None
    if all(isinstance(first, str) for first in firsts):
        return None if any(firsts.intersection(shape[1:]) for shape in shapes) else RowAxis(None)
    size = firsts.pop()
    return RowAxis(size) if not firsts and isinstance(size, int) and size > 0 else None
