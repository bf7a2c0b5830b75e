"""Where a reader rounds a product's result to bytes, has the product do it, and store those.

    s = Conv(x);  y = Conv(h) then result + float(uint8(s / a)) * a
        ->    s = Conv(x) then uint8(result / a);  y = Conv(h) then result + float(s) * a

Fusion leaves the first form, since only one of two summed products can take the formula.
"""

from __future__ import annotations

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value


def _rounding_of(formula: Formula, value: Value) -> Formula | None:
    """The first part that makes bytes of the value, from nothing else but constants."""
    for part in formula.parts():
        if part.op == "cast" and part.dtype in ("int8", "uint8") and part.is_pointwise():
            computed = [tensor for tensor in part.tensors() if not tensor.is_constant]
            if computed == [value] and all(inner.op != "result" for inner in part.parts()):
                return part
    return None


def _move_rounding(source: Node, reader: Node) -> None:
    value = source.output
    rounding = _rounding_of(reader.formula, value) if reader.formula else None
    if not reader.formula or not rounding or value in reader.inputs or value.shape != reader.output.shape:
        return
    steps = Value(value.shape, rounding.dtype)
    rest = reader.formula.substitute(rounding, steps.read())
    if value not in rest.tensors() and not reader.term:
        reader.formula = rest
        source.formula = rounding.substitute(value.read(), f.result(value.dtype))
        source.outputs = [steps]


def round_at_source(graph: Graph) -> None:
    users = graph.users()
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv | ops.MatMul) and not node.formula and len(users[node.output]) == 1:
            (reader,) = users[node.output]
            if reader:
                _move_rounding(node, reader)
