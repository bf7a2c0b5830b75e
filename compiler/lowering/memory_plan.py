"""Places the arena's buffers, so that those not alive together share memory.

The arena is a list of regions. The first is sized from the inputs' dimensions; a buffer that depends on
a size set while running goes in a region that is reserved whenever that size is set. Within a region, buffers of fixed
size get offsets, and the others share slots, each as large as its largest tenant.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from compiler.ir import sizes
from compiler.ir.sizes import Symbol
from compiler.lowering.program import Block, Buffer, Loop, Program, ReadSize, SetSize, View, blocks_of, views_of, walk

ALIGNMENT = 64
Lifetime = tuple[int, int]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass
class Region:
    after: Symbol | None  # reserved when this size is set; None, at the start
    fixed_bytes: int = 0
    offsets: dict[Buffer, int] = field(default_factory=dict)
    slots: list[list[Buffer]] = field(default_factory=list)


def lifetimes(program: Program) -> dict[Buffer, Lifetime]:
    spans: dict[Buffer, Lifetime] = {}
    clock = 0

    def touch(buffer: Buffer, start: int, stop: int) -> None:
        first, last = spans.get(buffer, (start, stop))
        spans[buffer] = (min(first, start), max(last, stop))

    def visit(block: Block) -> None:
        nonlocal clock
        for statement in block:
            clock += 1
            start = clock
            for view in views_of(statement):
                touch(view.buffer, start, start)
            for inner in blocks_of(statement):
                visit(inner)
            if isinstance(statement, Loop):
                # What existed before the loop is needed again on the next turn.
                for buffer, (first, last) in list(spans.items()):
                    if first <= start <= last:
                        touch(buffer, first, clock)

    visit(program.body)
    for _, view in program.outputs:
        touch(view.buffer, clock + 1, clock + 1)
    # A buffer first written inside a loop and read after it may hold results of every turn.
    _extend_to_loop_starts(program.body, spans)
    return {buffer: span for buffer, span in spans.items() if buffer.in_arena}


def _extend_to_loop_starts(body: Block, spans: dict[Buffer, Lifetime]) -> None:
    for start, statement in enumerate(walk(body), start=1):
        if isinstance(statement, Loop):
            stop = start + sum(1 for _ in walk(statement.body))
            spans.update(
                {buffer: (start, last) for buffer, (first, last) in spans.items() if start < first <= stop < last}
            )


def _deciding_sizes(program: Program) -> dict[Buffer, Symbol | None]:
    """For each buffer, which of the sizes that it depends on is the last to be set before its first use."""
    set_at: dict[Symbol, int] = {}
    deciding: dict[Buffer, Symbol | None] = {}

    def note(views: Iterable[View]) -> None:
        for buffer in {view.buffer for view in views} - deciding.keys():
            deciding[buffer] = max(sizes.symbols(buffer.bytes) & set_at.keys(), key=set_at.__getitem__, default=None)

    for clock, statement in enumerate(walk(program.body)):
        note(views_of(statement))
        if isinstance(statement, ReadSize | SetSize):
            set_at[statement.symbol] = clock
    note(view for _, view in program.outputs)
    return deciding


def plan_memory(program: Program) -> list[Region]:
    deciding = _deciding_sizes(program)
    regions: dict[Symbol | None, Region] = {}
    alive: dict[int, list[Buffer]] = {}
    spans = lifetimes(program)
    for buffer, (first, _) in sorted(spans.items(), key=lambda item: item[1][0]):
        after = deciding[buffer]
        region = regions.setdefault(after, Region(after))
        neighbours = alive[id(region)] = [other for other in alive.get(id(region), []) if spans[other][1] >= first]
        if all(isinstance(extent, int) for extent in buffer.shape):
            _place_fixed(region, buffer, neighbours)
        else:
            _place_in_slot(region, buffer, neighbours)
        neighbours.append(buffer)
    return list(regions.values())


def _fixed_bytes(buffer: Buffer) -> int:
    return aligned(sizes.estimate(buffer.bytes))


def _place_fixed(region: Region, buffer: Buffer, neighbours: list[Buffer]) -> None:
    """The lowest gap that fits, which is also the likeliest to be in cache."""
    offset, size = 0, _fixed_bytes(buffer)
    for start, taken in sorted((region.offsets[n], _fixed_bytes(n)) for n in neighbours if n in region.offsets):
        if offset + size <= start:
            break
        offset = max(offset, start + taken)
    region.offsets[buffer] = offset
    region.fixed_bytes = max(region.fixed_bytes, offset + size)


def _place_in_slot(region: Region, buffer: Buffer, neighbours: list[Buffer]) -> None:
    free = [slot for slot in region.slots if slot[-1] not in neighbours]
    if free:
        min(free, key=lambda slot: abs(sizes.estimate(slot[0].bytes) - sizes.estimate(buffer.bytes))).append(buffer)
    else:
        region.slots.append([buffer])
