"""A model's inputs and outputs, as users see them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

DTYPES = (
    *("float32", "float16", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


@dataclass(frozen=True)
class TensorSpec:
    """A dimension given as text is free; equal text means equal size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def to_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {"name": self.name, "dtype": self.dtype}
        record["shape"] = [-1 if isinstance(extent, str) else extent for extent in self.shape]
        if -1 in record["shape"]:
            record["dimension_names"] = [extent if isinstance(extent, str) else None for extent in self.shape]
        return record

    @staticmethod
    def from_json(record: dict[str, Any]) -> TensorSpec:
        names = record.get("dimension_names") or [None] * len(record["shape"])
        shape = tuple(name or extent for name, extent in zip(names, record["shape"], strict=True))
        return TensorSpec(record["name"], record["dtype"], shape)


def show_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('-1' if extent is None else str(extent) for extent in shape)}]"
