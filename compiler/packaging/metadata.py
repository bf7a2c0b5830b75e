"""Writes compiled.meta. Nothing in it depends on the clock, on a path, or on a measured time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from compiler.artifact.metadata import Metadata, Requirements, Rows, RuntimeMetadata, Signature
from compiler.codegen.levels import Level
from compiler.importer.converted import Converted
from compiler.request.frameworks import Framework
from compiler.request.job import Job
from compiler.runtime.files import CODE_FILE, FORMAT_VERSION, METADATA_FILE, WEIGHTS_FILE
from compiler.runtime.library import loaded_digest
from compiler.targets import Device
from compiler.version import VERSION, file_digest

_DEVICE_TYPES = {Device.CPU: "cpu", Device.CUDA: "gpu", Device.OPENCL: "opencl"}


def requirements(levels: Sequence[Level]) -> Requirements:
    """They are those of the lowest level."""
    target = levels[-1].target
    return Requirements(
        TargetDevice=target.name.upper(),
        TargetDeviceType=_DEVICE_TYPES[levels[-1].programs[0].device],
        System=target.cpu.architecture.system,
        Architecture=target.cpu.architecture.name,
        VectorInstructions=target.cpu.vector_isa,
        CpuFeatures=list(target.cpu.features),
        Levels={level.target.cpu.level: list(level.target.cpu.features) for level in levels},
    )


def runtime_metadata(signature: Signature, levels: Sequence[Level]) -> RuntimeMetadata:
    return RuntimeMetadata(FormatVersion=FORMAT_VERSION, Requirements=requirements(levels), Model=signature)


def describe_files(
    job: Job,
    framework: Framework,
    sources: Sequence[Path],
    signature: Signature,
    levels: Sequence[Level],
    folder: Path,
) -> Metadata:
    """Returns what the metadata of any artifact holds, once it is linked in `folder` and before it is verified."""
    created = datetime.fromtimestamp(job.build_time, UTC).replace(tzinfo=None)
    runtime = levels[0].target.cpu.architecture.runtime_name
    return {
        **runtime_metadata(signature, levels),
        "Compilation": {
            "CreatedTime": created.isoformat(timespec="microseconds"),
            "CompilerVersion": VERSION,
            "Framework": framework.name,
            "CompilerOptions": dict(job.options.given),
            "Precision": job.precision or "model",
        },
        "Digests": {
            "Source": list(map(file_digest, sources)),
            **{name: file_digest(folder / name) for name in (CODE_FILE, WEIGHTS_FILE, runtime)},
            "LoadedRuntime": loaded_digest((folder / runtime).read_bytes()),
        },
        "Verification": {"Mode": "skipped", "Reference": None, "Error": None, "Tolerance": None, "Samples": 0},
    }


def describe_build(job: Job, model: Converted, levels: Sequence[Level], rows: Rows, folder: Path) -> Metadata:
    first, *others = levels[0].graphs
    entries = zip(model.entries.items(), others, strict=True)
    signature = first.signature(model.source.details)
    metadata = describe_files(job, model.framework, model.source.files, signature, levels, folder)
    metadata["Entries"] = {name: graph.signature(entry.source.details) for (name, entry), graph in entries}
    metadata["Rows"] = rows
    if model.source.image:
        metadata["Image"] = model.source.image
    return metadata


def write_metadata(metadata: RuntimeMetadata, folder: Path) -> None:
    (folder / METADATA_FILE).write_text(json.dumps(metadata, indent=2, default=str) + "\n")
