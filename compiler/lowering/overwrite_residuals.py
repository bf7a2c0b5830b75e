"""Lets a product write over a residual that nothing needs afterwards, so that its output is already in cache.

This is the one overlap of an input and an output that a kernel allows: each element is read before it is written.
"""

from __future__ import annotations

from dataclasses import replace

from compiler.kernels.gemm.product import Product
from compiler.lowering.program import Buffer, Call, Program, views_of, walk


def _residual(call: Call) -> Buffer | None:
    if not isinstance(call.kernel, Product) or not call.kernel.store.value.formula.is_pointwise():
        return None
    *operands, output = call.arguments[-len(call.kernel.store.tensors) :]
    for view in operands:
        alike = (view.layout, view.offset, view.buffer.bytes) == (output.layout, output.offset, output.buffer.bytes)
        if alike and view.buffer.in_arena and sum(other.buffer is view.buffer for other in call.arguments) == 1:
            return view.buffer
    return None


def overwrite_residuals(program: Program) -> None:
    """Only between buffers that plain calls alone use, outside any loop or branch."""
    calls = [statement for statement in program.body if isinstance(statement, Call)]
    plain = set(map(id, calls))
    pinned = {
        view.buffer for statement in walk(program.body) if id(statement) not in plain for view in views_of(statement)
    }
    pinned |= {view.buffer for _, view in program.outputs}
    last = {view.buffer: call for call in calls for view in call.arguments}
    first = {view.buffer: call for call in reversed(calls) for view in call.arguments}
    homes: dict[Buffer, Buffer] = {}
    for call in calls:
        residual, output = _residual(call), call.arguments[-1].buffer
        if residual and last[residual] is call is first[output] and pinned.isdisjoint((residual, output)):
            homes[output] = homes.get(residual, residual)
    for call in calls:
        call.arguments = [replace(view, buffer=homes.get(view.buffer, view.buffer)) for view in call.arguments]
