"""Chooses which of a target's levels get code of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from compiler.ir.graph import Graph
from compiler.lowering.program import Program
from compiler.targets import Cpu, Target


@dataclass(frozen=True)
class Level:
    """Every entry of an artifact, for one CPU."""

    target: Target
    programs: Sequence[Program]
    graphs: Sequence[Graph] = ()  # that the programs were lowered from; a generator has none


def choose_levels(target: Target, lower_for: Callable[[Cpu], Level]) -> Iterator[Level]:
    """The best comes first. Each asks only for the features that its kernels use, and beats the next by one of them."""
    remaining = target.levels
    while remaining:
        cpu = remaining.pop(0)
        level = lower_for(cpu)
        kernels = [kernel for program in level.programs for kernel in program.kernels()]
        used = set(filter(None, (getattr(kernel, "instruction", None) for kernel in kernels)))
        needed = cpu.with_only(used)
        if not any(set(needed.features) <= set(lower.features) for lower in remaining):
            yield Level(target.for_cpu(needed), level.programs, level.graphs)
        if not used:  # saves lowering for the levels that add only dot products
            remaining[:-1] = [lower for lower in remaining[:-1] if lower == lower.with_only(())]
