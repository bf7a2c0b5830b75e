"""Generates a result for each of many rows of text. `generate` and `predict` share this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from compiler.runtime import Generator, ModelError, Result, Status
from compiler.runtime.failures import UnfitCellError
from compiler.runtime.generator import Request


def as_chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


@contextmanager
def _blaming(row: int) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if error.status is not Status.BAD_INPUT:
            raise
        problem = str(error).removesuffix(".")
        advice = ". --truncate cuts such texts short" if "takes up to" in problem else ""
        raise UnfitCellError(row, f"{problem[0].lower()}{problem[1:]}{advice}") from error


def generate_rows(
    model: Generator, texts: Sequence[str | None], options: Mapping[str, Any], chat: bool
) -> Iterator[Result | None]:
    """In order, each as soon as it can be. A blank text gives None."""
    requests: dict[int, Request] = {}
    with model._running_requests([]) as submitted:
        for row in sorted(range(len(texts)), key=lambda row: -len(texts[row] or "")):
            text = texts[row]
            if text and text.strip():
                with _blaming(row):
                    submitted += model._submit([model._encode(as_chat(text) if chat else text)], options)
                requests[row] = submitted[-1]
        for row in range(len(texts)):
            if row not in requests:
                yield None
                continue
            with _blaming(row):
                model._finish([requests[row]])
            yield requests[row].result()
