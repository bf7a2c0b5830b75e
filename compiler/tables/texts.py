"""Runs a model on texts, with the tokeniser that its artifact carries. `serve` and `predict` share this."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import missing_extra
from compiler.runtime.failures import ModelError, Status

_TOKENS_IN_A_CALL = 2048  # a larger call is no faster by the token
_MOST_PADDING = 0.2  # of a call's tokens

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def scores(logits: np.ndarray, function: str) -> np.ndarray:
    if function == "softmax":
        raised = np.exp(logits - logits.max(-1, keepdims=True))
        return raised / raised.sum(-1, keepdims=True)
    return np.exp(-np.logaddexp(0, -logits)) if function == "sigmoid" else logits


class TextModel:
    """For an artifact whose metadata has `Text`."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: bytes) -> None:
        try:
            import tokenizers
        except ImportError:
            raise missing_extra("Text", "serve") from None
        self.settings = metadata["Text"]
        self.task: str = self.settings["Task"]
        self.labels: list[str] = metadata["Model"]["Outputs"][0].get("labels", [])
        self._tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer)
        self._lock = threading.Lock()  # truncation is a setting of the tokeniser
        self._inputs = metadata["Model"]["Inputs"]
        self._rows, self._length = (None if extent < 0 else extent for extent in self._inputs[0]["shape"])
        self._shares_calls = metadata["Rows"]["Independent"]

    def _limit(self, truncate: bool, asked: int | None) -> int | None:
        if not (truncate or self.task == "embedding"):
            return None
        return min(filter(None, (asked or self.settings["TruncatedLength"], self._length)), default=None)

    def encode(self, text: str, pair: str | None = None, truncate: bool = False, limit: int | None = None) -> Any:
        """A sentence embedding's text is always truncated, as in sentence-transformers."""
        limit = self._limit(truncate, limit)
        with self._lock:
            if limit:
                self._tokenizer.enable_truncation(limit, direction=self.settings["TruncatedSide"])
            else:
                self._tokenizer.no_truncation()
            try:
                encoded = self._tokenizer.encode(self.settings["Prompt"] + text, pair)
            except Exception as error:  # the package raises plain exceptions
                raise ModelError(f"The text cannot be tokenised: {error}", Status.BAD_INPUT) from error
        count, most = len(encoded), self._length or self.settings["MostTokens"]
        if most and count > most:
            raise ModelError(f"The text has {count} tokens, and the model takes up to {most}.", Status.BAD_INPUT)
        if not count or (self._length and count < self._length and self.settings["Padding"] is None):
            needed = f"exactly {self._length}" if count else "at least one"
            raise ModelError(f"The text has {count} tokens, and the model takes {needed}.", Status.BAD_INPUT)
        return encoded

    def _groups(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """The texts of each call. They differ in length only where the mask makes padding exact."""
        waste = 0.0 if self.settings["Padding"] is None else _MOST_PADDING
        group: list[int] = []
        tokens = 0
        for number in sorted(range(len(lengths)), key=lengths.__getitem__):
            length = self._length or lengths[number]
            padded = length * (len(group) + 1)
            has_room = len(group) < self._rows if self._rows else padded <= _TOKENS_IN_A_CALL
            if group and not (self._shares_calls and has_room and tokens + length >= (1 - waste) * padded):
                yield group
                group, tokens = [], 0
            group.append(number)
            tokens += length
        if group:
            yield group

    def _arrays(self, encoded: Sequence[Any]) -> list[np.ndarray]:
        shape = (self._rows or len(encoded), self._length or max(map(len, encoded)))
        arrays = []
        for spec in self._inputs:
            field = {"input_ids": "ids", "token_type_ids": "type_ids"}.get(spec["name"], spec["name"])
            array = np.full(shape, (self.settings["Padding"] or 0) if field == "ids" else 0, spec["dtype"])
            for number, row in enumerate(array):  # spare rows repeat the real ones
                values = getattr(encoded[number % len(encoded)], field)
                row[: len(values)] = values
            arrays.append(array)
        return arrays

    def answer(self, run: Run, encoded: Sequence[Any]) -> list[np.ndarray]:
        """The model's first output for each text."""
        results: dict[int, np.ndarray] = {}
        for group in self._groups(list(map(len, encoded))):
            rows = run(self._arrays([encoded[number] for number in group]))[0]
            for number, row in zip(group, rows, strict=False):
                results[number] = row[: len(encoded[number])] if self.task == "features" else row
        return [results[number] for number in range(len(encoded))]
