"""Finds which branches the source graph takes on given inputs.

Every subgraph gets one more output, which counts the branches taken inside it and is handed up to the top.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from compiler.artifact.samples import Inputs
from compiler.ir import ops
from compiler.ir.graph import Graph
from compiler.onnx_tools.graphs import layer_name, subgraphs
from compiler.system.blame import raise_if_ours
from compiler.verify.noise import inlined, open_graph

_ARMS = ("then_branch", "else_branch")


class Branch(NamedTuple):
    layer: str
    arm: str  # one of _ARMS

    def __str__(self) -> str:
        return f"the {self.arm.replace('_', ' ')} of {self.layer!r}"


def _compiled_branches(graph: Graph) -> Iterator[Branch]:
    """Those that the artifact can run. One whose condition was known while compiling is not among them."""
    for node in graph.walk():
        if isinstance(node.op, ops.If) and node.body:
            for name, arm in zip(_ARMS, node.body.nodes, strict=False):
                if not any(isinstance(inner.op, ops.Fail) for inner in (arm.body.nodes if arm.body else ())):
                    yield from (Branch(layer, name) for layer in node.layers)


def _conditionals(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        if node.op_type == "If":
            yield layer_name(node)
        for inner in subgraphs(node):
            yield from _conditionals(inner)


def compared_sizes(graph: Graph) -> list[int]:
    """The constants in conditions that depend on a free size."""
    nodes = list(graph.walk())
    conditions = {node.inputs[0] for node in nodes if isinstance(node.op, ops.If)}
    formulas = [node.formula_parts() for node in nodes if conditions.intersection(node.outputs)]
    on_sizes = [parts for parts in formulas if any(part.op == "size" for part in parts)]
    return sorted({part.value for parts in on_sizes for part in parts if part.op == "const" and "int" in part.dtype})


class _Counter:
    """Adds the counting outputs to a graph."""

    def __init__(self, branches: list[Branch]) -> None:
        self.branches = branches
        self.made = 0

    def _new_value(self) -> onnx.ValueInfoProto:
        self.made += 1
        return helper.make_tensor_value_info(f"neo_branches/{self.made}", TensorProto.FLOAT, [len(self.branches)])

    def _constant(self, branch: Branch | None) -> onnx.NodeProto:
        flags = np.array([branch == other for other in self.branches], np.float32)
        return helper.make_node("Constant", [], [self._new_value().name], value=numpy_helper.from_array(flags))

    def _count_in_loop(self, node: onnx.NodeProto, counts: str, zeros: str) -> None:
        """The counts become the loop's last state."""
        (body,) = subgraphs(node)
        scanned = next((attribute.i for attribute in node.attribute if attribute.name == "num_scan_inputs"), 0)
        position = len(node.input) - scanned
        is_loop = node.op_type == "Loop"  # whose first inputs are its turns and its condition
        states = position - 2 * is_loop
        before = self._new_value()
        body.input.insert(position, before)
        body.output.insert(states + is_loop, self.count(body, None, before.name))
        node.input.insert(position, zeros)
        node.output.insert(states, counts)

    def count(self, graph: onnx.GraphProto, branch: Branch | None, *more: str) -> onnx.ValueInfoProto:
        own = self._constant(branch)
        zeros = self._constant(None)
        terms = [own.output[0], *more]
        for node in graph.node:
            if node.op_type == "If":
                terms.append(self._new_value().name)
                for attribute in node.attribute:
                    attribute.g.output.append(self.count(attribute.g, Branch(layer_name(node), attribute.name)))
                node.output.append(terms[-1])
            elif any(any(_conditionals(inner)) for inner in subgraphs(node)):
                terms.append(self._new_value().name)
                self._count_in_loop(node, terms[-1], zeros.output[0])
            node.name = ""  # a converted layer's nodes share its name, which ONNX Runtime forbids
        total = self._new_value()
        graph.node.insert(0, zeros)
        graph.node.extend([own, helper.make_node("Sum", terms, [total.name])])
        return total


class Branches:
    def __init__(self, model: onnx.ModelProto, folder: Path, graph: Graph) -> None:
        self.model = inlined(model)
        self.folder = folder
        layers = set(_conditionals(self.model.graph))  # the importer's own conditionals are not the model's
        self.all = [branch for branch in dict.fromkeys(_compiled_branches(graph)) if branch.layer in layers]

    @cached_property
    def _session(self) -> Any:
        counting = onnx.ModelProto.FromString(self.model.SerializeToString())
        counting.graph.output.append(_Counter(self.all).count(counting.graph, None))
        return open_graph(counting, self.folder)

    def taken(self, inputs: Inputs) -> frozenset[Branch]:
        if not self.all:
            return frozenset()
        try:
            counts = self._session.run(None, inputs)[-1]
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_ours(error)
            return frozenset()  # so these branches are reported as unchecked
        return frozenset(branch for branch, count in zip(self.all, counts, strict=True) if count)
