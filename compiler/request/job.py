"""A request, checked as far as it can be without opening the model, and its result."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from compiler.artifact.metadata import Metadata
from compiler.errors import CompileError, InputError
from compiler.request.compiler_options import CompilerOptions, read_options, with_options
from compiler.request.defaults import DEFAULT_MAX_ERROR, DEFAULT_TIMEOUT, PRECISIONS
from compiler.request.frameworks import Framework, find_framework
from compiler.request.input_config import InputConfig, read_config
from compiler.request.quantities import read_amount, read_duration, read_memory, read_size
from compiler.system.locations import Location, S3Uri, local, locate
from compiler.system.locations import PathLike as PathLike
from compiler.targets import Target, find_target

T = TypeVar("T")
Listener: TypeAlias = Callable[[str, int, int], None]  # a stage, the steps done, and the steps in all (0 if unknown)
Report: TypeAlias = Callable[..., None]  # the worker's end of a Listener, where the steps are optional

STAGES = ("unpack", "load", "import", "optimise", "generate", "link", "verify", "package")
ARCHIVE_NAME = "artifact.tar.gz"  # in a job's temporary folder
_LAST_TAR_TIME = 8**11 - 1


@dataclass(frozen=True)
class Limits:
    seconds: float = DEFAULT_TIMEOUT
    memory_mb: int | None = None  # by default, most of what the machine or container has


@dataclass(frozen=True)
class Gates:
    error: float | None = None
    size: int | None = None  # of the packed artifact, in bytes
    latency_ms: float | None = None


@dataclass(frozen=True)
class Job:
    """A new field becomes part of the cache's key, unless `cache_key.py` leaves it out."""

    model: Location
    output_dir: Location
    framework: Framework | None
    config: InputConfig
    target: Target
    options: CompilerOptions
    precision: str | None
    sample_inputs: Location | None
    keep_samples: bool
    verify: bool
    trust_model: bool
    dump_ir: Path | None
    limits: Limits
    gates: Gates
    report: Location | None
    cache: bool
    kms_key: str | None  # that encrypts what goes to S3
    build_time: int  # every timestamp in the artifact
    shared_folder: Path | None = None  # from which no link may lead a local model or artifact outside

    @staticmethod
    def create(model: PathLike, **given: Any) -> Job:
        """Takes the keywords of `compile_model`."""

        def read(key: str, reader: Callable[[Any], T]) -> T | None:
            try:
                return None if given.get(key) is None else reader(given[key])
            except ValueError as error:
                raise InputError(f"Cannot use --{key.replace('_', '-')}: {error}.") from error

        if (precision := str(given.get("precision") or "").lower()) not in ("", *PRECISIONS):
            raise InputError(f"The precision {precision!r} is unknown. Use one of {', '.join(PRECISIONS)}.")
        options = read_options(given.get("compiler_options"))
        gates = Gates(read("max_error", read_amount), read("max_size", read_size), read("max_latency", read_duration))
        if not given.get("verify", True) and (gates.error, gates.latency_ms) != (None, None):
            raise InputError("--max-error and --max-latency need verification, which --no-verify turns off.")
        if isinstance(dump_ir := read("dump_ir", locate), S3Uri):
            raise InputError("--dump-ir takes a local folder, not an s3:// URI.")
        return Job(
            model=locate(model),
            output_dir=read("output_dir", locate) or Path.cwd(),
            framework=find_framework(given["framework"]) if given.get("framework") else None,
            config=read_config(given.get("input_shape")),
            target=with_options(find_target(str(given.get("target") or "host")), options),
            options=options,
            precision=precision or None,
            sample_inputs=read("sample_inputs", locate),
            keep_samples=given.get("keep_samples", False),
            verify=given.get("verify", True),
            trust_model=given.get("trust_model", False),
            dump_ir=dump_ir,
            limits=Limits(read("timeout", read_duration) or DEFAULT_TIMEOUT, read("max_memory", read_memory)),
            gates=gates,
            report=read("report", locate),
            cache=given.get("cache", True),
            kms_key=given.get("kms_key"),
            build_time=_build_time(),
        )

    @property
    def artifact(self) -> Location:
        name, is_folder = self.model.name, isinstance(self.model, Path) and os.path.isdir(self.model)
        stem = name if is_folder else re.sub(r"(?i)(\.tar)?\.[a-z][a-z0-9]*$", "", name)
        return self.output_dir / f"{stem or 'model'}-{self.target.name}.tar.gz"

    @property
    def reduced_precision(self) -> str | None:
        return None if self.precision == "float32" else self.precision

    @property
    def samples_path(self) -> Path | None:
        return None if self.sample_inputs is None else local(self.sample_inputs)

    @property
    def error_bound(self) -> float | None:
        """What int8 must stay under, which decides how it rounds each layer."""
        if self.precision != "int8":
            return None
        return DEFAULT_MAX_ERROR if self.gates.error is None else self.gates.error

    @property
    def conversion(self) -> str:
        """Jobs that agree on this can share one loaded and converted model."""
        loading = (self.framework, self.config, self.options.for_loaders, self.trust_model, self.limits)
        # Which layers are rounded, and how, depends on the CPU's instructions.
        rounding = (self.target.levels, self.options, self.error_bound) if self.reduced_precision else None
        return repr((self.model, self.sample_inputs, self.precision, rounding, *loading))


def _build_time() -> int:
    text = os.environ.get("SOURCE_DATE_EPOCH", "").strip() or "0"
    if not text.isdecimal() or int(text) > _LAST_TAR_TIME:
        raise InputError(f"SOURCE_DATE_EPOCH is {text!r}, not a number of seconds since 1970.")
    return int(text)


@dataclass(frozen=True)
class CompileResult:
    """A finished job. `metadata` is the artifact's compiled.meta; `latency_ms` is None where it was not measured."""

    artifact: Location  # a Path, or the text of an s3:// URI
    metadata: Metadata
    sizes: dict[str, int]  # in bytes: Source, Artifact, Code and Weights
    notes: list[str] = field(default_factory=list)
    latency_ms: float | None = None
    latency_shapes: list[list[int]] = field(default_factory=list)  # of the inputs that were timed
    seconds: float = 0.0
    cached: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "CompilationJobStatus": "COMPLETED",
            "ModelArtifacts": {"S3ModelArtifacts": str(self.artifact)},
            "Framework": self.metadata["Compilation"]["Framework"],
            "TargetDevice": self.metadata["Requirements"]["TargetDevice"],
            **self.metadata["Model"],
            "Verification": self.metadata["Verification"],
            "Sizes": self.sizes,
            "LatencyMilliseconds": self.latency_ms,
            "Seconds": round(self.seconds, 2),
            "Cached": self.cached,
            "Notes": self.notes,
        }


@dataclass(frozen=True)
class Outcome:
    """How a job ended. One that was built, and then failed a gate or could not be written, has a result too."""

    seconds: float = 0.0
    result: CompileResult | None = None
    error: CompileError | None = None
    benchmark: dict[str, Any] | None = None  # as `bench --json` gives it, where a gate or a report needed one

    def unwrap(self) -> CompileResult:
        if self.error:
            raise self.error
        assert self.result is not None
        return self.result
