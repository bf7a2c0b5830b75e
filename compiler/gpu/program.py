"""Lowers a graph for a GPU, and writes its kernels' source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from compiler.gpu import nvrtc, text
from compiler.gpu.schedules import schedule, template
from compiler.gpu.text import NotForGpuError
from compiler.ir import ops, sizes
from compiler.ir.graph import Graph
from compiler.kernels.builder import Fault
from compiler.kernels.interface import Kernel
from compiler.kernels.reduction import Reduction
from compiler.lowering.lower import lower
from compiler.lowering.program import If, Loop, Program, ReadSize, Require, SetSize, walk
from compiler.targets import Device, Gpu, cpus

MAX_ELEMENTS = 2_000_000_000  # kernels index with 32 bits
MAX_ARGUMENTS = 120  # as in neo_abi.h; OpenCL promises 1,024 bytes of them
_PACKING = cpus.AVX512  # its panels of weights are wide enough for a GPU's threads to read side by side


def _size_checks(program: Program) -> Iterator[Require]:
    counts = [sizes.product(view.buffer.shape) for call in program.calls() for view in call.arguments]
    counts += [sizes.product(call.kernel.reduced) for call in program.calls() if isinstance(call.kernel, Reduction)]
    for count in dict.fromkeys(counts):
        if not isinstance(count, int):
            yield Require(MAX_ELEMENTS, count, False, f"a GPU: its limit on elements must be at least {count}")
        elif count > MAX_ELEMENTS:
            raise NotForGpuError(f"a tensor of over {MAX_ELEMENTS:,} elements")


def lower_for_gpu(graph: Graph, gpu: Gpu) -> Program:
    if any(isinstance(node.op, ops.Trees) for node in graph.nodes):
        raise NotForGpuError("a forest")
    program = lower(graph, _PACKING, gpu.device)
    for statement in walk(program.body):
        if isinstance(statement, If | ReadSize | SetSize) or (isinstance(statement, Loop) and statement.condition):
            raise NotForGpuError("a branch, loop or size that depends on data")
    for call in program.calls():
        try:
            body = schedule(call.kernel, gpu).body
        except NotForGpuError as error:
            raise NotForGpuError(f"{error} (layer {call.layers[0]!r})") from None
        doubles = "double" in body or any(layout.dtype == "float64" for layout in call.kernel.tensors)
        if doubles and gpu.device is Device.OPENCL:
            raise NotForGpuError(f"float64 (layer {call.layers[0]!r})")
        if 2 * len(call.arguments) + 2 + len(program.symbols) > MAX_ARGUMENTS:
            raise NotForGpuError("so many free dimensions and loops")
    checks = next((i for i, statement in enumerate(program.body) if not isinstance(statement, Require)), 0)
    return replace(program, body=[*program.body[:checks], *_size_checks(program), *program.body[checks:]])


def _function(kernel: Kernel, name: str, gpu: Gpu, symbols: int) -> Iterator[str]:
    """Its arguments are those that `neo_gpu_launch` passes."""
    parameters = [f"GLOBAL char* memory{i}, i64 offset{i}" for i in range(len(kernel.tensors))]
    parameters += ["GLOBAL int* fault, int call", *(f"i64 size{i}" for i in range(symbols))]
    yield f"KERNEL {name}({', '.join(parameters)}) {{"
    for i, layout in enumerate(kernel.tensors):
        pointer = f"GLOBAL {text.storage_type(layout.dtype)}*"
        yield f"{pointer} tensor{i} = ({pointer})(memory{i} + offset{i});"
    yield schedule(kernel, gpu).body
    yield "}"


def source(program: Program, gpu: Gpu, names: Mapping[Kernel, str]) -> str:
    lines = [f"#define THREADS {gpu.threads}", f"#define FAULT_KINDS {len(Fault) + 1}", template("prelude.h")]
    lines += [line for kernel, name in names.items() for line in _function(kernel, name, gpu, len(program.symbols))]
    return "\n".join(lines) + "\n"


def images(program: Program, gpu: Gpu, code: str) -> list[bytes]:
    return nvrtc.compile_images(code, gpu) if program.device is Device.CUDA else [code.encode()]
