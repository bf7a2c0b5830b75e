"""The operators of `own_operators.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.importer.blocks import write_loop
from compiler.importer.markers import write_forest, write_require
from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.ir.forest import Forest
from compiler.onnx_tools.own_operators import COUPLING_ERROR, COUPLING_TURNS


def couple(node: OnnxNode, q: Tensor) -> Tensor:
    """Rows that have converged wait for the rest, unchanged, so no row's answer depends on another's."""
    o, (rows, classes, _), dtype = node.ops, node.context.shape(q), node.context.dtype(q)
    assert isinstance(classes, int)

    def improve(_: Tensor, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        qp = o.ReduceSum(o.Mul(q, o.Unsqueeze(state[1], [1])), [2], keepdims=0)
        pqp = o.ReduceSum(o.Mul(state[1], qp), [1])
        active = o.GreaterOrEqual(o.ReduceMax(o.Abs(o.Sub(qp, pqp)), [1]), COUPLING_ERROR / classes)

        def one_class(t: Tensor, inner: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            p, qp = inner
            line, at = o.Gather(q, t, axis=1), o.Reshape(t, [1])
            change = o.Div(o.Sub(o.ReduceSum(o.Mul(p, qp), [1]), o.Gather(qp, at, axis=1)), o.Gather(line, at, axis=1))
            change = o.Where(active, change, np.zeros((), dtype))
            moved = [o.Where(o.Equal(np.arange(classes), t), o.Add(p, change), p), o.Add(qp, o.Mul(change, line))]
            return [o.Div(x, o.Add(change, 1.0)) for x in moved], []

        (p, _), _ = write_loop(node, classes, [state[1], qp], one_class)
        return [o.Greater(o.ReduceSum(o.cast(active, dtype), keepdims=0), 0.0), p], []

    start = [np.array(True), o.Expand(np.array(1 / classes, dtype), [rows, classes])]
    return write_loop(node, max(COUPLING_TURNS, classes), start, improve, conditional=True, settles=True)[0][1]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Forest": lambda node: write_forest(node, node.inputs[0], Forest(*map(np.asarray, node.inputs[1:]))),
    "Require": lambda node: write_require(node, *node.inputs),
    "Couple": lambda node: couple(node, node.inputs[0]),
}
