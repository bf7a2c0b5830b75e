"""Reads a Hugging Face folder whose model generates text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import transformers

from compiler.artifact.metadata import Generation
from compiler.errors import InputError
from compiler.ir.search import Search
from compiler.loaders.huggingface.folder import CONFIG, read_json
from compiler.loaders.huggingface.generators import bart, gpt2, llama, t5, whisper
from compiler.loaders.huggingface.generators.defaults import default_fields, stated_options
from compiler.loaders.huggingface.generators.reference import score_texts
from compiler.loaders.huggingface.generators.text import read_text_parts
from compiler.loaders.huggingface.networks import load_pretrained
from compiler.loaders.source import SourceGenerator, Tokenizer
from compiler.runtime.search_options import UNSET

_GENERATOR = re.compile(
    r"For(CausalLM|ConditionalGeneration|Seq2SeqLM|SpeechSeq2Seq)|LMHead|EncoderDecoderModel|MTModel"
)
_FAMILIES = {
    "T5ForConditionalGeneration": t5,
    "MT5ForConditionalGeneration": t5,
    "BartForConditionalGeneration": bart,
    "MarianMTModel": bart,
    "GPT2LMHeadModel": gpt2,
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": llama,
    "Qwen2ForCausalLM": llama,
    "Qwen3ForCausalLM": llama,
    "WhisperForConditionalGeneration": whisper,
}
_OLD_NAMES = {"T5WithLMHeadModel": "T5ForConditionalGeneration", "LLaMAForCausalLM": "LlamaForCausalLM"}


def _architecture(config: Mapping[str, Any]) -> str:
    name = str((config.get("architectures") or [""])[0])
    return _OLD_NAMES.get(name, name)


def is_generator(config: Mapping[str, Any]) -> bool:
    return bool(_GENERATOR.search(_architecture(config)))


def _load(folder: Path) -> tuple[Any, Any]:
    """The model, and the module of its family."""
    config = read_json(folder / CONFIG)
    name = _architecture(config)
    if name not in _FAMILIES:
        raise InputError(
            f"The model is a {name}, which is not supported. Those that generate text may be {', '.join(_FAMILIES)}."
        )
    if any(auto.startswith("AutoModel") for auto in config.get("auto_map", {})):
        raise InputError(f"The auto_map in {CONFIG} names code of the model's own, which a generator cannot have.")
    read_json(folder / "generation_config.json")  # transformers would pass over a damaged one
    return load_pretrained(getattr(transformers, name), folder, config, trusted=False)[0], _FAMILIES[name]


def _first_id(*choices: Any) -> int:
    return next((it for it in choices if isinstance(it, int)), UNSET)


def read_generator(folder: Path, files: list[Path], trusted: bool) -> SourceGenerator:
    model, family = _load(folder)
    network = family.describe(model)
    config = model.generation_config
    stated = stated_options(config, whisper.OWN_SETTINGS if network.speech else ())
    defaults = default_fields(stated)
    text = read_text_parts(folder, trusted, bool(network.speech))
    settings = {
        "Takes": "audio" if network.speech else "text",
        "HasEncoder": bool(network.encoder),
        "HasTokens": bool(text.target.tokens),
        "Defaults": stated,
        **text.settings,
    }
    speech = whisper.speech_tokens(config) if network.speech else None
    if speech:
        settings["Languages"], settings["Tasks"] = whisper.languages_and_tasks(config)
        defaults |= whisper.language_and_task(model)
        if defaults["max_new_tokens"] == UNSET:  # Whisper's max_length does not count its start
            defaults["max_new_tokens"] = defaults["max_length"]

    start = _first_id(config.decoder_start_token_id if network.encoder else None, config.bos_token_id)
    if network.encoder and not 0 <= start < network.target_size:
        raise InputError("The model's generation config has no decoder_start_token_id that is among its ids.")
    end = _first_id(text.tokenizer and text.tokenizer.eos_token_id, model.config.eos_token_id)
    search = Search(
        defaults,
        text.source,
        text.target,
        start=start,
        source_end=end if network.encoder else UNSET,
        speech=speech,
    )
    return SourceGenerator(
        network,
        search,
        cast(Generation, settings),
        files,
        f"transformers {transformers.__version__}",
        partial(score_texts, model, network, search, text.tokenizer),
        Tokenizer(text.content, None) if text.content else None,
        text.notes,
    )
