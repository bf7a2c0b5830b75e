"""Chooses the sizes at which free dimensions are verified. The driver's own checks say which are allowed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from compiler.ir import sizes
from compiler.ir.sizes import Size, Symbol
from compiler.lowering.program import Program, Require

Sizes = dict[Symbol, int]
Shapes = dict[str, tuple[int, ...]]

_SMALL = (*range(1, 66), 96, 128, 224, 256, 512)
# One search per row: a size for leading axes, and the sizes to try for others. Odd ones leave remainders in tiles.
_SEARCHES = (
    (1, (*_SMALL, 1024, 4096, 16384)),  # the last are for audio
    (3, (19, 20, 24, 32, *_SMALL[33:], *_SMALL[18::-1], 2011, 8009)),
    (2, (67, 72, 80, *_SMALL[65:], *_SMALL[::-1], 5003, 20011)),
    (37, _SMALL),
)
_ROUND = (8, 16, 32, 64, 128, 224, 256)  # a network that halves an image and doubles it again wants one of these
_MAX_WORK = 2e9  # vector operations; past the first, a larger run is not worth its time
_MAX_ELEMENTS = 1 << 24
_MOST_SINGLES = 6


def work_at(work: Sequence[Size], chosen: Sizes) -> int:
    return sum(sizes.evaluate(part, lambda symbol: chosen.get(symbol, sizes.ASSUMED_EXTENT)) for part in work)


def _holds(check: Require, chosen: Sizes) -> bool:
    left, right = (sizes.evaluate(side, chosen.__getitem__) for side in (check.left, check.right))
    return left == right if check.equal else left >= right


def _repair(checks: Sequence[Require], chosen: Sizes) -> Sizes | None:
    """Where a check ties a bare dimension to another size, follows it."""
    bare: dict[Size, Symbol] = {symbol.size: symbol for symbol in chosen}
    for _ in range(len(chosen) + 1):
        if (broken := next((check for check in checks if not _holds(check, chosen)), None)) is None:
            return chosen
        ties = [(bare[a], b) for a, b in ((broken.left, broken.right), (broken.right, broken.left)) if a in bare]
        if not ties or not broken.equal:
            return None
        symbol, other = max(ties, key=lambda tie: tie[0].index)
        chosen = chosen | {symbol: max(1, sizes.evaluate(other, chosen.__getitem__))}
    return None


def _candidates(program: Program, leading: int, others: Sequence[int]) -> Iterator[Sizes]:
    shapes = [view.shape for view in program.inputs.values()]
    free = [symbol for symbol in program.symbols if any(symbol.size in shape for shape in shapes)]
    inner = [symbol for symbol in free if any(symbol.size in shape[1:] for shape in shapes)]
    for extent in others:
        if extent > 1:  # unequal, so that a height used as a width shows
            yield {s: extent + inner.index(s) * (extent & -extent) if s in inner else leading for s in free}
        yield {symbol: extent if symbol in inner else leading for symbol in free}
    for extent in others:
        yield dict.fromkeys(free, extent)


def _first_allowed(program: Program, leading: int, others: Sequence[int]) -> Sizes | None:
    checks = program.opening_checks()
    repaired = (_repair(checks, chosen) for chosen in _candidates(program, leading, others))
    return next((chosen for chosen in repaired if chosen is not None and _is_in_reach(program, chosen)), None)


def _elements(program: Program, chosen: Sizes) -> int:
    return sum(math.prod(shape) for shape in input_shapes(program, chosen).values())


def _is_in_reach(program: Program, chosen: Sizes) -> bool:
    """A length that suits audio would make a vast image."""
    return max(chosen.values(), default=0) <= 2 * _SMALL[-1] or _elements(program, chosen) <= _MAX_ELEMENTS


def _is_small(program: Program, work: Sequence[Size], chosen: Sizes) -> bool:
    return work_at(work, chosen) <= _MAX_WORK and _elements(program, chosen) <= _MAX_ELEMENTS


def _rounder(program: Program, leading: int, first: Sizes) -> Iterator[Sizes]:
    """Sizes for a source that refuses `first`, though the driver takes it."""
    inner = [extent for extent in first.values() if extent != leading]
    for extent in _ROUND:
        chosen = _first_allowed(program, leading, [extent])
        if chosen is not None and extent >= min(inner, default=0):
            yield chosen


def choose_shapes(program: Program, work: Sequence[Size]) -> list[list[Shapes]]:
    """The smallest shapes that the model takes, and then a few larger. Each comes with others to fall back on."""
    found: list[list[Shapes]] = []
    for leading, others in _SEARCHES:
        first = _first_allowed(program, leading, others)
        if first is None or any(input_shapes(program, first) == choices[0] for choices in found):
            continue
        needed = len(found) < 2
        usable = [s for s in (first, *_rounder(program, leading, first)) if needed or _is_small(program, work, s)]
        distinct = {str(chosen): input_shapes(program, chosen) for chosen in usable}
        if distinct:
            found.append(list(distinct.values()))
    return found


def usual_shapes(program: Program, usual: Mapping[str, int]) -> list[list[Shapes]]:
    """As one more choice, where the source says what sizes the model was made for. Other free dimensions are 1."""
    free = _first_allowed(program, 1, _SMALL) if usual else None
    chosen = free and _repair(program.opening_checks(), {symbol: usual.get(symbol.name, 1) for symbol in free})
    return [[input_shapes(program, chosen)]] if chosen else []


def shapes_around(program: Program, work: Sequence[Size], extent: int) -> Iterator[Shapes]:
    """Shapes whose free dimensions lie on each side of `extent`, for a model that branches on a size."""
    for size in range(max(extent - 1, 1), extent + 2):
        for chosen in (_first_allowed(program, 1, [size]), _first_allowed(program, size, _SMALL)):
            if chosen and _is_small(program, work, chosen):
                yield input_shapes(program, chosen)


def empty_shapes(program: Program) -> Iterator[tuple[str, Shapes]]:
    """For each free dimension that may be 0, its name and small shapes in which it is."""
    usual = _first_allowed(program, 2, _SMALL[2:]) or {}
    for symbol in usual:
        chosen = _repair(program.opening_checks(), usual | {symbol: 0}) if symbol.least == 0 else None
        if chosen and chosen[symbol] == 0:
            yield symbol.name, input_shapes(program, chosen)


def single_shapes(program: Program) -> Iterator[tuple[str, Shapes]]:
    """For each free dimension, its name and small shapes in which it is 1 while another is not."""
    usual = _first_allowed(program, 2, _SMALL[2:]) or {}
    for symbol in list(usual)[:_MOST_SINGLES]:
        chosen = _repair(program.opening_checks(), usual | {symbol: 1})
        if chosen and chosen[symbol] == 1 and max(chosen.values()) > 1:
            yield symbol.name, input_shapes(program, chosen)


def input_shapes(program: Program, chosen: Sizes) -> Shapes:
    return {
        name: tuple(sizes.evaluate(extent, chosen.__getitem__) for extent in view.shape)
        for name, view in program.inputs.items()
    }
