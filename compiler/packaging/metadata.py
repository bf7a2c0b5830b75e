"""Writes compiled.meta. Nothing in it depends on the clock, on a path, or on a measured time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from compiler.artifact.metadata import Metadata, Requirements, Rows, RuntimeMetadata
from compiler.codegen.build import Build
from compiler.importer.converted import Converted
from compiler.ir.graph import Graph
from compiler.request.job import Job
from compiler.runtime.library import loaded_digest
from compiler.runtime.neo_runtime import CODE_FILE, FORMAT_VERSION, METADATA_FILE, WEIGHTS_FILE
from compiler.targets import Device, Target
from compiler.version import VERSION, file_digest

_DEVICE_TYPES = {Device.CPU: "cpu", Device.CUDA: "gpu", Device.OPENCL: "opencl"}


def runtime_metadata(graph: Graph, target: Target, device: Device) -> RuntimeMetadata:
    needs = Requirements(
        TargetDevice=target.name.upper(),
        TargetDeviceType=_DEVICE_TYPES[device],
        System=target.cpu.architecture.system,
        Architecture=target.cpu.architecture.name,
        VectorInstructions=target.cpu.vector_isa,
        CpuFeatures=list(target.cpu.features),
    )
    return RuntimeMetadata(FormatVersion=FORMAT_VERSION, Requirements=needs, Model=graph.signature({}))


def describe_build(job: Job, model: Converted, builds: Sequence[Build], rows: Sequence[Rows]) -> Metadata:
    """Returns the metadata of an artifact that has been linked, and not yet verified."""
    build, *others = builds
    entries = zip(model.entries.items(), others, strict=True)
    created = datetime.fromtimestamp(job.build_time, UTC).replace(tzinfo=None)
    runtime = build.target.cpu.architecture.runtime_name
    metadata: Metadata = {
        **runtime_metadata(build.graph, build.target, build.program.device),
        "Model": build.graph.signature(model.source.details),
        "Entries": {name: other.graph.signature(entry.source.details) for (name, entry), other in entries},
        "Rows": min(rows, key=lambda each: each["Independent"]),
        "Compilation": {
            "CreatedTime": created.isoformat(timespec="microseconds"),
            "CompilerVersion": VERSION,
            "Framework": model.framework.name,
            "CompilerOptions": dict(job.options.given),
            "Precision": job.precision or "model",
        },
        "Digests": {
            "Source": [file_digest(path) for path in model.source.files],
            **{name: file_digest(build.folder / name) for name in (CODE_FILE, WEIGHTS_FILE, runtime)},
            "LoadedRuntime": loaded_digest((build.folder / runtime).read_bytes()),
        },
        "Verification": {"Mode": "skipped", "Reference": None, "Error": None, "Tolerance": None, "Samples": 0},
    }
    if model.source.image:
        metadata["Image"] = model.source.image
    return metadata


def write_metadata(metadata: RuntimeMetadata, folder: Path) -> None:
    (folder / METADATA_FILE).write_text(json.dumps(metadata, indent=2, default=str) + "\n")
