"""What `neo-compile targets` and docs/targets.md say of each target. Run this module to print the page's tables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby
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
    cpu = target.levels[-1]
    gpu = target.gpu
    amx = "; AMX emulated" if target.levels[0] != target.levels[0].without_tiles() else ""
    return {
        "Name": target.name,
        "System": str(cpu.architecture),
        "Architecture": cpu.architecture.name,
        "VectorInstructions": cpu.vector_isa,
        "Levels": [level.level for level in target.levels],
        "Accelerator": str(gpu) if gpu else f"not used: {target.unused}" if target.unused else None,
        "Tested": _cpu_testing(cpu) + amx + (f"; GPU code {GPU_TESTING[gpu.device]}" if gpu else ""),
        "RunsHere": runs_here(cpu),
        "Description": target.description,
    }


def _kind(target: Target) -> object:
    """EC2's families share a row where they share their processors."""
    return (target.description.partition("(")[2], target.gpu) if target.name.startswith("ml_") else target.name


def markdown() -> Iterator[str]:
    yield "| Target | Device | System | Levels | Accelerator | Tested |\n|---|---|---|---|---|---|"
    for _, alike in groupby(all_targets()[1:], _kind):
        rows = list(map(describe, alike))
        row = rows[0] | {"Levels": ", ".join(rows[0]["Levels"])}
        row["Description"] = re.sub(r"^EC2 \w+ \((.*)\)", r"EC2, with \1", row["Description"])
        cells = (row[key] or "" for key in ("Description", "System", "Levels", "Accelerator", "Tested"))
        names = ", ".join(f"`{each['Name']}`" for each in rows)
        yield f"| {names} | {' | '.join(cells)} |"
    yield "\n| Refused | Because | Nearest |\n|---|---|---|"
    yield from (f"| `{refusal.name}` | {refusal.reason}. | `{refusal.nearest}` |" for refusal in REFUSALS)


if __name__ == "__main__":
    print("\n".join(markdown()))
