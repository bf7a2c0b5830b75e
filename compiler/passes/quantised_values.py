"""Recognises the values that a formula has rounded to integers, and makes their nodes store those integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.passes.choose_winograd import MAX_STEP
from compiler.passes.fuse_formulas import reads_only_in_place
from compiler.passes.simplify_requantising import is_exact_cast

_BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class Quantised:
    """A value of `(stored - zero) * scale * row_scale + row_offset`."""

    stored: Formula  # of 8 or 16 bits
    zero: Formula  # an int32 that is the same for every element
    scale: float | None  # None where the value is an int32
    row_scale: Value | None = None  # these were found at run time
    row_offset: Value | None = None

    @property
    def largest(self) -> int:
        """No step is further from the zero."""
        return MAX_STEP if self.stored.dtype in _BYTES else int(min(_bound(self.stored), 2**15))

    def shift(self, dtype: str) -> Formula:
        """What is added to the stored numbers to hold them in that type."""
        if dtype == "int16":
            return _plus(f.const(0, "int32"), self.zero, -1)
        return f.const(int(np.iinfo(dtype).min) - int(np.iinfo(self.stored.dtype).min), "int32")

    def new_zero(self, dtype: str) -> Formula:
        return f.const(0, "int32") if dtype == "int16" else _plus(self.zero, self.shift(dtype))

    def restored(self, steps: Formula, dtype: str) -> Formula:
        """The value, from its steps in the type that `shift` led to."""
        value = _plus(f.cast(steps, dtype), self.new_zero(steps.dtype), -1)
        value = value * self.scale if self.scale else value
        value = value * self.row_scale.read() if self.row_scale else value
        return value + self.row_offset.read() if self.row_offset else value


def _bound(x: Formula) -> float:
    """On the size of a number that has been clipped, and perhaps rounded and clipped again."""
    if x.op == "minimum" and x.args[0].op == "maximum" and x.args[1].op == x.args[0].args[1].op == "const":
        low, high = x.args[0].args[1].value, x.args[1].value
        inner = _bound(x.args[0].args[0]) if low <= 0 <= high else np.inf
        return float(min(max(abs(low), abs(high)), inner))
    keeps = x.op in ("add", "divide") and x.args[1] is f.const(x.op == "divide", x.dtype)
    return float(np.ceil(_bound(x.args[0]))) if keeps or x.op in ("cast", "round") else np.inf


def _plus(x: Formula, y: Formula, sign: int = 1) -> Formula:
    if y.op == "const" and (y.value == 0 or x.op == "const"):
        return f.const(x.value + sign * y.value, x.dtype) if y.value else x
    y = f.const(y.value, x.dtype) if y.op == "const" else f.cast(y, x.dtype)
    return x + y if sign > 0 else x - y


def _steps_of(formula: Formula) -> Formula | None:
    return formula.args[0] if formula.op == "cast" and formula.args[0].dtype in (*_BYTES, "int16") else None


def _is_uniform(formula: Formula) -> bool:
    return formula.is_pointwise() and all(set(value.shape) <= {1} for value in formula.tensors())


def _without_read(x: Formula, op: str) -> tuple[Formula, Value | None]:
    """Takes off a last step whose other operand is a tensor of floats that the model computes."""
    is_computed = x.op == op and x.dtype == "float32" and x.args[1].op == "read" and not x.args[1].value.is_constant
    return (x.args[0], x.args[1].value) if is_computed else (x, None)


class QuantisedValues:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers()
        self.narrowed: dict[Value, Value] = {}
        self._found: dict[Value, Quantised | None] = {}
        self._following: dict[Node, Node] = {}
        self._restored: dict[Value, Formula] = {}

    def _zero(self, zero: Formula, dtype: str) -> Formula | None:
        limits = np.iinfo(dtype)
        if zero.op == "const":
            allowed = range(limits.min, limits.max + 1) if dtype in _BYTES else [0]
            return f.const(zero.value, "int32") if zero.value in allowed else None
        maker = self.producers.get(zero.value) if zero.op == "read" else None
        made = _steps_of(maker.formula if maker and maker.formula else zero)
        of_bytes = made is not None and made.dtype == dtype and all(part.op != "result" for part in zero.parts())
        return f.cast(zero, "int32") if of_bytes and dtype in _BYTES and _is_uniform(zero) else None

    def _match(self, x: Formula) -> Quantised | None:
        x, row_offset = _without_read(x, "add")
        x, row_scale = _without_read(x, "multiply")
        if row_offset and not row_scale:
            return None
        scale = 1.0 if row_scale else None
        zero = f.const(0, "int32")
        if x.dtype == "float32" and x.op == "multiply" and x.args[1].op == "const" and 1e-30 < x.args[1].value < 1e30:
            x, scale = x.args[0], x.args[1].value
        elif x.dtype != "int32" and not row_scale:
            return None
        if x.op == "subtract":
            x, zero = x.args
        if (stored := _steps_of(x)) is None or (checked := self._zero(zero, stored.dtype)) is None:
            return None
        return Quantised(stored, checked, scale, row_scale, row_offset)

    def origin(self, value: Value) -> Value:
        """What it is a view of."""
        while (node := self.producers.get(value)) and isinstance(node.op, ops.Transpose | ops.Reshape):
            value = node.inputs[0]
        return value

    def find(self, value: Value) -> Quantised | None:
        origin = self.origin(value)
        if origin not in self.narrowed:  # until then, a rewrite of its node may change the formula
            node = self.producers.get(origin)
            self._found[origin] = self._match(node.formula) if node and node.formula else None
        found = self._found[origin]
        return None if found and found.row_scale and origin is not value else found  # a view moves the rows

    def type_of(self, value: Value) -> str | None:
        """That in which it is stored, once that has been settled."""
        narrow = self.narrowed.get(self.origin(value))
        return narrow.dtype if narrow else None

    def narrow(self, value: Value, x: Quantised, dtype: str) -> Value:
        """The value's steps. Its maker now stores those, and the old value is worked out from them."""
        if value in self.narrowed:
            return self.narrowed[value]
        node = self.producers[value]
        narrow = Value(value.shape, dtype)
        if isinstance(node.op, ops.Transpose | ops.Reshape):
            new = Node(node.op, [self.narrow(node.inputs[0], x, dtype)], [narrow], node.layers)
        else:
            steps = x.stored.args[0] if is_exact_cast(x.stored) else f.cast(x.stored, "int32")
            node.formula = f.cast(_plus(steps, x.shift(dtype)), dtype)
            node.outputs = [narrow]
            self._restored[value] = x.restored(narrow.read(), value.dtype)
            new = Node(ops.Map(), [], [value], node.layers, self._restored[value])
        self._following[node] = new
        self.narrowed[value] = narrow
        return narrow

    def finish(self) -> None:
        """Formulas that read an old value work it out themselves, so it is seldom stored."""
        self.graph.nodes = [new for node in self.graph.nodes for new in (node, self._following.get(node)) if new]
        for node in self.graph.nodes:
            node.formula = node.formula and self._reading_steps(node.formula)
            node.term = node.term and self._reading_steps(node.term)

    def _reading_steps(self, formula: Formula) -> Formula:
        for value in formula.tensors():
            if value in self._restored and reads_only_in_place(formula, value):
                formula = formula.substitute(value.read(), self._restored[value])
        return formula
