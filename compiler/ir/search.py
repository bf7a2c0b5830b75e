"""What the runtime's search needs to know of a generator. `generation_abi.h` has the same records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.runtime.search_options import UNSET


@dataclass(frozen=True)
class Vocabulary:
    tokens: Sequence[str] = ()  # by id; none where the model came without them
    unknown: int = UNSET


@dataclass(frozen=True)
class SpeechTokens:
    no_timestamps: int
    latest_start: int
    languages: Sequence[int]


@dataclass(frozen=True)
class Search:
    defaults: Mapping[str, Any]  # every field of NeoOptions
    source: Vocabulary
    target: Vocabulary
    start: int = UNSET
    source_begin: int = UNSET
    source_end: int = UNSET
    adds_begin: bool = False
    adds_end: bool = False
    as_ctranslate2: bool = False
    speech: SpeechTokens | None = None
