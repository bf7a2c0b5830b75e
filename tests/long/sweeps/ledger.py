"""Runs a sweep's cases, keeps their outcomes, and holds them to the list of known refusals."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    verdict: Literal["right", "refused", "wrong", "left out"]  # left out: the framework cannot run or save the case
    reason: str = ""


def known_refusals(path: Path) -> set[str]:
    """The file has one case's name on each line."""
    return set(path.read_text().splitlines())


def surprise(name: str, outcome: Outcome, refusals: set[str]) -> str | None:
    """Nothing may be wrong, and exactly the listed cases may be refused, so that the list can only shrink."""
    allowed = ("refused",) if name in refusals else ("right", "left out")
    if outcome.verdict in allowed:
        return None
    return f"{name}: {outcome.verdict}: {outcome.reason or 'take it off the list of known refusals'}"


def _recorded(path: Path | None) -> dict[str, Outcome]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {name: Outcome(*outcome) for name, *outcome in map(json.loads, lines)}


def run_sweep(names: Iterable[str], judge: Callable[[str], Outcome], refusals: set[str]) -> int:
    """A sweep's command line. Returns its exit status."""
    parser = argparse.ArgumentParser()
    parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions for the cases' names")
    parser.add_argument("--resume", type=Path, help="a file of outcomes: only new cases and surprises are run")
    arguments = parser.parse_args()
    recorded = _recorded(arguments.resume)
    tally, surprises = Counter(), 0
    for name in names:
        if not any(re.search(pattern, name) for pattern in arguments.patterns):
            continue
        outcome = recorded.get(name)
        if outcome is None or surprise(name, outcome, refusals):
            outcome = judge(name)
            if arguments.resume:
                with arguments.resume.open("a") as file:
                    print(json.dumps([name, *outcome]), file=file)
        tally[outcome.verdict] += 1
        if text := surprise(name, outcome, refusals):
            surprises += 1
            print(text, flush=True)
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in ("right", "refused", "wrong", "left out")))
    return int(surprises > 0 or not tally)
