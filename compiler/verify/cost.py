"""Estimates how much work a run of an artifact takes, which decides the cases that a check has time for."""

from __future__ import annotations

from compiler.artifact.samples import Inputs
from compiler.codegen.build import Build
from compiler.ir.sizes import Size
from compiler.verify.free_sizes import work_at


class Cost:
    def __init__(self, build: Build) -> None:
        self._program = build.program
        self._lanes = build.target.cpu.lanes(4)
        self.calls = build.program.work(build.target.cpu)  # each kernel call's vector operations, in the free sizes

    def vector_operations(self, inputs: Inputs) -> int:
        given: dict[Size, int] = {}
        for name, view in self._program.inputs.items():
            given.update(zip(view.shape, inputs[name].shape, strict=True))
        return work_at(self.calls, {it: given[it.size] for it in self._program.symbols if it.size in given})

    def multiply_adds(self, inputs: Inputs) -> int:
        return self.vector_operations(inputs) * self._lanes
