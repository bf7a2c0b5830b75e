"""libsvm: `label index:value ...`, with indices from 0 as XGBoost counts them. An absent entry is missing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, only_input, read_number


def read(text: str, specs: Sequence[Spec], max_bytes: int) -> np.ndarray:
    spec = only_input(specs, "libsvm")
    if len(spec["shape"]) != 2 or (width := spec["shape"][1]) < 0:
        raise bad_input(f"libsvm needs a table with a fixed number of columns, which input {spec['name']!r} is not.")
    lines = [(number, line.partition("#")[0]) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if len(lines) * width * 8 > max_bytes:
        raise Refusal(413, f"{len(lines):,} rows of {width:,} columns are too many for one request. Send fewer.")
    rows = np.full((len(lines), width), np.nan)
    for row, (number, line) in zip(rows, lines, strict=True):
        entries = _entries(number, line.split(), width)
        row[list(entries)] = list(entries.values())
    return rows


def _entries(number: int, words: Sequence[str], width: int) -> dict[int, float]:
    entries = {}
    for place, word in enumerate(words):
        index, colon, text = word.partition(":")
        try:
            if index == "qid" or (place == 0 and not colon):  # the label and the query say nothing to a prediction
                read_number(text or index, False)
                continue
            column, value = int(index if index.isdecimal() else ""), read_number(text, False)
        except ValueError:
            raise bad_input(f"Line {number}: {word!r:.40} is not a label or an index:value pair.") from None
        if column >= width:
            raise bad_input(f"Line {number} has the index {index:.20}, but the model's are 0 to {width - 1}.")
        if column in entries:
            raise bad_input(f"Line {number} has the index {column} twice.")
        entries[column] = value
    return entries
