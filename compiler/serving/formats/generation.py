"""Requests for a generator, and their replies, in the forms of SageMaker's Hugging Face containers."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.runtime import Generator, Result
from compiler.runtime.search_options import NEUTRAL_OPTIONS
from compiler.serving.failures import bad_input
from compiler.serving.settings import Lengths
from compiler.tables.audio import read_audio

MAX_INPUTS = 1024
MAX_BEAMS = 16
MAX_LISTED_IDS = 4096
MAX_AUDIO_SECONDS = 30 * 60
_FLAGS = ("return_full_text", "details")


@dataclass(frozen=True)
class Question:
    """One object with `inputs`, or one recording."""

    arrays: Sequence[np.ndarray]
    options: Mapping[str, Any]
    prefixes: Sequence[str]  # what each answer starts with
    key: str = "generated_text"
    details: bool = False
    streams: bool = False

    def answer(self, number: int, result: Result) -> dict[str, Any]:
        text = {"generated_ids": result.ids} if result.text is None else {self.key: self.prefixes[number] + result.text}
        details = {"finish_reason": result.finish_reason, "generated_tokens": len(result.ids), "score": result.score}
        return text | ({"details": details | {"ids": result.ids}} if self.details or self.streams else {})

    def reply(self, results: Sequence[Result]) -> bytes:
        answers = [self.answer(number, result) for number, result in enumerate(results)]
        return json.dumps(answers[0] if self.key == "text" else answers).encode()


def event(content: Mapping[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(content).encode()


def _limited(model: Generator, given: Mapping[str, Any], lengths: Lengths) -> dict[str, Any]:
    """The model's own length gives way to the server's limit, but one that a client asks for is refused."""
    for name, most in (
        ("max_new_tokens", lengths.new_tokens),
        ("max_length", lengths.new_tokens),
        ("num_beams", MAX_BEAMS),
    ):
        if isinstance(given.get(name), int) and given[name] > most:
            where = "" if name == "num_beams" else " (--max-new-tokens)"
            raise bad_input(f"{name} is {given[name]}, over this server's limit of {most}{where}.")
    if (
        len(json.dumps([given.get(name) for name, off in NEUTRAL_OPTIONS.items() if off == ()]).split(","))
        > MAX_LISTED_IDS
    ):
        raise bad_input(f"The parameters list more than {MAX_LISTED_IDS:,} ids.")
    options = model._with_usual_length(given)
    settled = options if options.keys() & {"max_new_tokens", "max_length"} else model.metadata["Generation"]["Defaults"]
    longest = settled.get("max_new_tokens") or settled.get("max_length")
    return (
        options | {"max_new_tokens": lengths.new_tokens}
        if isinstance(longest, int) and longest > lengths.new_tokens
        else options
    )


def _inputs(given: Any) -> list[Any]:
    """A list of texts is several inputs, and a list of ids or of messages is one."""
    is_several = isinstance(given, list) and all(isinstance(it, str | list) for it in given)
    return given if is_several else [given]


def _question(content: Any, model: Generator, lengths: Lengths) -> Question:
    if not isinstance(content, dict) or "inputs" not in content or content.keys() - {"inputs", "parameters", "stream"}:
        raise bad_input(
            'The body must be like {"inputs": "some text", "parameters": {"max_new_tokens": 50}, "stream": false}.'
        )
    parameters = content.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise bad_input("The parameters must be an object.")
    parameters = {name: value for name, value in parameters.items() if value is not None}
    flags = {name: parameters.pop(name, False) for name in _FLAGS} | {"stream": content.get("stream") or False}
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise bad_input(f"{name} must be true or false, not {value!r:.40}.")
    inputs = _inputs(content["inputs"])
    if flags["stream"] and len(inputs) != 1:
        raise bad_input(f"Only one input can be streamed, but there are {len(inputs)}.")
    options = _limited(model, parameters, lengths)
    arrays = [_within_limit(model, model._encode(given), options, lengths) for given in inputs]
    prefixes = [given if flags["return_full_text"] and isinstance(given, str) else "" for given in inputs]
    return Question(arrays, options, prefixes, details=flags["details"], streams=flags["stream"])


def _within_limit(model: Generator, ids: np.ndarray, options: Mapping[str, Any], lengths: Lengths) -> np.ndarray:
    """It is truncated as the runtime would: an encoder keeps the start and the end token, and a prompt its end."""
    most = lengths.input_tokens
    if len(ids) <= most:
        return ids
    if options.get("truncation") is not True:
        raise bad_input(f"An input has {len(ids):,} tokens, over this server's limit of {most:,} (--max-input-tokens).")
    return np.append(ids[: most - 1], ids[-1:]) if model.metadata["Generation"]["HasEncoder"] else ids[-most:]


def read_texts(contents: Sequence[Any], model: Generator, lengths: Lengths) -> list[Question]:
    count = sum(len(_inputs(content.get("inputs"))) for content in contents if isinstance(content, dict))
    if count > MAX_INPUTS:
        raise bad_input(f"The request has {count:,} inputs, over the limit of {MAX_INPUTS:,}.")
    questions = [_question(content, model, lengths) for content in contents]
    if questions[1:] and any(question.streams for question in questions):
        raise bad_input("Only one input can be streamed, but there are several lines.")
    return questions


def read_recording(body: bytes, model: Generator, lengths: Lengths) -> Question:
    samples = model._encode(read_audio(io.BytesIO(body), MAX_AUDIO_SECONDS))
    return Question([samples], _limited(model, {}, lengths), [""], key="text")
