"""Ways to choose among records. None repeats a record, and each gives `count` of them unless it runs out."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import chain, zip_longest

from compiler.serving.capture.buffer import Record
from compiler.serving.failures import bad_input


def sample(
    records: Sequence[Record], count: int, by: str | None = None, run: int | None = None, seed: int | None = None
) -> list[Record]:
    """Uniformly; or equally from each value of the key `by`; or in runs of consecutive records; or runs by group."""
    chance = random.Random(seed)
    groups: dict[str | None, list[Record]] = {}
    for record in records:
        groups.setdefault(None if by is None else record.text_of(by), []).append(record)
    if by is not None and list(groups) == [None]:
        keys = sorted({"model", *(key for record in records for key in record.metadata)})
        raise bad_input(f"No record has the key {by!r:.60} to group by. They have {keys!s:.300}.")
    drawn = [_runs(group, run or 1, count, chance) for group in groups.values()]
    chance.shuffle(drawn)  # so that no group is always the one with a record more
    turns = (each for turn in zip_longest(*drawn) for each in turn if each)
    return list(chain.from_iterable(turns))[:count]


def _runs(records: Sequence[Record], length: int, count: int, chance: random.Random) -> list[Sequence[Record]]:
    """Whole runs that do not overlap, enough for `count` records if they fit, in a random order."""
    wanted = min(-(-count // length), len(records) // length)
    # With each run shrunk to one place, any choice of places is one arrangement, and all are equally likely.
    places = sorted(chance.sample(range(len(records) - wanted * (length - 1)), wanted))
    starts = [place + before * (length - 1) for before, place in enumerate(places)]
    chance.shuffle(starts)
    return [records[start : start + length] for start in starts]
