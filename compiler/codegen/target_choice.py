"""Settles a job's target, where that needs more than the table: LLVM, NVRTC, or the CPU's instructions."""

from __future__ import annotations

from dataclasses import replace

from compiler.gpu import nvrtc
from compiler.importer.tvm_startup import load_tvm
from compiler.request.job import Job
from compiler.targets import Device, Target


def chosen_target(job: Job) -> Target:
    """Returns the job's target with the options mcpu, mattr and winograd applied to its CPU."""
    target = job.target
    if job.options.mcpu or job.options.mattr:
        load_tvm()
        from compiler.codegen.llvm import choose_cpu

        cpu = choose_cpu(target.cpu, job.options.mcpu, job.options.mattr)
        target = target.for_cpu(cpu if cpu.architecture.system == "Linux" else cpu.without_tiles())
    return replace(target, cpu=replace(target.cpu, winograd=job.options.winograd))


def check_target(job: Job) -> None:
    """Refuses a target that cannot be built as the job asks, before the model is opened."""
    gpu = job.target.gpu
    if gpu and gpu.device is Device.CUDA:
        nvrtc.library()
        if gpu.code:
            nvrtc.check_code(gpu.code)
