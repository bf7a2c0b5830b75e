"""compiled.meta. Nothing in it depends on the clock, on a path, or on a measured time."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from compiler.independence import find_obstacle
from compiler.ir.graph import Graph
from compiler.request.frameworks import Framework
from compiler.request.job import Job
from compiler.runtime.neo_runtime import FORMAT_VERSION, loaded_digest
from compiler.targets import Device, Target
from compiler.version import VERSION

_DEVICE_TYPES = {Device.CPU: "cpu", Device.CUDA: "gpu", Device.OPENCL: "opencl"}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def runtime_metadata(
    graph: Graph, target: Target, device: Device = Device.CPU, details: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The part that loading needs."""
    return {
        "FormatVersion": FORMAT_VERSION,
        "Requirements": {
            "TargetDevice": target.name.upper(),
            "TargetDeviceType": _DEVICE_TYPES[device],
            "System": target.cpu.architecture.system,
            "Architecture": target.cpu.architecture.name,
            "VectorInstructions": target.cpu.vector_isa,
            "CpuFeatures": list(target.cpu.features),
        },
        "Model": graph.signature(details or {}),
    }


def row_metadata(graph: Graph) -> dict[str, Any]:
    """Whether different clients' rows may share a call. It takes the graph as imported."""
    obstacle = find_obstacle(graph)
    return {"Rows": {"Independent": False, "Reason": obstacle} if obstacle else {"Independent": True}}


def provenance(job: Job, framework: Framework, sources: Sequence[Path], folder: Path) -> dict[str, Any]:
    created = datetime.fromtimestamp(job.build_time, UTC).replace(tzinfo=None)
    runtime = job.target.cpu.architecture.runtime_name
    return {
        "Compilation": {
            "CreatedTime": created.isoformat(timespec="microseconds"),
            "CompilerVersion": VERSION,
            "Framework": framework.name,
            "CompilerOptions": job.options,
            "Precision": job.precision or "model",
        },
        "Digests": {
            "Source": [file_digest(path) for path in sources],
            **{name: file_digest(folder / name) for name in ("compiled.so", "compiled.params", runtime)},
            "LoadedRuntime": loaded_digest((folder / runtime).read_bytes()),
        },
    }


def write_metadata(metadata: dict[str, Any], folder: Path) -> None:
    (folder / "compiled.meta").write_text(json.dumps(metadata, indent=2, default=str) + "\n")
