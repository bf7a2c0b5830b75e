"""What the operator chose. This module imports little, to keep `--help` quick."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

MAX_QUEUE = 1000


@dataclass(frozen=True)
class Settings:
    state: Path
    root: Path | None
    key_file: Path | None
    allow_host: tuple[str, ...]
    workers: int | None
    scheduler: str | None
    max_queue: int
    inference_image: str | None
    # These are given to every job.
    trust_model: bool
    timeout: float
    max_memory: int | None
    cache: bool
