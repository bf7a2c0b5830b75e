"""Translates several requests' string tensors in one batch. An exported Triton model carries a copy of this file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from compiler.runtime.generator import Generator, Request
from compiler.serving.failures import Refusal, as_refusal, bad_input


def _tokens(sentence: bytes) -> list[str]:
    try:
        return re.findall(r"[^ \t\r\n]+", sentence.decode())
    except UnicodeDecodeError:
        raise bad_input("A sentence is not UTF-8 text.") from None


def _submit(model: Generator, sentences: np.ndarray) -> dict[int, Request]:
    """By their places in the tensor. An empty sentence has none."""
    arrays = {place: model._encode(tokens) for place, tokens in enumerate(map(_tokens, sentences.flat)) if tokens}
    return dict(zip(arrays, model._submit(list(arrays.values()), model._with_usual_length({})), strict=True))


def _texts(model: Generator, requests: dict[int, Request], shape: Sequence[int]) -> np.ndarray:
    model._finish(list(requests.values()))
    texts = np.full(shape, b"", object)
    for place, request in requests.items():
        texts.flat[place] = (request.result().text or "").encode()
    return texts


def translate_all(model: Generator, tensors: Sequence[np.ndarray]) -> list[np.ndarray | Refusal]:
    """Gives each tensor its own sentences, in its own shape, or else its own failure."""
    model._require_text({}, chat=False)
    outcomes: dict[int, np.ndarray | Refusal] = {}
    started = {}
    with model._running_requests([]) as running:
        for number, sentences in enumerate(tensors):
            try:
                started[number] = _submit(model, sentences)
                running += started[number].values()
            except Exception as error:
                outcomes[number] = as_refusal(error)
        for number, requests in started.items():
            try:
                outcomes[number] = _texts(model, requests, tensors[number].shape)
            except Exception as error:
                outcomes[number] = as_refusal(error)
    return [outcomes[number] for number in range(len(tensors))]
