"""Sizes to and from TVM's expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from compiler.ir import sizes
from compiler.ir.sizes import Shape, Size, Symbol

USUAL_BATCH = 2
USUAL_SIDES = {2: 128, 3: 128, 4: 224}  # by the rank of the input


class UnknownSizeError(ValueError):
    """A size depends on data, or is in a form that the driver cannot compute."""


def _int64(x: Any) -> Any:
    return tirx.const(x, "int64") if isinstance(x, int) else x


_TO_TVM = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: tirx.floordiv(_int64(a), _int64(b)),
    "min": lambda a, b: tirx.Min(_int64(a), _int64(b)),
    "max": lambda a, b: tirx.Max(_int64(a), _int64(b)),
}
_FROM_TVM: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: sizes.minimum,
    tirx.Max: sizes.maximum,
}


class SizeTable:
    """TVM copies variables when it makes a function, so they are matched to symbols by name."""

    def __init__(self, names: Sequence[str], leasts: Sequence[int]) -> None:
        self.given = len(names)  # how many of the symbols come from the inputs' shapes
        self.symbols: list[Symbol] = []
        self._variables: list[Any] = []
        self._by_name: dict[str, Symbol] = {}
        for name, least in zip(names, leasts, strict=True):
            self._add(name, least)

    def _add(self, name: str, least: int) -> Symbol:
        self.symbols.append(symbol := Symbol(len(self.symbols), name, least))
        self._variables.append(tirx.Var(f"free_size_{symbol.index}", "int64"))
        self._by_name[self._variables[-1].name] = symbol
        return symbol

    def add(self, stem: str, least: int = 0) -> Symbol:
        """A size that the driver sets while it runs."""
        return self._add(f"{stem}_{len(self.symbols)}", least)

    def seed(self) -> Symbol:
        return next((symbol for symbol in self.symbols if symbol.name == sizes.SEED), None) or self._add(sizes.SEED, 0)

    def is_given(self, extent: Size) -> bool:
        """Whether it is an input's free dimension, as it stands."""
        return any(extent == symbol.size for symbol in self.symbols[: self.given])

    def expect(self, inputs: Iterable[Any]) -> None:
        """Tunes for a small batch of usual images or sentences, where the inputs look like those."""
        for tensor in inputs:
            shape, of_integers = self.shape_of(tensor), "int" in str(tensor.ty.dtype)
            for axis, extent in enumerate(shape if len(shape) > 2 - of_integers else ()):
                for symbol in sizes.symbols(extent):
                    usual = replace(
                        symbol, typical=USUAL_BATCH if axis == 0 else USUAL_SIDES.get(len(shape), symbol.typical)
                    )
                    self.symbols[symbol.index] = self._by_name[self._variables[symbol.index].name] = usual

    def to_tvm(self, size: Size) -> Any:
        return _int64(sizes.translate(size, lambda symbol: self._variables[symbol.index], _TO_TVM))

    def shape_to_tvm(self, shape: Iterable[Size]) -> list[Any]:
        return [self.to_tvm(size) for size in shape]

    def from_tvm(self, expr: Any) -> Size:
        if isinstance(expr, int | tirx.IntImm):
            return int(expr)
        if isinstance(expr, tvm.ir.Var) and expr.name in self._by_name:
            return self._by_name[expr.name].size
        if isinstance(expr, tirx.Cast) and str(expr.ty).startswith("int"):
            return self.from_tvm(expr.value)
        if type(expr) in _FROM_TVM:
            return _FROM_TVM[type(expr)](self.from_tvm(expr.a), self.from_tvm(expr.b))
        raise UnknownSizeError("a size cannot be worked out from the inputs' shapes")

    def shape_of(self, tensor: Any) -> Shape:
        """Of a Relax expression."""
        shape = getattr(getattr(tensor.ty, "shape", None), "values", None)
        if shape is None:
            raise UnknownSizeError("a shape cannot be worked out from the inputs' shapes")
        return tuple(map(self.from_tvm, shape))
