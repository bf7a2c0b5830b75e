"""Reads a model's generation config. A setting that would change the text, and that we lack, is refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from compiler.errors import InputError
from compiler.runtime import ModelError
from compiler.runtime.search_options import NEUTRAL_OPTIONS, option_fields

_USUAL_TOP_K = 50
# These change only how transformers works, or what else it returns.
_HARMLESS = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("low_memory", "prefill_chunk_size", "continuous_batching_config", "remove_invalid_values", "is_assistant"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind", "chat_format"),
}
_HARMLESS_STARTS = ("_", "output_", "assistant_", "num_assistant_")
_OFF_AT_ONE = ("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_return_sequences", "num_beam_groups")


def _has_effect(name: str, value: Any) -> bool:
    if name in _HARMLESS or name.startswith(_HARMLESS_STARTS):
        return False
    return value != 1 if name in _OFF_AT_ONE else bool(value)


def stated_options(config: Any, family_settings: Collection[str]) -> dict[str, Any]:
    given = {
        name: value for name, value in config.to_dict().items() if value is not None and name not in family_settings
    }
    for name in sorted(given.keys() - NEUTRAL_OPTIONS.keys()):
        if _has_effect(name, given[name]):
            raise InputError(
                f"The model's generation config sets {name} to {given[name]!r:.60}, which is not supported. "
                "Remove it from generation_config.json to compile the model without it."
            )
    return {name: value for name, value in given.items() if name in NEUTRAL_OPTIONS}


def _no_tokens(token: str) -> int:
    raise InputError(f"The model's generation config has the text {token!r:.40} in place of an id.")


def default_fields(stated: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {**NEUTRAL_OPTIONS, "top_k": _USUAL_TOP_K, **option_fields(stated, _no_tokens)}
    except ModelError as error:
        raise InputError(f"In the model's generation config, {error}") from error
