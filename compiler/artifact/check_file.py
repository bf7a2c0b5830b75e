"""Reads the cases of check.npz."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.runtime.files import CHECK_FILE
from compiler.runtime.loaded import MAIN_ENTRY


def stored_cases(folder: Path, metadata: Mapping[str, Any]) -> Iterator[tuple[list[Any], list[Any], list[Any], str]]:
    """Yields each case of check.npz: its inputs, its expected outputs, their extra tolerances, and its entry."""
    inputs, outputs = (range(len(metadata["Model"][kind])) for kind in ("Inputs", "Outputs"))
    with np.load(folder / CHECK_FILE) as check:
        for case in range(int(check["samples"])):
            yield (
                [check[f"{case}.input.{i}"] for i in inputs],
                [check[f"{case}.output.{i}"] for i in outputs],
                [check.get(f"{case}.slack.{i}", 0.0) for i in outputs],
                str(check.get(f"{case}.entry", MAIN_ENTRY)),
            )


def stored_texts(folder: Path) -> list[dict[str, np.ndarray]]:
    """A generator's cases. Each has an `input`, a `target`, and the `logits` that are expected of some `ids`."""
    with np.load(folder / CHECK_FILE) as check:
        parts = ("input", "target", "ids", "logits")
        return [{part: check[f"{case}.{part}"] for part in parts} for case in range(int(check["samples"]))]
