"""The generate and link stages: a driver program becomes the native files of an artifact."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from compiler.codegen import params_file
from compiler.codegen.emit_c import Names, emit_driver, suffix
from compiler.codegen.levels import Level
from compiler.codegen.llvm import llvm_target
from compiler.gpu import program as gpu_program
from compiler.ir.graph import Graph
from compiler.kernels.interface import Kernel, build_function
from compiler.lowering.preparation import pack_at_load
from compiler.lowering.program import GpuKernel, Program
from compiler.runtime.files import CODE_FILE, WEIGHTS_FILE
from compiler.system.dumps import dump
from compiler.targets import Cpu, Device, Gpu, Target
from compiler.targets.host import usable_threads
from compiler.toolchain import zig

Progress = Callable[[int, int], None]
GPU_SOURCE = "kernels.cl"


@dataclass(frozen=True)
class Generated:
    driver: Path
    objects: list[Path]
    params: Path
    digest: bytes
    device: Device

    def dump(self, folder: Path | None) -> None:
        dump(folder, "4-driver.c", self.driver)
        if self.device is not Device.CPU:
            dump(folder, "5-kernels.cl", self.driver.with_name(GPU_SOURCE))


@dataclass(frozen=True)
class Build:
    """An entry of an artifact that has been linked in `folder`, with what it was made from."""

    graph: Graph
    program: Program
    target: Target
    folder: Path


def compile_function(function: tirx.PrimFunc, cpu: Cpu) -> Any:
    """Kernels are written fully scheduled, so of TVM's lowering they need only the intrinsics."""
    target = llvm_target(cpu)
    module = tvm.IRModule({str(function.attrs["global_symbol"]): function.with_attr("target", target)})
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target)


def _write_objects(kernels: Sequence[tuple[Kernel, str, Cpu]], folder: Path, progress: Progress) -> list[Path]:
    def write(function: tirx.PrimFunc, cpu: Cpu, path: Path) -> None:
        compile_function(function, cpu).write_to_file(str(path))

    objects = [folder / f"{name}.o" for _, name, _ in kernels]
    with ThreadPoolExecutor(usable_threads()) as pool:  # TVM releases the interpreter's lock
        written = pool.map(write, starmap(build_function, kernels), (cpu for *_, cpu in kernels), objects)
        for done, _ in enumerate(written, start=1):
            progress(done, len(kernels))
    return objects


def _write_images(program: Program, gpu: Gpu, names: Mapping[GpuKernel, str], folder: Path) -> list[Path]:
    (folder / GPU_SOURCE).write_text(source := gpu_program.source(program, gpu, names))
    images = {folder / f"image{i}": image for i, image in enumerate(gpu_program.images(program, gpu, source))}
    for path, image in images.items():
        path.write_bytes(image)
    return list(images)


def _kind(kernel: Kernel | GpuKernel) -> str:
    return kernel.kind if isinstance(kernel, GpuKernel) else type(kernel).__name__.lower()


def kernel_names(programs: Sequence[Program], suffix: str = "") -> Names:
    kernels = dict.fromkeys(kernel for program in programs for kernel in program.kernels())
    return {kernel: f"{_kind(kernel)}_{number}{suffix}" for number, kernel in enumerate(kernels)}


def generate(levels: Sequence[Level], folder: Path, progress: Progress = lambda done, total: None) -> Generated:
    """The levels become one library. They share equal weights, and the entries of each share equal kernels."""
    folder.mkdir(parents=True, exist_ok=True)
    for level in levels:
        pack_at_load(level.programs, shared=len(levels) > 1)
    names = [kernel_names(level.programs, suffix(number)) for number, level in enumerate(levels)]
    program = levels[0].programs[0]
    gpu = None if program.device is Device.CPU else levels[0].target.gpu
    for_gpu = {kernel: name for kernel, name in names[0].items() if isinstance(kernel, GpuKernel)}
    for_cpu = [
        (kernel, name, level.target.cpu)
        for level, named in zip(levels, names, strict=True)
        for kernel, name in named.items()
        if not isinstance(kernel, GpuKernel)
    ]
    images = _write_images(program, gpu, for_gpu, folder) if gpu else []
    objects = _write_objects(for_cpu, folder, progress)

    params = folder / WEIGHTS_FILE
    buffers = [buffer for level in levels for each in level.programs for buffer in each.buffers()]
    offsets, weights_digest = params_file.write_weights(buffers, params)
    driver = folder / "driver.c"
    driver.write_text(emit_driver(levels, names, offsets, [path.name for path in images]))
    digest = hashlib.sha256(weights_digest)
    for path in (driver, *objects, *images):
        digest.update(path.read_bytes())
    return Generated(driver, objects, params, digest.digest(), program.device)


def link(generated: Generated, cpu: Cpu, artifact: Path) -> None:
    artifact.mkdir(parents=True, exist_ok=True)
    library = artifact / CODE_FILE
    zig.link_model(cpu, generated.driver, generated.objects, generated.digest, library)
    params_file.write_header(
        generated.params.rename(artifact / WEIGHTS_FILE), generated.digest, library, generated.device
    )
    if cpu.architecture.system == "Android":
        shutil.copyfile(library, artifact / zig.android_library_name(generated.digest))
    zig.link_runtime(cpu, artifact / cpu.architecture.runtime_name)
    shutil.copyfile(zig.RUNTIME_SOURCES / "dlr.h", artifact / "dlr.h")
