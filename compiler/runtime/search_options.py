"""A generator's options: from transformers' names and Python's values to `NeoOptions` in neo_generate.h."""

from __future__ import annotations

import ctypes
import difflib
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from compiler.runtime.failures import unfit_input

UNSET = -1
# With the values that turn them off, in the order of their fields.
_COUNTS_AND_FLAGS = {
    "max_new_tokens": UNSET,
    "min_new_tokens": UNSET,
    "max_length": UNSET,
    "min_length": UNSET,
    "num_beams": 1,
    "early_stopping": False,
    "do_sample": False,
    "top_k": 0,
    "no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "forced_bos_token_id": UNSET,
    "forced_eos_token_id": UNSET,
    "truncation": False,
    "language": UNSET,
    "task": UNSET,
}
_REALS = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "length_penalty": 1.0}
_ID_LISTS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "target_prefix")
NEUTRAL_OPTIONS: Mapping[str, Any] = {"seed": UNSET, **_COUNTS_AND_FLAGS, **_REALS, **dict.fromkeys(_ID_LISTS, ())}


class Ids(ctypes.Structure):
    _fields_ = [("ids", ctypes.POINTER(ctypes.c_int32)), ("count", ctypes.c_int32)]


class Options(ctypes.Structure):
    _fields_ = [
        ("seed", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in _COUNTS_AND_FLAGS),
        *((name, ctypes.c_float) for name in _REALS),
        *((name, Ids) for name in _ID_LISTS),
    ]

    def update(self, fields: Mapping[str, Any]) -> None:
        for name, value in fields.items():
            setattr(self, name, Ids((ctypes.c_int32 * len(value))(*value), len(value)) if name in _ID_LISTS else value)


def _wrong_option(name: str, wanted: str, value: Any) -> Exception:
    return unfit_input(f"{name} must be {wanted}, not {value!r:.60}.")


def _natural_number(name: str, value: Any, bits: int = 31) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**bits:
        raise _wrong_option(name, f"a whole number from 0 to {2**bits - 1}", value)
    return int(value)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, np.ndarray)) else [value]


def _option_field(name: str, value: Any, token_id: Callable[[str], int]) -> Any:
    def ids(given: Any) -> list[int]:
        return [token_id(it) if isinstance(it, str) else _natural_number(name, it) for it in _listed(given)]

    neutral = NEUTRAL_OPTIONS[name]
    if value is None:
        return neutral
    if name == "bad_words_ids":
        return [id_ for word in _listed(value) for id_ in [*ids(word), UNSET]]
    if name in _ID_LISTS:
        return ids(value)
    if name in _REALS:
        if (
            isinstance(value, bool)
            or not isinstance(value, (int, float, np.integer, np.floating))
            or not -1e30 < value < 1e30
        ):
            raise _wrong_option(name, "a number", value)
        return float(value)
    if name == "early_stopping" and value == "never":
        return 2
    if neutral is False:
        if not isinstance(value, (bool, np.bool_)):
            raise _wrong_option(name, "true or false", value)
        return int(value)
    if name.endswith("_token_id") and len(_listed(value)) == 1:
        return ids(value)[0]
    return _natural_number(name, value, 63 if name == "seed" else 31)


def option_fields(given: Mapping[str, Any], token_id: Callable[[str], int]) -> dict[str, Any]:
    """Checks the options' names and types. The runtime checks their ranges. None turns an option off."""
    for name in given.keys() - NEUTRAL_OPTIONS.keys():
        hint = "".join(f" Did you mean {it!r}?" for it in difflib.get_close_matches(name, list(NEUTRAL_OPTIONS), 1))
        raise unfit_input(
            f"The option {name!r:.60} is not supported.{hint} The options are {', '.join(NEUTRAL_OPTIONS)}."
        )
    # A length that is given outranks the model's own count of new tokens.
    unset = {f"{end}_new_tokens": UNSET for end in ("max", "min") if given.get(f"{end}_length") is not None}
    return {**unset, **{name: _option_field(name, value, token_id) for name, value in given.items()}}
