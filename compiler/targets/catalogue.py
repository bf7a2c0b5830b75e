"""What `neo-compile targets` and docs/targets.md say of each target. Run this module to print the page's tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from compiler.targets import Cpu, Device, Target, all_targets, runs_here
from compiler.targets.table import REFUSALS

GPU_TESTING = {
    Device.CUDA: "compiled but not run",
    Device.OPENCL: "run on PoCL only",
}


def _cpu_testing(cpu: Cpu) -> str:
    """How the project's own tests and checks have run this kind of code."""
    architecture = cpu.architecture
    if architecture.system == "Windows":
        return "emulated (wine)"
    if architecture.system != "Linux" or (architecture.is_musl and architecture.name != "x86_64"):
        return "only built"
    return "natively" if architecture.name == "x86_64" else "emulated (qemu)"


def describe(target: Target) -> dict[str, Any]:
    cpu, gpu = target.cpu, target.gpu
    return {
        "Name": target.name,
        "System": str(cpu.architecture),
        "Architecture": cpu.architecture.name,
        "VectorInstructions": cpu.vector_isa,
        "Accelerator": str(gpu) if gpu else f"not used: {target.unused}" if target.unused else None,
        "Tested": _cpu_testing(cpu) + (f"; GPU code {GPU_TESTING[gpu.device]}" if gpu else ""),
        "RunsHere": runs_here(cpu),
        "Description": target.description,
    }


def markdown() -> Iterator[str]:
    yield "| Target | Device | System | Vectors | Accelerator | Tested |\n|---|---|---|---|---|---|"
    for row in map(describe, all_targets()[1:]):
        cells = (row[key] or "" for key in ("Description", "System", "VectorInstructions", "Accelerator", "Tested"))
        yield f"| `{row['Name']}` | {' | '.join(cells)} |"
    yield "\n| Refused | Because | Nearest |\n|---|---|---|"
    yield from (f"| `{refusal.name}` | {refusal.reason}. | `{refusal.nearest}` |" for refusal in REFUSALS)


if __name__ == "__main__":
    print("\n".join(markdown()))
