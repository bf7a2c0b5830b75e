"""Chooses the truest way that this machine can run an artifact: itself, under an emulator, or as a twin."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np

from compiler.artifact.metadata import Mode
from compiler.artifact.samples import Inputs
from compiler.codegen.build import Build, Progress, generate, link
from compiler.codegen.levels import Level
from compiler.errors import VerificationError
from compiler.lowering.lower import lower
from compiler.lowering.program import Entry, Program
from compiler.packaging.metadata import runtime_metadata, write_metadata
from compiler.runtime import Model, ModelError
from compiler.runtime.loaded import LEVEL_VARIABLE, MAIN_ENTRY, LoadedArtifact
from compiler.runtime.model import squeezed
from compiler.targets import Cpu, Device, host_cpu, runs_here
from compiler.targets.emulators import emulator_command
from compiler.verify.cases import Case
from compiler.verify.cost import Cost
from compiler.verify.emulator import Emulator

MAX_EMULATED_WORK = 1e9  # vector operations for all cases: about a minute of qemu, or one run of ResNet-50
MAX_EMULATED_HARD_WORK = 1e7  # hard cases that take more run on a twin
_SELF_TEST = "Run the artifact's self-test on the device."

Run: TypeAlias = Callable[[Inputs], list[np.ndarray]]
_Loaded = TypeVar("_Loaded", bound=LoadedArtifact)


@dataclass(frozen=True)
class Runner:
    mode: Mode
    run: Run
    cases: list[Case]  # the ordinary cases that it has time for
    notes: list[str] = field(default_factory=list)


def _vector_operations(build: Build, cases: list[Case]) -> list[int]:
    cost = Cost(build)
    return [cost.vector_operations(case.inputs) for case in cases]


def own_level_first(levels: Sequence[Level]) -> list[Level]:
    """Puts first the best that runs on this machine, or else the lowest."""
    own = next((level for level in levels if runs_here(level.target.cpu)), levels[-1])
    return [own, *(level for level in levels if level is not own)]


@contextmanager
def at_level(cpu: Cpu) -> Iterator[None]:
    """Names the level in a failure of its check."""
    try:
        yield
    except VerificationError as error:
        raise VerificationError(f"At the CPU level {cpu.level}: {error}") from error


def load_level(load: Callable[[Path], _Loaded], folder: Path, cpu: Cpu) -> _Loaded | None:
    """None where this machine cannot run that level, as when its system withholds AMX."""
    if not runs_here(cpu):
        return None
    before = os.environ.get(LEVEL_VARIABLE, "")
    os.environ[LEVEL_VARIABLE] = cpu.level
    try:
        loaded = load(folder)
    finally:
        os.environ[LEVEL_VARIABLE] = before
    return loaded if loaded.cpu_level == cpu.level else None


def link_twin(level: Level, folder: Path, progress: Progress = lambda done, total: None) -> Level:
    """The same tiles and vector widths, in this machine's instructions."""
    twin = replace(level, target=level.target.for_cpu(level.target.cpu.in_instructions_of(host_cpu())))
    link(generate([twin], folder.with_name(f"{folder.name}-objects"), progress), twin.target.cpu, folder)
    return twin


def _twin(build: Build, program: Program, work: Path, progress: Progress) -> Path:
    folder = work / f"twin-{program.entry.name}-{program.device.name.lower()}-{build.target.cpu.level}"
    twin = link_twin(Level(build.target, [replace(program, entry=Entry())]), folder, progress)
    write_metadata(runtime_metadata(build.graph.signature({}), [twin]), folder)
    return folder


def _checked(model: Model) -> Run:
    return partial(model._checked_run, MAIN_ENTRY)


def _emulated(build: Build, work: Path) -> Run:
    types = [value.dtype for _, value in build.graph.outputs]
    emulator = Emulator(build.target.cpu, build.folder, types, work, build.program.entry.name)
    return lambda inputs: squeezed(emulator.run(inputs), build.graph.signature({}))


def _on_gpu(folder: Path) -> Model | None:
    """None where there is no such device. A driver that refuses the kernels is a failure."""
    try:
        return Model(folder)
    except ModelError as error:
        if str(error).startswith(("There is no CUDA device", "There is no OpenCL device")):
            return None
        raise


def _gpu_runner(build: Build, cases: list[Case], work: Path, progress: Progress) -> Runner:
    if runs_here(build.target.cpu) and (model := _on_gpu(build.folder)):
        return Runner("native", _checked(model), cases)
    for device in dict.fromkeys((build.program.device, Device.OPENCL)):
        if device is Device.CUDA and not Path("/dev/nvidiactl").exists():  # saves compiling a twin for nothing
            continue
        if model := _on_gpu(_twin(build, replace(build.program, device=device), work, progress)):
            note = f"The GPU kernels were checked in a twin, on this machine's {device.title} device. {_SELF_TEST}"
            return Runner("host-twin", _checked(model), cases, [note])
    model = Model(_twin(build, lower(build.graph, build.target.cpu), work, progress))
    note = (
        "This machine has no CUDA or OpenCL device, so the GPU kernels were NOT run: a twin on the CPU was checked. "
        f"Install PoCL (pocl-opencl-icd) to check them here. {_SELF_TEST}"
    )
    return Runner("host-twin", _checked(model), cases, [note])


def twin_note(cpu: Cpu, affordable: bool) -> str:
    if cpu.architecture.system != "Linux" and not emulator_command(cpu):
        why = f"This machine cannot run code for {cpu.architecture}"
    elif not cpu.qemu_name:
        why = f"This machine lacks the CPU level {cpu.level}, and qemu cannot emulate it"
    elif affordable:
        why = f"qemu-user or the C library for {cpu.architecture} is not installed"
    else:
        why = "The model is too large to emulate"
    return f"{why}, so a twin built for this machine was checked. {_SELF_TEST}"


def choose_runner(build: Build, cases: list[Case], work: Path, progress: Progress) -> Runner:
    cpu = build.target.cpu
    if build.program.device is not Device.CPU:
        return _gpu_runner(build, cases, work, progress)
    if model := load_level(Model, build.folder, cpu):
        return Runner("native", partial(model._checked_run, build.program.entry.name), cases)
    spent = np.cumsum(_vector_operations(build, cases))
    affordable = [case for case, total in zip(cases, spent, strict=True) if total <= MAX_EMULATED_WORK]
    if emulator_command(cpu) and affordable:
        return Runner("emulated", _emulated(build, work), affordable)
    note = twin_note(cpu, bool(affordable))
    return Runner("host-twin", _checked(Model(_twin(build, build.program, work, progress))), cases, [note])


def runner_for_hard_cases(runner: Runner, build: Build, cases: list[Case], work: Path, progress: Progress) -> Runner:
    """They look for faults of conversion, which a twin shows as well as an emulator does, and sooner."""
    if runner.mode == "emulated" and sum(_vector_operations(build, cases)) > MAX_EMULATED_HARD_WORK:
        return Runner("host-twin", _checked(Model(_twin(build, build.program, work, progress))), cases)
    return replace(runner, cases=cases)
