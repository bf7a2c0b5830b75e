"""Times repeated calls of a function."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

MIN_RUNS = 3
LATENCY_SECONDS = 0.2  # for the figure in a job's summary
_Inputs = TypeVar("_Inputs")


def run_times(run: Callable[[_Inputs], object], inputs: _Inputs, seconds: float, fewest: int = MIN_RUNS) -> np.ndarray:
    """Calls `run` for about `seconds`, after one call to warm up, and returns each call's milliseconds."""
    run(inputs)
    ticks = [time.perf_counter()]
    while len(ticks) <= fewest or ticks[-1] - ticks[0] < seconds:
        run(inputs)
        ticks.append(time.perf_counter())
    return np.diff(ticks) * 1000
