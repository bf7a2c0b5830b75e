"""CTranslate2 folders. We read them ourselves, and the library only gives the logits to check against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from compiler.artifact.metadata import Generation
from compiler.errors import InputError
from compiler.ir.search import Search, Vocabulary
from compiler.ir.transformer import Transformer
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.ctranslate2.model_file import ModelFile, read_model_file
from compiler.loaders.ctranslate2.network import describe
from compiler.loaders.ctranslate2.variables import Variables
from compiler.loaders.huggingface.folder import read_json, refuse_pointers
from compiler.loaders.sample_texts import LONG_TOKENS, TARGET_TOKENS, drawn_ids
from compiler.loaders.source import ScoredText, SourceGenerator
from compiler.request.frameworks import Framework
from compiler.runtime.search_options import NEUTRAL_OPTIONS, UNSET
from compiler.runtime.tokenising import WORD_START
from compiler.system.text import decode

_DEFAULTS = {"num_beams": 2, "max_new_tokens": 256, "min_new_tokens": 1}  # those of translate_batch
_USUAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_MARKED_SHARE = 0.1  # of a vocabulary's tokens, for it to be SentencePiece's


def _read_config(folder: Path, file: ModelFile, variables: Variables) -> dict[str, Any]:
    """Before version 6, the settings were variables."""
    config = read_json(folder / "config.json")
    if file.version >= 6:
        if missing := [key for key in (*_USUAL_TOKENS, "decoder_start_token") if key not in config]:
            raise InputError(f"The CTranslate2 model needs a config.json beside model.bin, with {missing[0]!r}.")
        return config
    config |= {key: variables.text(key, usual) for key, usual in _USUAL_TOKENS.items()}
    config |= {f"add_source_{end}": variables.setting(f"with_source_{end}", False) for end in ("bos", "eos")}
    start = config["bos_token" if variables.setting("with_target_bos", True) else "eos_token"]
    return config | {"decoder_start_token": None if variables.setting("user_decoder_start_tokens", False) else start}


def _read_tokens(path: Path) -> list[str]:
    if path.suffix == ".json":
        return list(map(str, read_json(path, list)))
    lines = decode(path.read_bytes()).removesuffix("\n").split("\n")
    from_windows = all(line.endswith("\r") for line in lines[:-1])  # otherwise that is part of a token
    return [line.removesuffix("\r") for line in lines] if from_windows else lines


def _read_vocabulary(folder: Path, side: str, size: int, unknown: str) -> Vocabulary:
    choices = [folder / f"{name}_vocabulary{suffix}" for name in ("shared", side) for suffix in (".json", ".txt")]
    path = next(filter(Path.is_file, choices), None)
    if path is None:
        raise InputError(f"The CTranslate2 model has no {side}_vocabulary or shared_vocabulary, as .json or .txt.")
    tokens = _read_tokens(path)
    tokens += [unknown] * (unknown not in tokens)
    if len(tokens) != size:
        raise InputError(f"{path.name!r} has {len(tokens):,} tokens, but the model has {size:,}.")
    return Vocabulary(tokens, tokens.index(unknown))


def _marks_words(vocabulary: Vocabulary) -> bool:
    return sum(token.startswith(WORD_START) for token in vocabulary.tokens) > _MARKED_SHARE * len(vocabulary.tokens)


def _id(vocabulary: Vocabulary, token: str | None) -> int:
    if token is None:
        return UNSET
    return vocabulary.tokens.index(token) if token in vocabulary.tokens else vocabulary.unknown


def _search(folder: Path, config: Mapping[str, Any], network: Transformer) -> Search:
    source = _read_vocabulary(folder, "source", network.source_size, config["unk_token"])
    target = _read_vocabulary(folder, "target", network.target_size, config["unk_token"])
    adds_begin, adds_end = (bool(config.get(f"add_source_{end}")) for end in ("bos", "eos"))

    def special(token: str, is_added: bool) -> int:
        return _id(source, token) if is_added or token in source.tokens else UNSET

    return Search(
        {**NEUTRAL_OPTIONS, **_DEFAULTS, "eos_token_id": [_id(target, config["eos_token"])]},
        source,
        target,
        start=_id(target, config["decoder_start_token"]),
        source_begin=special(config["bos_token"], adds_begin),
        source_end=special(config["eos_token"], adds_end),
        adds_begin=adds_begin,
        adds_end=adds_end,
        as_ctranslate2=True,
    )


def _score_texts(folder: Path, network: Transformer, search: Search) -> list[ScoredText]:
    """There is no text in the model's own language, so inputs are drawn, and targets are the library's answers."""
    assert network.encoder
    translator = ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=1)
    first_ids = {token: id_ for id_, token in reversed(list(enumerate(search.source.tokens)))}
    begin, end = [search.source_begin] * search.adds_begin, [search.source_end] * search.adds_end
    texts = []
    for number, length in enumerate((5, 9, 13, 17, 22, LONG_TOKENS)):
        drawn = drawn_ids(number, min(length, network.encoder.limit - 2), network.source_size)
        tokens = [search.source.tokens[id_] for id_ in drawn]
        start: Sequence[int] = [search.start if search.start != UNSET else number % network.target_size]
        (result,) = translator.translate_batch(
            [tokens],
            [[search.target.tokens[start[0]]]] if search.start == UNSET else None,
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=min(TARGET_TOKENS, network.decoder.limit),
            return_logits_vocab=True,
        )
        logits = np.array([np.array(step).reshape(-1) for step in result.logits[0]])
        ids = np.array([*begin, *map(first_ids.__getitem__, tokens), *end], np.int32)
        texts.append(ScoredText(ids, start, logits.argmax(-1).tolist(), logits))
    return texts


class CTranslate2ModelLoader(AbstractModelLoader):
    framework = Framework.CTRANSLATE2

    def _read(self) -> SourceGenerator:
        path = self._only([path for path in self._files if path.name == "model.bin"], "model.bin")
        refuse_pointers([path])
        with self._loading(path):
            file = read_model_file(path)
            variables = Variables(file)
            config = _read_config(path.parent, file, variables)
            epsilon = config.get("layer_norm_epsilon")
            network = describe(variables, None if epsilon is None else float(epsilon))
            variables.refuse_unread()
            search = _search(path.parent, config, network)
        settings = Generation(
            Takes="text",
            HasEncoder=True,
            HasTokens=True,
            Defaults=dict(_DEFAULTS),
            Text="tokens",
            HeldBack=0,
            MarksWords=[side for side in ("source", "target") if _marks_words(getattr(search, side))],
            NeedsStart=search.start == UNSET,
        )

        def score_texts() -> list[ScoredText]:
            with self._loading(path):
                return _score_texts(path.parent, network, search)

        return SourceGenerator(network, search, settings, [path], f"CTranslate2 {ctranslate2.__version__}", score_texts)
