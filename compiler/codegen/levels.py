"""Chooses which of a target's levels get code of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from compiler.ir.graph import Graph
from compiler.lowering.program import Program
from compiler.passes.choose_winograd import choose_alike
from compiler.targets import Cpu, Target
from compiler.targets.cpus import AVX512, ZEN_CORE, ZEN_LEVEL


@dataclass(frozen=True)
class Level:
    """Every entry of an artifact, for one CPU."""

    target: Target
    programs: Sequence[Program]
    graphs: Sequence[Graph] = ()  # that the programs were lowered from; a generator has none


def _is_for_zen(cpu: Cpu) -> bool:
    return ZEN_CORE in cpu.features


def _gains_on_zen(level: Level) -> bool:
    """Those cores read memory fast enough for Winograd's larger weights to pay on smaller images."""
    zen = replace(ZEN_LEVEL, winograd=level.target.cpu.winograd)
    other = replace(zen, memory_bytes=AVX512.memory_bytes)
    return not all(choose_alike(graph, zen, other) for graph in level.graphs)


def choose_levels(target: Target, lower_for: Callable[[Cpu], Level]) -> Iterator[Level]:
    """The best comes first. Each asks only for the features that its kernels use, and beats the next by one of them."""
    remaining = target.levels
    while remaining:
        cpu = remaining.pop(0)
        level = lower_for(cpu)
        if any(map(_is_for_zen, (cpu, *remaining))) and not _gains_on_zen(level):
            remaining = list(filterfalse(_is_for_zen, remaining))
            if _is_for_zen(cpu):
                continue
        kernels = [kernel for program in level.programs for kernel in program.kernels()]
        used = set(filter(None, (getattr(kernel, "instruction", None) for kernel in kernels)))
        needed = cpu.with_only(used)
        if not any(set(needed.features) <= set(lower.features) for lower in remaining):
            yield Level(target.for_cpu(needed), level.programs, level.graphs)
        if not used:  # saves lowering for the levels that add only dot products
            remaining = list({lower.with_only(()).features: lower for lower in remaining}.values())
