"""libsvm: `label index:value ...`, with indices from 0 as XGBoost counts them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, from_numbers, only_input, takes_integers
from compiler.serving.formats.number_text import read_number

_SPARSE_MEANS_ZERO = ("SKLEARN", "LIGHTGBM")
_ABSENT = {"zero": 0, "missing": math.nan}


def read(text: str, specs: Sequence[Spec], framework: str, max_bytes: int) -> np.ndarray:
    """An absent entry means what it does in a sparse matrix that is given to the source model."""
    spec = only_input(specs, "libsvm")
    if len(spec["shape"]) != 2 or (width := spec["shape"][1]) < 0:
        raise bad_input(f"libsvm needs a table with a fixed number of columns, which input {spec['name']!r} is not.")
    lines = [(number, line.partition("#")[0]) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if len(lines) * width * 8 > max_bytes:
        raise Refusal(413, f"{len(lines):,} rows of {width:,} columns are too many for one request. Send fewer.")
    meaning = spec.get("absent") or ("zero" if framework in _SPARSE_MEANS_ZERO else "missing")
    places: list[int] = []
    values: list[float] = []
    for row, (number, line) in enumerate(lines):
        entries = _entries(number, line.split(), spec)
        if len(entries) < width and meaning not in _ABSENT:
            raise bad_input(
                f"Line {number} leaves out an entry, which this pipeline's steps would take for 0 and its XGBoost for "
                "a missing value. Write every entry, or send CSV."
            )
        places += [row * width + column for column in entries]
        values += entries.values()
    size = len(lines) * width
    rows = from_numbers(spec, [_ABSENT[meaning] if len(places) < size else 0]).repeat(size)
    rows.put(places, from_numbers(spec, values))
    return rows.reshape(len(lines), width)


def _entries(number: int, words: Sequence[str], spec: Spec) -> dict[int, float]:
    width, whole = spec["shape"][1], takes_integers(spec)
    entries = {}
    for place, word in enumerate(words):
        index, colon, text = word.partition(":")
        try:
            if index == "qid" or (place == 0 and not colon):  # the label and the query say nothing to a prediction
                read_number(text or index, False)
                continue
            column, value = int(index if index.isdecimal() else ""), read_number(text, whole)
        except ValueError:
            raise bad_input(f"Line {number}: {word!r:.40} is not a label or an index:value pair.") from None
        except OverflowError:
            raise bad_input(f"Line {number}: {word!r:.40} is too large for {spec['dtype']}.") from None
        if column >= width:
            raise bad_input(f"Line {number} has the index {index:.20}, but the model's are 0 to {width - 1}.")
        if column in entries:
            raise bad_input(f"Line {number} has the index {column} twice.")
        entries[column] = value
    return entries
