"""Integers of which only a range is known, and what follows about polynomials over them."""

from __future__ import annotations

import numpy as np

from compiler.independence.claims import require
from compiler.ir import sizes
from compiler.ir.sizes import Size, Symbol

_LARGE_EXTENT = 1 << 14  # what a free dimension is taken to be, in judging whether arithmetic overflows


def split_linear(number: Size, symbol: Symbol) -> tuple[Size, Size]:
    """The factor and the rest, where the number is factor * symbol + rest."""

    def at(value: int) -> Size:
        return sizes.substitute(number, lambda other: value if other == symbol else other.size)

    rest = at(0)
    factor = at(1) - rest
    require(factor * symbol.size + rest == number)
    return factor, rest


class Ranges:
    def __init__(self) -> None:
        self._ends: dict[Symbol, tuple[Size, Size]] = {}

    def add(self, low: Size, high: Size) -> Size:
        """A new unknown, which may be either end."""
        if low == high:
            return low
        symbol = Symbol(-1 - len(self._ends), "unknown")  # the graph's own symbols count up from 0
        self._ends[symbol] = low, high
        return symbol.size

    def unknowns(self, number: Size) -> list[Symbol]:
        return sorted(sizes.symbols(number).intersection(self._ends), key=lambda symbol: symbol.index)

    def least(self, number: Size) -> Size | None:
        """A size that the number never falls below, if one is evident."""
        for symbol in self.unknowns(number):
            factor, rest = split_linear(number, symbol)
            low, high = self._ends[symbol]
            if self.unknowns(factor):
                return None
            if sizes.lower_bound(factor) >= 0:
                number = factor * low + rest
            elif sizes.lower_bound(-factor) >= 0:
                number = factor * high + rest
            else:
                return None
        return number

    def never_negative(self, number: Size) -> bool:
        least = self.least(number)
        return least is not None and sizes.lower_bound(least) >= 0

    def within(self, number: Size, extent: Size) -> bool:
        return self.never_negative(number) and self.never_negative(extent - 1 - number)

    def fits(self, number: Size, dtype: str) -> bool:
        low, negated_high = self.least(number), self.least(-number)
        if low is None or negated_high is None:
            return False
        ends = [sizes.evaluate(end, lambda symbol: _LARGE_EXTENT) for end in (low, -negated_high)]
        return all(np.iinfo(dtype).min <= end <= np.iinfo(dtype).max for end in ends)

    def assume_not_negative(self, number: Size) -> None:
        """Narrows a range, where the number is one unknown, or its negative, plus a size."""
        if len(unknowns := self.unknowns(number)) != 1:
            return
        factor, rest = split_linear(number, unknowns[0])
        low, high = self._ends[unknowns[0]]
        if factor == 1 and not self.never_negative(low + rest):
            self._ends[unknowns[0]] = -rest, high
        elif factor == -1 and not self.never_negative(rest - high):
            self._ends[unknowns[0]] = low, rest
