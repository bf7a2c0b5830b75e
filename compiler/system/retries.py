"""Tries an action again after growing pauses. An exported Triton model carries a copy of this file."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import TypeVar

FIRST_PAUSE_SECONDS = 0.1

Result = TypeVar("Result")


def retry(
    action: Callable[[], Result],
    attempts: int,
    may_pass: Callable[[Exception], bool],
    pause: Callable[[float], None] | None = None,
) -> Result:
    """Raises the last failure, or at once one that will not pass. Jitter keeps replicas from retrying in step."""
    for failures in range(attempts - 1):
        try:
            return action()
        except Exception as error:
            if not may_pass(error):
                raise
        (pause or time.sleep)(FIRST_PAUSE_SECONDS * 2**failures * random.uniform(0.5, 1.5))
    return action()
