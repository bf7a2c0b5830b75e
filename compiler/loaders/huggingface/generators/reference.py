"""transformers' own logits for fixed texts, each from one pass without a cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from compiler.ir.search import Search
from compiler.ir.transformer import Transformer
from compiler.loaders.huggingface.generators.parts import array
from compiler.loaders.huggingface.generators.whisper import feature_extractor, languages_and_tasks
from compiler.loaders.sample_texts import LONG_TOKENS, SENTENCES, TARGET_TOKENS, drawn_ids, hum
from compiler.loaders.source import ScoredText
from compiler.runtime.search_options import UNSET


def _texts(tokenizer: Any, size: int, with_special_tokens: bool = True) -> list[list[int]]:
    """The last is a long one."""
    if tokenizer is None:
        return [drawn_ids(number, count, size) for number, count in enumerate((22, 27, 19, 34, 25, LONG_TOKENS))]
    texts = tokenizer([*SENTENCES[:-1], " ".join(SENTENCES * 3)], add_special_tokens=with_special_tokens)["input_ids"]
    return [[id_ % size for id_ in ids[:LONG_TOKENS]] for ids in texts]


def _language_model(model: Any, network: Transformer, tokenizer: Any) -> Iterator[ScoredText]:
    *short, long = _texts(tokenizer, network.source_size)
    pairs = [(ids[: 1 + 2 * number], ids[1 + 2 * number :]) for number, ids in enumerate(short)]
    pairs.append((long[:-TARGET_TOKENS], short[0][:TARGET_TOKENS]))
    for prompt, target in pairs:
        target = target[: min(2 * TARGET_TOKENS, network.decoder.limit // 2 or 1)] or prompt[:1]
        prompt = prompt[: network.decoder.limit + 1 - len(target)]
        logits = model(torch.tensor([prompt + target[:-1]]), use_cache=False, logits_to_keep=len(target)).logits
        yield ScoredText(np.array(prompt, np.int32), (), target, array(logits[0]))


def _scored(model: Any, given: np.ndarray, encoded: Any, start: Sequence[int], target: Sequence[int]) -> ScoredText:
    logits = model(
        encoder_outputs=encoded, decoder_input_ids=torch.tensor([[*start, *target[:-1]]]), use_cache=False
    ).logits
    return ScoredText(given, start, target, array(logits[0, len(start) - 1 :]))


def _own_answer(model: Any, encoded: Any, search: Search, most: int) -> list[int]:
    """The likeliest token each time, up to and with the end token."""
    ids = [search.start]
    while len(ids) <= most and (len(ids) < 3 or ids[-1] not in search.defaults["eos_token_id"]):
        ids.append(
            int(
                model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([ids]), use_cache=False)
                .logits[0, -1]
                .argmax()
            )
        )
    return ids[1:]


def _translator(model: Any, network: Transformer, search: Search, tokenizer: Any) -> Iterator[ScoredText]:
    """A target is the model's own answer, since rounding should be judged on text that it would write."""
    assert network.encoder
    most = min(TARGET_TOKENS, network.decoder.limit)
    for ids in _texts(tokenizer, network.source_size):
        ids = ids[: network.encoder.limit]
        encoded = model.get_encoder()(torch.tensor([ids]))
        drawn = [id_ % network.target_size for id_ in ids[:most]]  # without a tokeniser, the input is not text either
        target = _own_answer(model, encoded, search, most) if tokenizer else drawn
        yield _scored(model, np.array(ids, np.int32), encoded, [search.start], target)


def _recogniser(model: Any, network: Transformer, search: Search, tokenizer: Any) -> Iterator[ScoredText]:
    assert network.encoder and network.speech and search.speech
    window = 2 * network.encoder.limit * network.speech.hop
    start = [search.start]
    if search.speech.languages:
        task = search.defaults["task"]
        task = languages_and_tasks(model.generation_config)[1].get("transcribe", UNSET) if task == UNSET else task
        start += [min(search.speech.languages), *[task] * (task != UNSET)]
    start.append(search.speech.no_timestamps)
    texts = _texts(tokenizer, network.target_size, with_special_tokens=False)
    for number, count in enumerate((window // 3, window)):
        audio = hum(number, count)
        features = feature_extractor(model)(audio, sampling_rate=16000, max_length=window, return_tensors="pt")
        words = cycle([id_ for ids in texts[3 * number :] for id_ in ids])
        target = list(islice(words, min(2 * TARGET_TOKENS, network.decoder.limit - len(start))))
        yield _scored(model, audio, model.get_encoder()(features.input_features), start, target)


def score_texts(model: Any, network: Transformer, search: Search, tokenizer: Any) -> list[ScoredText]:
    with torch.no_grad():
        if network.encoder:
            return list((_recogniser if network.speech else _translator)(model, network, search, tokenizer))
        return list(_language_model(model, network, tokenizer))
