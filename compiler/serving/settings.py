"""What the operator chose. This module imports little, to keep `--help` quick."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

MAX_BODY_MIB = 6  # SageMaker's own default for a payload
MAX_QUEUE = 1024
MAX_BATCH_ROWS = 8192
BODY_TIMEOUT_SECONDS = 30
CAPTURE_MIB = 256
MAX_INPUT_TOKENS = 8192
MAX_NEW_TOKENS = 2048
_HOST = re.compile(r"(?:https?://)?(?:\[([0-9a-f:.]+)\]|([0-9a-z_.-]+?)\.?)(?::[0-9]*)?/?")


def host_name(text: str) -> str:
    """The name or address in a Host, an Origin or `--allow-host`, without its scheme and port."""
    found = _HOST.fullmatch(text.strip().lower())
    if not found:
        raise ValueError(f"{text!r:.100} is not a host's name, such as models.example.com or [fd00::1]")
    return found[1] or found[2]


def read_condition(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text!r:.40} is not KEY=VALUE")
    return key, value


@dataclass(frozen=True)
class CaptureSettings:
    records: int
    max_bytes: int = CAPTURE_MIB << 20
    file: Path | None = None
    rate: float | None = None
    fraction: float = 1.0
    conditions: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Lengths:
    """The most that a request may ask of a generator."""

    input_tokens: int = MAX_INPUT_TOKENS
    new_tokens: int = MAX_NEW_TOKENS


@dataclass(frozen=True)
class Settings:
    """Sizes are in bytes."""

    root: Path
    idle_unload: float | None = None
    memory_budget: int | None = None
    max_body: int = MAX_BODY_MIB << 20
    body_timeout: float = BODY_TIMEOUT_SECONDS
    max_queue: int = MAX_QUEUE
    max_batch_rows: int = MAX_BATCH_ROWS
    max_input_tokens: int = MAX_INPUT_TOKENS
    max_new_tokens: int = MAX_NEW_TOKENS
    threads: int | None = None
    capture: CaptureSettings | None = None
    allow_host: tuple[str, ...] = ()
