"""Runs several requests as one batch, and gives each its own rows back, where rows are proved independent.

An exported Triton model carries a copy of this file, so it needs only numpy and the runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from compiler.serving.failures import Refusal, as_refusal, bad_input
from compiler.serving.loading import Loaded

MAX_BATCH_BYTES = 4 << 20  # of inputs; a larger batch is no faster by the row, and its first caller waits for all of it

Arrays = list[np.ndarray]
Key = TypeVar("Key")


def answer_all(
    model: Loaded, requests: Iterable[tuple[Key, Arrays]], max_rows: int, count_run: Callable[[int], None]
) -> Iterator[list[tuple[Key, Arrays | Refusal]]]:
    """Gives the results batch by batch. `requests` is read only as far as needed, so that little is held at once.

    `count_run` is told how many requests each batch merged.
    """
    most = min(model.axis.size or max_rows, max_rows) if model.axis and model.axis.independent else 0
    groups: dict[Any, list[tuple[Key, Arrays]]] = {}
    rows = size = 0

    def flush() -> Iterator[list[tuple[Key, Arrays | Refusal]]]:
        for group in groups.values():
            count_run(len(group))
            results = _answer(model, [arrays for _, arrays in group])
            yield [(key, result) for (key, _), result in zip(group, results, strict=True)]
        groups.clear()

    for key, arrays in requests:
        try:
            count = _count_rows(model, arrays) if model.axis else 0
        except Refusal as refusal:
            yield [(key, refusal)]
            continue
        if rows + count > most:
            yield from flush()
            rows = size = 0
        groups.setdefault(tuple((array.shape[1:], array.dtype) for array in arrays), []).append((key, arrays))
        rows, size = rows + count, size + sum(array.nbytes for array in arrays)
        if rows >= most or size >= MAX_BATCH_BYTES:
            yield from flush()
            rows = size = 0
    yield from flush()


def _count_rows(model: Loaded, arrays: Arrays) -> int:
    """Checked here, since two requests with opposite faults would add up to a batch that runs."""
    counts = [len(array) if array.ndim else 0 for array in arrays]
    if not counts[0] or counts.count(counts[0]) != len(counts):
        named = {spec["name"]: count for spec, count in zip(model.inputs, counts, strict=True)}
        raise bad_input(f"Every input must have the same number of rows, and at least one, but they have {named}.")
    return counts[0]


def _answer(model: Loaded, group: Sequence[Arrays]) -> list[Arrays | Refusal]:
    """A batch that fails is halved until the requests at fault stand alone."""
    try:
        if len(group) == 1:
            return [_run_rows(model, group[0])]
        outputs = _run_rows(model, [np.concatenate(parts) for parts in zip(*group, strict=True)])
    except Exception as error:
        if len(group) == 1:
            return [as_refusal(error)]
        return _answer(model, group[: len(group) // 2]) + _answer(model, group[len(group) // 2 :])
    results: list[Arrays | Refusal] = []
    end = 0
    for arrays in group:
        start, end = end, end + len(arrays[0])
        results.append([output[start:end] for output in outputs])
    return results


def _run_rows(model: Loaded, arrays: Arrays) -> Arrays:
    if not model.axis:
        return model.run(arrays)
    rows = len(arrays[0])
    size = model.axis.size or rows
    if rows == size:
        return _run_exactly(model, arrays)
    parts = []
    for start in range(0, rows, size):
        # The padding repeats the call's own rows, since a model may refuse zeros, or let them change its answers.
        chosen = start + np.arange(size) % min(rows - start, size)
        parts.append(_run_exactly(model, [array[chosen] for array in arrays]))
    return [np.concatenate(pieces)[:rows] for pieces in zip(*parts, strict=True)]


def _run_exactly(model: Loaded, arrays: Arrays) -> Arrays:
    outputs = model.run(arrays)
    if any(len(output) != len(arrays[0]) for output in outputs):
        raise Refusal(500, "The model did not give one row of output for each row of input.")
    return outputs
