"""Whisper: its network with the front end, and the tokens that its decoder starts from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from compiler.errors import InputError
from compiler.ir.search import SpeechTokens
from compiler.ir.transformer import Linear, Matrix, Speech, Stack, Transformer
from compiler.loaders.huggingface.generators.bart import layers_of
from compiler.loaders.huggingface.generators.parts import Tables, array, matrix, norm, unsupported
from compiler.runtime.search_options import UNSET

# Its generation config holds these as well as options.
OWN_SETTINGS = (
    *("alignment_heads", "forced_decoder_ids", "is_multilingual", "lang_to_id", "language", "task", "task_to_id"),
    *("max_initial_timestamp_index", "no_timestamps_token_id", "prev_sot_token_id", "return_timestamps"),
)
_FIXED_FEATURES = {"sampling_rate": 16000, "dither": 0.0, "padding_value": 0.0}


def feature_extractor(model: Any) -> Any:
    folder = Path(model.name_or_path)
    if not any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
        return transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder, local_files_only=True)
    for setting, value in {**_FIXED_FEATURES, "feature_size": model.config.num_mel_bins}.items():
        if getattr(extractor, setting) != value:
            raise unsupported(setting, getattr(extractor, setting))
    if extractor.n_fft % 2:
        raise unsupported("n_fft", extractor.n_fft)
    return extractor


def _constant(values: np.ndarray) -> Linear:
    return Linear(Matrix((values.astype(np.float32),), "float32"))


def _convolution(module: Any) -> Linear:
    return Linear(matrix(module.weight.transpose(1, 2).flatten(1)), array(module.bias))


def _front_end(model: Any) -> Speech:
    extractor = feature_extractor(model)
    turns = np.arange(extractor.n_fft) / extractor.n_fft
    window = np.sin(np.pi * turns) ** 2
    angles = 2 * np.pi * np.outer(np.arange(extractor.n_fft // 2 + 1), turns)
    transform = (_constant(function(angles) * window) for function in (np.cos, np.sin))
    convolutions = _convolution(model.model.encoder.conv1), _convolution(model.model.encoder.conv2)
    return Speech(
        extractor.hop_length, next(transform), next(transform), _constant(extractor.mel_filters.T), convolutions
    )


def _stack(stack: Any, embedding: Matrix | Speech) -> Stack:
    positions = stack.embed_positions.weight
    return Stack(
        embedding, layers_of(stack), len(positions), positions=matrix(positions), last_norm=norm(stack.layer_norm)
    )


def describe(model: Any) -> Transformer:
    tables = Tables()
    encoder = _stack(model.model.encoder, _front_end(model))
    decoder = _stack(model.model.decoder, tables(model.model.decoder.embed_tokens))
    return Transformer(encoder, decoder, Linear(tables(model.proj_out)))


def languages_and_tasks(config: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Each language is there by its code, and by its name."""
    if not getattr(config, "is_multilingual", True):
        return {}, {}
    codes = {token.strip("<|>"): id_ for token, id_ in (getattr(config, "lang_to_id", None) or {}).items()}
    names = {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    return codes | names, dict(getattr(config, "task_to_id", None) or {})


def speech_tokens(config: Any) -> SpeechTokens:
    if getattr(config, "no_timestamps_token_id", None) is None or config.eos_token_id is None:
        raise InputError(
            "The folder's generation_config.json lacks no_timestamps_token_id or eos_token_id. Copy that file from the "
            "Whisper model that this one was trained from."
        )
    latest = getattr(config, "max_initial_timestamp_index", None)
    languages = sorted(set(languages_and_tasks(config)[0].values()))
    return SpeechTokens(config.no_timestamps_token_id, 1 << 20 if latest is None else latest, languages)


def language_and_task(model: Any) -> dict[str, int]:
    """The tokens that transformers starts from when it is told neither."""
    config = model.generation_config
    languages, tasks = languages_and_tasks(config)
    chosen = {key: getattr(config, key, None) for key in ("language", "task")}
    if any(chosen.values()) and languages:
        for (key, name), known in zip(chosen.items(), (languages, tasks), strict=True):
            if name and str(name).lower().strip("<|>") not in known:
                raise unsupported(key, name)
        language = languages.get(str(chosen["language"]).lower().strip("<|>"), UNSET)
        return {"language": language, "task": tasks.get(chosen["task"] or "transcribe", UNSET)}
    forced = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None) or ()
    ids = {id_ for _, id_ in forced} - {None, config.no_timestamps_token_id}
    if ids - {*languages.values(), *tasks.values()}:
        raise unsupported("forced_decoder_ids", forced)
    return {
        "language": min(ids & {*languages.values()}, default=UNSET),
        "task": min(ids & {*tasks.values()}, default=UNSET),
    }
