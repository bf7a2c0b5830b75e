"""Writes compiled.meta. Nothing in it depends on the clock, on a path, or on a measured time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from compiler.artifact.metadata import Metadata, Requirements, Rows, RuntimeMetadata, Signature
from compiler.codegen.build import Build
from compiler.importer.converted import Converted
from compiler.request.frameworks import Framework
from compiler.request.job import Job
from compiler.runtime.library import loaded_digest
from compiler.runtime.neo_runtime import CODE_FILE, FORMAT_VERSION, METADATA_FILE, WEIGHTS_FILE
from compiler.targets import Device, Target
from compiler.version import VERSION, file_digest

_DEVICE_TYPES = {Device.CPU: "cpu", Device.CUDA: "gpu", Device.OPENCL: "opencl"}


def requirements(target: Target, device: Device) -> Requirements:
    return Requirements(
        TargetDevice=target.name.upper(),
        TargetDeviceType=_DEVICE_TYPES[device],
        System=target.cpu.architecture.system,
        Architecture=target.cpu.architecture.name,
        VectorInstructions=target.cpu.vector_isa,
        CpuFeatures=list(target.cpu.features),
    )


def runtime_metadata(signature: Signature, target: Target, device: Device) -> RuntimeMetadata:
    return RuntimeMetadata(FormatVersion=FORMAT_VERSION, Requirements=requirements(target, device), Model=signature)


def describe_files(
    job: Job,
    framework: Framework,
    sources: Sequence[Path],
    signature: Signature,
    target: Target,
    device: Device,
    folder: Path,
) -> Metadata:
    """Returns what the metadata of any artifact holds, once it is linked in `folder` and before it is verified."""
    created = datetime.fromtimestamp(job.build_time, UTC).replace(tzinfo=None)
    runtime = target.cpu.architecture.runtime_name
    return {
        **runtime_metadata(signature, target, device),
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


def describe_build(job: Job, model: Converted, builds: Sequence[Build], rows: Sequence[Rows]) -> Metadata:
    build, *others = builds
    entries = zip(model.entries.items(), others, strict=True)
    signature = build.graph.signature(model.source.details)
    metadata = describe_files(
        job, model.framework, model.source.files, signature, build.target, build.program.device, build.folder
    )
    metadata["Entries"] = {name: other.graph.signature(entry.source.details) for (name, entry), other in entries}
    metadata["Rows"] = min(rows, key=lambda each: each["Independent"])
    if model.source.image:
        metadata["Image"] = model.source.image
    return metadata


def write_metadata(metadata: RuntimeMetadata, folder: Path) -> None:
    (folder / METADATA_FILE).write_text(json.dumps(metadata, indent=2, default=str) + "\n")
