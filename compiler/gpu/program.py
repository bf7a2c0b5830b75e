"""Lowers a graph for a GPU, and writes its kernels' source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from compiler.gpu import nvrtc, text
from compiler.gpu.lowering import are_aligned, lower_attention, lower_convolution, lower_matmul
from compiler.gpu.schedules import schedule
from compiler.gpu.templates import template
from compiler.gpu.text import NotForGpuError
from compiler.ir import ops, sizes
from compiler.ir.graph import Graph
from compiler.kernels.builder import Fault
from compiler.kernels.reduction import Reduction
from compiler.lowering.lower import lower
from compiler.lowering.program import Call, GpuKernel, If, Loop, Program, ReadSize, Require, SetSize, walk
from compiler.targets import Cpu, Device, Gpu

MAX_ELEMENTS = 2_000_000_000  # kernels index with 32 bits
MAX_ARGUMENTS = 120  # as in neo_abi.h; OpenCL promises 1,024 bytes of them


def _size_checks(program: Program) -> Iterator[Require]:
    counts = [sizes.product(view.buffer.shape) for call in program.calls() for view in call.arguments]
    counts += [sizes.product(call.kernel.reduced) for call in program.calls() if isinstance(call.kernel, Reduction)]
    for count in dict.fromkeys(counts):
        if not isinstance(count, int):
            yield Require(MAX_ELEMENTS, count, False, f"a GPU: its limit on elements must be at least {count}")
        elif count > MAX_ELEMENTS:
            raise NotForGpuError(f"a tensor of over {MAX_ELEMENTS:,} elements")


def _scheduled(call: Call, cpu: Cpu, gpu: Gpu) -> GpuKernel:
    kernel = call.kernel
    if not isinstance(kernel, GpuKernel):
        plan = schedule(kernel, gpu, are_aligned(call.arguments))
        work = kernel.work(cpu) * cpu.lanes(4)
        kernel = GpuKernel(type(kernel).__name__.lower(), kernel.tensors, plan.body, plan.groups, work)
    doubles = "double" in kernel.body or any(layout.dtype == "float64" for layout in kernel.tensors)
    if doubles and gpu.device is Device.OPENCL:
        raise NotForGpuError("float64")
    return kernel


def lower_for_gpu(graph: Graph, cpu: Cpu, gpu: Gpu) -> Program:
    if any(isinstance(node.op, ops.Trees) for node in graph.nodes):
        raise NotForGpuError("a forest")
    own: dict[type, Callable[..., None]] = {
        ops.Conv: lower_convolution,
        ops.MatMul: lower_matmul,
        ops.Attention: lower_attention,
    }
    program = lower(graph, cpu, gpu.device, {kind: partial(lowering, gpu) for kind, lowering in own.items()})
    for statement in walk(program.body):
        if isinstance(statement, If | ReadSize | SetSize) or (isinstance(statement, Loop) and statement.condition):
            raise NotForGpuError("a branch, loop or size that depends on data")
    opening = len(program.opening_checks())
    body = [*program.body[:opening], *_size_checks(program), *program.body[opening:]]
    for call in program.calls():
        try:
            call.kernel = _scheduled(call, cpu, gpu)
        except NotForGpuError as error:
            raise NotForGpuError(f"{error} (layer {call.layers[0]!r})") from None
        if 2 * len(call.arguments) + 2 + len(program.symbols) > MAX_ARGUMENTS:
            raise NotForGpuError("so many free dimensions and loops")
    return replace(program, body=body)


def _function(kernel: GpuKernel, name: str, symbols: int) -> Iterator[str]:
    """Its arguments are those that `neo_gpu_launch` passes."""
    parameters = [f"GLOBAL char* memory{i}, i64 offset{i}" for i in range(len(kernel.tensors))]
    parameters += ["GLOBAL int* fault, int call", *(f"i64 size{i}" for i in range(symbols))]
    yield f"KERNEL {name}({', '.join(parameters)}) {{"
    for i, layout in enumerate(kernel.tensors):
        pointer = f"GLOBAL {text.storage_type(layout.dtype)}*"
        yield f"{pointer} tensor{i} = ({pointer})(memory{i} + offset{i});"
    yield kernel.body
    yield "}"


def source(program: Program, gpu: Gpu, names: Mapping[GpuKernel, str]) -> str:
    lines = [f"#define THREADS {gpu.threads}", f"#define FAULT_KINDS {len(Fault) + 1}", template("prelude.h")]
    lines += [line for kernel, name in names.items() for line in _function(kernel, name, len(program.symbols))]
    return "\n".join(lines) + "\n"


def images(program: Program, gpu: Gpu, code: str) -> list[bytes]:
    if program.device is not Device.CUDA:
        return [code.encode()]
    return nvrtc.compile_images(code, gpu)
