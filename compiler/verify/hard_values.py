"""The kinds of hard values on which conversions go wrong.

Each kind is a function that draws values for one input, or gives None to leave that input ordinary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from compiler.verify.inputs import is_mask
from compiler.verify.roles import Names, Roles

_MOST_THRESHOLDS = 4
_LARGE_INTEGERS = (2**24, 1_700_000_000, 2**31, 2**40)  # past float32's exact range, a timestamp, and past int32's


@dataclass(frozen=True)
class Slot:
    """One input of the model."""

    name: str
    ordinary: np.ndarray  # values that the source takes
    roles: Roles

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ordinary.shape

    @property
    def is_mask(self) -> bool:
        return is_mask(self.name, self.ordinary.dtype)

    @property
    def is_float(self) -> bool:
        return self.ordinary.dtype.kind == "f" and not self.is_mask

    @property
    def is_index(self) -> bool:
        return self.name in self.roles.tables and not self.is_mask

    @property
    def is_integer(self) -> bool:
        """Whether it holds integers that are neither flags nor indices."""
        return not (self.is_mask or self.is_float or self.is_index)


Draw: TypeAlias = Callable[[Generator, Slot], np.ndarray | None]


@dataclass(frozen=True)
class Kind:
    name: str  # it follows "with" in messages
    draw: Draw
    extreme: bool = False  # beyond what float16 can compute with


def _pixels(random: Generator, slot: Slot) -> np.ndarray | None:
    return random.integers(0, 256, slot.shape) if slot.is_float else None


def _ties(random: Generator, slot: Slot) -> np.ndarray | None:
    """Few distinct values, a third of them zero. Floats include halves, which rounding may send either way."""
    if slot.is_mask:
        return None
    steps = random.integers(-5, 6, slot.shape) * (random.random(slot.shape) < 0.7)
    if slot.is_index:
        return steps % min(3, max(slot.roles.tables[slot.name], 1))
    return steps / 2 if slot.is_float else np.abs(steps)


def _zeros(_: Generator, slot: Slot) -> np.ndarray | None:
    return None if slot.is_mask else np.zeros(slot.shape)


def _scaled(scale: float, random: Generator, slot: Slot) -> np.ndarray | None:
    """All of one magnitude: a lone outlier would set the outputs' scale, and hide other errors."""
    return random.standard_normal(slot.shape) * scale if slot.is_float else None


def _one_sided(limit: float, random: Generator, slot: Slot) -> np.ndarray | None:
    return random.random(slot.shape) * limit if slot.is_float or slot.is_integer else None


def _negative_integers(random: Generator, slot: Slot) -> np.ndarray | None:
    if not slot.is_integer or slot.ordinary.dtype.kind == "u":
        return None
    return random.integers(2, 100, slot.shape) * random.choice([-1, -1, 1], slot.shape)


def _minus_one(random: Generator, slot: Slot) -> np.ndarray | None:
    if slot.ordinary.dtype.kind != "i" or slot.is_mask:
        return None
    values = np.where(random.random(slot.shape) < 0.3, -1, slot.ordinary)
    values.flat[-1:] = -1
    return values


def _large_integers(random: Generator, slot: Slot) -> np.ndarray | None:
    """Every input has the same large number at a position, give or take a few, so that comparisons are close."""
    if not slot.is_integer and not (slot.is_index and slot.name in slot.roles.narrowed):
        return None
    limits = np.iinfo(slot.ordinary.dtype)
    centres = np.array([min(centre, limits.max - 8) for centre in _LARGE_INTEGERS])
    positions = np.arange(slot.ordinary.size).reshape(slot.shape)
    large = centres[(positions + 1) % len(centres)] + random.integers(0, 8, slot.shape)
    if limits.min and not slot.is_index:
        large = np.where(positions % 5 == 4, -large, large)
    return np.where(random.random(slot.shape) < 0.8, large, random.integers(2, 10, slot.shape))


def _around(constant: float, names: Names, random: Generator, slot: Slot) -> np.ndarray | None:
    """Half of the values lie on a constant of the model or next to it, and the rest spread around it."""
    if slot.name not in names or not (slot.is_float or slot.is_integer):
        return None
    if slot.is_integer:
        return int(constant) + random.integers(-2, 3, slot.shape)
    beside = constant * (1 + np.finfo(slot.ordinary.dtype).eps * random.integers(-1, 2, slot.shape))
    return np.where(random.random(slot.shape) < 0.5, beside, constant * 2 * random.random(slot.shape))


def _padded(whole_row: bool, inverted: bool, _: Generator, slot: Slot) -> np.ndarray | None:
    """Hides the start of each row. Integers get zeros there too, since they may be masks or the padding token."""
    if slot.is_float or not slot.shape or (inverted and not slot.is_mask):
        return None
    length = slot.shape[-1]
    rows = np.arange(slot.ordinary.size // max(length, 1)).reshape(*slot.shape[:-1], 1)
    shown = np.arange(length) >= length // (2 + rows % 3)
    if whole_row:
        shown = shown & (rows != rows.max(initial=0))
    if not slot.is_mask:
        return shown * (slot.ordinary if slot.is_index else 1)
    if inverted:  # as PyTorch's masks have it, where true or minus infinity hides
        return np.where(shown, 0, -np.inf) if slot.ordinary.dtype.kind == "f" else ~shown
    return shown


def hard_kinds(roles: Roles) -> list[Kind]:
    """The most telling come first, since a large model has time for only a few."""
    thresholds = sorted(roles.thresholds.items(), key=lambda item: -abs(item[0]))[:_MOST_THRESHOLDS]
    return [
        Kind("padding on the left", partial(_padded, False, False)),
        Kind("pixels of 0 to 255", _pixels),
        Kind("a row that is wholly masked", partial(_padded, True, False)),
        Kind("zeros and ties", _ties),
        Kind("large integers", _large_integers),
        Kind("negative integers", _negative_integers),
        Kind("an index of -1", _minus_one),
        Kind("large magnitudes", partial(_scaled, 1e3), extreme=True),
        Kind("nothing but zeros", _zeros),
        Kind("an inverted mask", partial(_padded, True, True)),
        *(Kind(f"values around {constant:g}", partial(_around, constant, names)) for constant, names in thresholds),
        Kind("small magnitudes", partial(_scaled, 1e-5), extreme=True),
        Kind("very large magnitudes", partial(_scaled, 1e6), extreme=True),
    ]


def _any_scale(random: Generator, slot: Slot) -> np.ndarray | None:
    if slot.is_mask:
        return np.asarray(random.random(slot.shape) < random.choice([0, 0.5, 1]))
    return _one_sided(random.choice([-1, 1]) * 10 ** random.uniform(-3, 7), random, slot)


def searching_kinds() -> Iterator[Kind]:
    """Values that may move a constant output, or take another branch."""
    for limit in (1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e8, 1e10, 1e-2):
        for end in (limit, -limit):
            yield Kind(f"values from 0 to {end:g}", partial(_one_sided, end), extreme=limit > 1e2)
    for _ in range(20):
        yield Kind("a scale for each input", _any_scale, extreme=True)
