"""What every kernel offers, and how it becomes a TIR function.

A kernel is a frozen description; equal descriptions share one function. The function's C signature is

    int kernel(T0* tensor0, T1* tensor1, ..., const int64_t* sizes, int32_t* fault, int32_t task, int32_t tasks)

It does share `task` of `tasks` of its work, for any `tasks`. TVM lets a function return only zero, so bad data is
reported by writing a `Fault` to `fault`, which the driver's wrapper returns. No output may overlap an input,
except as `lowering/overwrite_residuals.py` arranges.
A thread gets several tasks, to even out the load, unless the kernel has a true `one_task_per_thread`.
"""

from __future__ import annotations

from typing import Protocol

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size
from compiler.kernels.builder import Builder, Tensor
from compiler.targets import Cpu


class Kernel(Protocol):
    @property
    def tensors(self) -> tuple[Layout, ...]:
        """The layout of each pointer argument."""

    def work(self, cpu: Cpu) -> Size:
        """About how many vector operations a call takes; the driver gives small calls no threads."""

    def emit(self, b: Builder, tensors: list[Tensor]) -> None: ...


def build_function(kernel: Kernel, name: str, cpu: Cpu) -> tirx.PrimFunc:
    with IRBuilder() as ir, T.prim_func():
        T.func_name(name)
        T.func_ret(tvm.ir.PrimType("int32"))
        # Any calling convention but the default keeps the plain C signature.
        T.func_attr({"tirx.noalias": True, "calling_conv": 1, "global_symbol": name})
        b = Builder(cpu, kernel.tensors)
        kernel.emit(b, b.tensors)
        b.finish()
    return ir.get()
