"""A model as a list of nodes in running order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from compiler.artifact.metadata import Signature
from compiler.artifact.signature import TensorSpec
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.formula import Formula
from compiler.ir.narrow import NarrowWeights
from compiler.ir.packing import Packing
from compiler.ir.sizes import Shape, SizeRule, Symbol


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: str
    content: np.ndarray | NarrowWeights | None = field(default=None, repr=False)  # of a constant
    packing: Packing | None = None  # where the value is `content` in the order of a product's panels

    @staticmethod
    def constant(content: np.ndarray | NarrowWeights) -> Value:
        return Value(content.shape, str(content.dtype), content)

    @property
    def is_constant(self) -> bool:
        return self.content is not None

    @property
    def data(self) -> np.ndarray:
        """A constant's elements. Narrow weights are widened at each call."""
        assert self.content is not None
        return self.content.widened() if isinstance(self.content, NarrowWeights) else self.content

    def read(self) -> Formula:
        if self.is_constant and sizes.product(self.shape) == 1:
            return f.const(self.data.item(), self.dtype)
        return f.make("read", self.dtype, value=self)


@dataclass(eq=False)
class Node:
    op: ops.Op
    inputs: list[Value]
    outputs: list[Value]
    layers: tuple[str, ...]  # the source model's names for what this node computes
    formula: Formula | None = None  # a Map's whole work; for other operators, the epilogue
    term: Formula | None = None  # what a Reduce combines, or Attention's scores
    body: Graph | None = None  # of a Loop, If, Arm or Chain

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def operands(self) -> list[Value]:
        """Every value that the node uses, once each."""
        read = [value for formula in (self.term, self.formula) if formula for value in formula.tensors()]
        return list(dict.fromkeys([*self.inputs, *read]))

    def is_depthwise(self) -> bool:
        if not isinstance(self.op, ops.Conv):
            return False
        filters, depth, *_ = self.inputs[1].shape
        return depth == 1 and filters == self.op.groups > 1

    def formula_parts(self) -> list[Formula]:
        return [part for formula in (self.term, self.formula) if formula for part in formula.parts()]

    def rewrite_formulas(self, change: Callable[[Formula], Formula]) -> None:
        self.formula = self.formula and self.formula.rewrite(change)
        self.term = self.term and self.term.rewrite(change)

    def symbols(self) -> set[Symbol]:
        """Those that it or its body uses."""
        extents = [extent for value in (*self.operands(), *self.outputs) for extent in value.shape]
        extents += [part.value for part in self.formula_parts() if part.op == "size"]
        match self.op:
            case ops.Reduce(extents=more) | ops.Slice(starts=more):
                extents += more
            case ops.Loop(turns=turns):
                extents.append(turns)
        inner = [node.symbols() for node in self.body.nodes] if self.body else []
        return set().union(*map(sizes.symbols, extents), *inner)

    def symbols_set(self) -> tuple[Symbol, ...]:
        if isinstance(self.op, ops.ReadSize):
            return (self.op.symbol,)
        return self.op.own if isinstance(self.op, ops.If | ops.Loop) else ()


@dataclass
class Graph:
    inputs: dict[str, Value]
    outputs: list[tuple[str, Value]]  # a list, since a model may return one value twice
    symbols: list[Symbol]
    nodes: list[Node]
    operators: dict[str, str] = field(default_factory=dict)  # each source layer's kind
    size_rules: Sequence[SizeRule] = ()
    squeezed_axes: Mapping[str, list[int]] = field(default_factory=dict)  # that callers do not see when they are 1

    def walk(self) -> Iterator[Node]:
        """Every node, with those of bodies before their owner."""
        for node in self.nodes:
            yield from node.body.walk() if node.body else ()
            yield node

    def copy(self, copies: dict[Value, Value] | None = None) -> Graph:
        """Returns a graph that passes can change without changing this one. The two share their constants."""
        known = {} if copies is None else copies

        def own(value: Value) -> Value:
            return value if value.is_constant else known.setdefault(value, replace(value))

        def own_reads(part: Formula) -> Formula:
            return f.make(part.op, part.dtype, part.args, own(part.value)) if part.op in f.TENSOR_OPS else part

        nodes = [
            replace(node, inputs=list(map(own, node.inputs)), outputs=list(map(own, node.outputs)))
            for node in self.nodes
        ]
        for node in nodes:
            node.rewrite_formulas(own_reads)
            node.body = node.body and node.body.copy(known)
        inputs = {name: own(value) for name, value in self.inputs.items()}
        return replace(self, inputs=inputs, outputs=[(name, own(value)) for name, value in self.outputs], nodes=nodes)

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def users(self) -> defaultdict[Value, set[Node | None]]:
        """None stands for the caller."""
        users: defaultdict[Value, set[Node | None]] = defaultdict(set)
        for node in self.nodes:
            for value in node.operands():
                users[value].add(node)
        for _, value in self.outputs:
            users[value].add(None)
        return users

    def signature(self, details: Mapping[str, Mapping[str, Any]]) -> Signature:
        """The inputs and outputs, as compiled.meta lists them."""

        def describe(name: str, value: Value) -> dict[str, Any]:
            shape = tuple(extent if isinstance(extent, int) else str(extent) for extent in value.shape)
            return TensorSpec(name, value.dtype, shape).to_json() | dict(details.get(name, {}))

        squeezed = {name: {"squeezed_axes": axes} for name, axes in self.squeezed_axes.items()}
        return {
            "Inputs": [describe(*item) for item in self.inputs.items()],
            "Outputs": [describe(name, value) | squeezed.get(name, {}) for name, value in self.outputs],
        }

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def show(value: Value) -> str:
            mark = "$" if value.is_constant else "%"
            return f"{mark}{numbers.setdefault(value, len(numbers))}:{value.dtype}[{','.join(map(str, value.shape))}]"

        lines = [f"input {name!r} {show(value)}" for name, value in self.inputs.items()]
        for node in self.nodes:
            steps = [part.op for part in node.formula_parts()]
            operands, outputs = ", ".join(map(show, node.operands())), ", ".join(map(show, node.outputs))
            lines.append(f"{outputs} = {node.op} ({operands}) {{{' '.join(steps)}}}  # {node.layers}")
            lines += [f"    {line}" for line in str(node.body or "").splitlines()]
        return "\n".join([*lines, *(f"output {name!r} {show(value)}" for name, value in self.outputs), ""])
