"""What a level does once, at load: it packs the weights that are stored in another form, and fills its buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from compiler.ir import sizes
from compiler.kernels.gemm.packing import Pack
from compiler.lowering.memory_plan import aligned
from compiler.lowering.program import Buffer, Call, Program, View


def _as_bytes(matrix: np.ndarray) -> list[np.ndarray] | None:
    """int16 weights as int8 and an offset for each column, where they came from bytes."""
    if matrix.dtype != np.int16 or not matrix.size:
        return None
    low = matrix.min(axis=-2, keepdims=True).astype(np.int32)
    high = matrix.max(axis=-2, keepdims=True).astype(np.int32)
    if (high - low).max() > 255:
        return None
    offsets = np.clip(0, high - 127, low + 128).astype(np.int16)
    return [(matrix - offsets).astype(np.int8), offsets]


def _packing_call(buffer: Buffer, shared: bool) -> Call | None:
    matrix = buffer.data
    if matrix is None or buffer.packing is None:
        return None
    narrow = _as_bytes(matrix)
    if not narrow and not shared:
        return None
    extents = np.array([math.prod(matrix.shape[:-2]), *matrix.shape[-2:]], np.int64)
    arguments = [*map(View.constant, (extents, *(narrow or [matrix]))), View.of(buffer)]
    return Call(Pack(buffer.packing, matrix.itemsize, widens=bool(narrow)), arguments, ())


def pack_at_load(programs: Sequence[Program], shared: bool) -> None:
    """Weights are stored as plain matrices where they are `shared` by levels, or where a kernel reads them wider."""
    calls: dict[Buffer, Call] = {}
    for program in programs:
        buffers = program.buffers()
        for buffer in buffers:
            if call := _packing_call(buffer, shared):
                calls[buffer] = call
                buffer.data = buffer.packing = None
                buffer.prepared = True
        program.preparation[:0] = [calls[buffer] for buffer in buffers if buffer in calls]


@dataclass
class Preparation:
    calls: list[Call] = field(default_factory=list)
    offsets: dict[Buffer, int] = field(default_factory=dict)
    bytes: int = 0


def plan_preparation(programs: Sequence[Program], stored: Mapping[Buffer, int]) -> Preparation:
    """The entries share one region. Calls that do the same to the same weights are made once."""
    plan = Preparation()
    made: dict[object, int] = {}
    for call in (call for program in programs for call in program.preparation):
        *operands, output = call.arguments
        sources = tuple((stored.get(view.buffer), plan.offsets.get(view.buffer), view.offset) for view in operands)
        if (call.kernel, sources) not in made:
            made[call.kernel, sources] = plan.bytes
            plan.calls.append(call)
            plan.bytes += aligned(sizes.estimate(output.buffer.bytes))
        plan.offsets[output.buffer] = made[call.kernel, sources]
    return plan
