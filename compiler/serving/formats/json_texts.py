"""Requests of text, and their replies, in the forms of SageMaker's Hugging Face containers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.runtime.names import show_names
from compiler.serving.failures import bad_input
from compiler.serving.formats.json_values import as_lists
from compiler.tables.texts import TextModel, scores

MAX_TEXTS = 10_000
_PAIR = {"text", "text_pair"}
_FUNCTIONS = ("softmax", "sigmoid", "none")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


# Each with its test, and the words for what it takes. Padding changes no answer.
_FOR_ANY_TASK: dict[str, Any] = {
    "truncation": (lambda value: value in (True, False, None, "longest_first"), "true or false"),
    "max_length": (lambda value: value is None or _is_count(value), "a positive integer"),
    "padding": (lambda value: value in (True, False, None, "longest"), "true or false"),
}
_FOR_CLASSIFIERS: dict[str, Any] = {
    "top_k": (lambda value: value is None or _is_count(value), "a positive integer or null"),
    "function_to_apply": (lambda value: value is None or str(value).lower() in _FUNCTIONS, ", ".join(_FUNCTIONS)),
}


def _text_and_pair(item: Any) -> tuple[str, str | None] | None:
    if isinstance(item, dict) and "text" in item and item.keys() <= _PAIR:
        return (item["text"], item.get("text_pair")) if all(isinstance(it, str) for it in item.values()) else None
    return (item, None) if isinstance(item, str) else None


def holds_text(content: Any) -> bool:
    given = content.get("inputs") if isinstance(content, dict) else None
    return _text_and_pair(given[0] if isinstance(given, list) and given else given) is not None


def _parameters(content: Mapping[str, Any], task: str) -> Mapping[str, Any]:
    given = content.get("parameters") or {}
    known = _FOR_ANY_TASK | (_FOR_CLASSIFIERS if task == "classification" else {})
    if not isinstance(given, dict) or not given.keys() <= known.keys():
        raise bad_input(f"The parameters of this model are {show_names(list(known))}, but it was given {given!r:.100}.")
    for name, value in given.items():
        is_valid, wanted = known[name]
        if not is_valid(value):
            raise bad_input(f"The parameter {name!r} must be {wanted}, not {value!r:.40}.")
    return given


@dataclass(frozen=True)
class _Question:
    """One object with `inputs`, tokenised."""

    model: TextModel
    encoded: Sequence[Any]
    given: Any  # its `inputs`
    parameters: Mapping[str, Any]

    def _classes(self, logits: np.ndarray) -> Any:
        function = self.parameters.get("function_to_apply") or self.model.settings["Scores"]
        values = scores(logits, function.lower())
        best = np.argsort(-values, kind="stable")[: self.parameters.get("top_k", 1)]
        ranked = [{"label": self.model.labels[i], "score": as_lists(values[i, ...])} for i in best]
        return ranked if "top_k" in self.parameters else ranked[0]

    def reply(self, outputs: Sequence[np.ndarray]) -> bytes:
        if self.model.task == "embedding":
            return json.dumps(list(map(as_lists, outputs))).encode()
        if self.model.task == "features":
            answers = [[as_lists(tokens)] for tokens in outputs]
            is_listed = isinstance(self.given, list)
        else:
            answers = list(map(self._classes, outputs))
            is_listed = isinstance(self.given, list) or (isinstance(self.given, str) and "top_k" not in self.parameters)
        return json.dumps(answers if is_listed else answers[0]).encode()


@dataclass(frozen=True)
class Texts:
    """A request. It has one question, or in JSON Lines one on each line."""

    questions: Sequence[_Question]

    @property
    def encoded(self) -> list[Any]:
        return [text for question in self.questions for text in question.encoded]

    def replies(self, outputs: Sequence[np.ndarray]) -> list[bytes]:
        rest = iter(outputs)
        return [question.reply([next(rest) for _ in question.encoded]) for question in self.questions]


def _items(content: Mapping[str, Any]) -> list[Any]:
    return content["inputs"] if isinstance(content["inputs"], list) else [content["inputs"]]


def _question(content: Mapping[str, Any], model: TextModel) -> _Question:
    parameters = _parameters(content, model.task)
    limit = parameters.get("max_length")
    truncate = bool(parameters.get("truncation", limit))
    encoded = []
    for item in _items(content):
        texts = _text_and_pair(item)
        if texts is None:
            raise bad_input(f'Each of the inputs must be text, or {{"text": ..., "text_pair": ...}}, not {item!r:.40}.')
        encoded.append(model.encode(*texts, truncate, limit))
    return _Question(model, encoded, content["inputs"], parameters)


def read(contents: Sequence[Any], model: TextModel) -> Texts:
    if not all(map(holds_text, contents)):
        raise bad_input('If one line has text, each must be like {"inputs": "some text"}.')
    if (count := sum(len(_items(content)) for content in contents)) > MAX_TEXTS:
        raise bad_input(f"The request has {count:,} texts, over the limit of {MAX_TEXTS:,}.")
    return Texts([_question(content, model) for content in contents])
