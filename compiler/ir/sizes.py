"""Sizes: plain integers, or polynomials over dimensions that are known only at run time.

The form is canonical, so `==` compares two sizes and a kernel's description can be a dictionary key.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

LARGEST = 1 << 48  # a size that is read from data is held within this, either side of 0
SEED = "random seed"  # the name of the symbol that the runtime sets for a model that draws noise
ASSUMED_EXTENT = 64  # what cost models take an unknown dimension to be


@dataclass(frozen=True)
class Symbol:
    """A run-time size. `index` is its place in the driver's table; `name` is only ever shown."""

    index: int
    name: str
    least: int = 1
    typical: int = ASSUMED_EXTENT

    @property
    def size(self) -> Symbolic:
        return Symbolic((((self,), 1),))


@dataclass(frozen=True)
class Opaque:
    """floordiv, min or max of two sizes, where it does not reduce to a polynomial."""

    function: str
    left: Size
    right: Size


Monomial: TypeAlias = tuple[Symbol | Opaque, ...]


@dataclass(frozen=True)
class Symbolic:
    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _collect((a + b, i * j) for a, i in self.terms for b, j in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __str__(self) -> str:
        def grouped(part: object) -> str:
            return f"({part})" if any(sign in str(part) for sign in ("+", " - ", "*", "//")) else str(part)

        functions = {
            "add": lambda a, b: f"{a} + {b}".replace(" + -", " - "),
            "mul": lambda a, b: f"{grouped(a) if '//' in str(a) else a}*{grouped(b)}",
            "floordiv": lambda a, b: f"{grouped(a)}//{grouped(b)}",
            "min": "min({}, {})".format,
            "max": "max({}, {})".format,
        }
        return str(translate(self, lambda symbol: symbol.name, functions))


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), int(size)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        totals[tuple(sorted(monomial, key=repr))] += factor
    kept = [(monomial, factor) for monomial, factor in totals.items() if factor]
    if not any(monomial for monomial, _ in kept):
        return totals[()]
    # Highest degree first, which long division relies on.
    return Symbolic(tuple(sorted(kept, key=lambda term: (-len(term[0]), [repr(atom) for atom in term[0]]))))


def _opaque(function: str, left: Size, right: Size) -> Symbolic:
    return Symbolic((((Opaque(function, left, right),), 1),))


def _exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    lead, lead_factor = _terms(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, factor = _terms(dividend)[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        step = _collect([(tuple((Counter(monomial) - Counter(lead)).elements()), factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _floordiv(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if (quotient := _exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Symbolic):
        return _opaque("floordiv", dividend, divisor)
    whole = _collect((monomial, factor // divisor) for monomial, factor in _terms(dividend))
    rest = dividend - whole * divisor
    match _terms(rest):
        # Nested quotients become one, or the sizes in a deep network would double in length at each stride.
        case [((Opaque("floordiv", inner, int(first)),), 1), *others] if min(first, divisor) > 0:
            if isinstance(offset := _collect(others), int):
                return whole + (inner + offset * first) // (first * divisor)
    return whole + (_opaque("floordiv", rest, divisor) if isinstance(rest, Symbolic) else 0)


def lower_bound(size: Size) -> float:
    """A number that `size` never falls below; minus infinity where none is evident."""
    total = 0.0
    for monomial, factor in _terms(size):
        bounds = [_atom_bound(atom) for atom in monomial]
        if bounds and (factor < 0 or min(bounds) < 0):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def _atom_bound(atom: Symbol | Opaque) -> float:
    if isinstance(atom, Symbol):
        return atom.least
    left, right = lower_bound(atom.left), lower_bound(atom.right)
    if atom.function != "floordiv":
        return min(left, right) if atom.function == "min" else max(left, right)
    if left < 0 or right < 0:
        return -math.inf
    return left // right if isinstance(atom.right, int) else 0


def is_never_negative(size: Size) -> bool:
    """Sees more than `lower_bound` does, such as that `4 * ceildiv(n, 4) - n` is not."""
    if lower_bound(size) >= 0:
        return True
    for monomial, factor in _terms(size):
        match monomial:
            case [Opaque("floordiv", dividend, int(divisor))] if divisor > 0:
                rest = size - Symbolic(((monomial, factor),))
                worst = factor * (dividend - (divisor - 1) if factor > 0 else dividend)
                # A whole number that is above -1 is not negative.
                return is_never_negative(rest * divisor + worst + divisor - 1)
    return False


def minimum(a: Size, b: Size) -> Size:
    if is_never_negative(b - a):
        return a
    return b if is_never_negative(a - b) else _opaque("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    if is_never_negative(a - b):
        return a
    return b if is_never_negative(b - a) else _opaque("max", a, b)


def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def translate(size: Size, symbol: Callable[[Symbol], Any], functions: Mapping[str, Callable[[Any, Any], Any]]) -> Any:
    """Rebuild `size` in another language. `functions` has add, mul, floordiv, min and max; integers pass as such."""

    def atom(part: Symbol | Opaque) -> Any:
        if isinstance(part, Symbol):
            return symbol(part)
        return functions[part.function](*(translate(side, symbol, functions) for side in (part.left, part.right)))

    total = None
    for monomial, factor in _terms(size):
        term, *rest = ([factor] if factor != 1 or not monomial else []) + [atom(part) for part in monomial]
        for part in rest:
            term = functions["mul"](term, part)
        total = term if total is None else functions["add"](total, term)
    return total


def _quotient(dividend: Any, divisor: Any) -> Any:
    """A size divided by 0 is 0, here and in generated code. It happens only in the shape of an empty tensor."""
    return dividend // divisor if divisor != 0 else 0


_ARITHMETIC = {"add": operator.add, "mul": operator.mul, "floordiv": _quotient}


def evaluate(size: Size, value_of: Callable[[Symbol], int]) -> int:
    return int(translate(size, value_of, {**_ARITHMETIC, "min": min, "max": max}))


def substitute(size: Size, value_of: Callable[[Symbol], Size]) -> Size:
    return translate(size, value_of, {**_ARITHMETIC, "min": minimum, "max": maximum})


def estimate(size: Size) -> int:
    """A stand-in for `size`, for choices that affect only speed."""
    return max(1, evaluate(size, lambda symbol: symbol.typical))


def symbols(size: Size) -> frozenset[Symbol]:
    found: set[Symbol] = set()
    for monomial, _ in _terms(size):
        for atom in monomial:
            found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
    return frozenset(found)


@dataclass(frozen=True)
class SizeRule:
    """`left` must equal `right` or, if not `equal`, be at least `right`. Its symbols count only by their names."""

    left: Size
    right: Size
    equal: bool
    reason: str

    @property
    def always_holds(self) -> bool:
        return self.left == self.right or (not self.equal and is_never_negative(self.left - self.right))

    def holds(self, chosen: Mapping[str, int]) -> bool:
        left, right = (evaluate(side, lambda symbol: chosen[symbol.name]) for side in (self.left, self.right))
        return left == right if self.equal else left >= right
