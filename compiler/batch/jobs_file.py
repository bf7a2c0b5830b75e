"""Reads a batch's JSON or TOML file."""

from __future__ import annotations

import inspect
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path, PurePosixPath
from typing import Any

from compiler.api import compile_model
from compiler.errors import CompileError, InputError, did_you_mean
from compiler.request.job import Job
from compiler.request.literals import MAX_CHARACTERS, LiteralError, read_literal
from compiler.system.locations import Location, locate
from compiler.system.text import decode

FORMAT_VERSION = 1
MAX_JOBS = 1000

_OPTIONS = inspect.signature(compile_model).parameters
_FLAGS = [name for name, option in _OPTIONS.items() if isinstance(option.default, bool)]
_PATHS = ("model", "sample_inputs", "output_dir", "report", "dump_ir")
_OTHER_NAMES = {"models": "model", "targets": "target", "no_verify": "verify", "no_cache": "cache"}


@dataclass(frozen=True)
class Item:
    """One model for one target, as the file names them. Where the entry is at fault, `job` is the error."""

    model: str
    target: str
    job: Job | CompileError


def _parse(path: Path) -> Any:
    with path.open("rb") as file:
        text = decode(file.read(4 * MAX_CHARACTERS + 4)).strip().rstrip("\x1a")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS} characters")
    if path.suffix.lower() == ".toml":
        return tomllib.loads(text)
    if text.startswith("@"):  # which would name another file
        raise LiteralError("it is not JSON")
    return read_literal(text)


def _read_entries(path: Path) -> tuple[Mapping[str, Any], list[Any]]:
    """The defaults, and the entries."""
    try:
        content = _parse(path)
        content = content if isinstance(content, dict) else {"jobs": content}
        if content.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"its version is {content['version']!r:.20}, and only {FORMAT_VERSION} is known")
        for key in content.keys() - {"version", "defaults", "jobs"}:
            raise ValueError(f"it has the key {key!r}, where 'jobs', 'defaults' and 'version' are expected")
        defaults, entries = content.get("defaults", {}), content.get("jobs")
        if not entries or not isinstance(entries, list):
            raise ValueError('it lists no jobs, as [{"model": "a.tar.gz", "targets": ["ml_c5"]}] does')
        if not isinstance(defaults, dict):
            raise ValueError("'defaults' is not a table of options")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot load the jobs in {path}: {getattr(error, 'strerror', error)}.") from error
    return defaults, entries


def _options(entry: Any) -> dict[str, Any]:
    """The keywords of `compile_model`, from those or from the command line's spelling."""
    if not isinstance(entry, dict):
        raise InputError(f"{entry!r:.60} is not a table of options, such as {{'model': 'a.tar.gz'}}.")
    options = {}
    for key, value in entry.items():
        spelling = str(key).strip().lower().lstrip("-").replace("-", "_")
        if (name := _OTHER_NAMES.get(spelling, spelling)) not in _OPTIONS:
            raise InputError(f"{key!r} is not an option.{did_you_mean(spelling, [*_OPTIONS, *_OTHER_NAMES])}")
        if name in options:
            raise InputError(f"{key!r} repeats another key of the same job.")
        if name in _FLAGS and not isinstance(value, bool | None):
            raise InputError(f"{key!r} must be true or false, not {value!r:.40}.")
        if value is not None:
            options[name] = not value if spelling.startswith("no_") else value
    return options


def _names(options: Mapping[str, Any], key: str, default: str | None) -> list[str]:
    if key not in options and default is None:
        raise InputError(f"{key!r} is missing.")
    names = given if isinstance(given := options.get(key, default), list) else [given]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{key!r} must be a name or a list of names, not {given!r:.60}.")
    return list(dict.fromkeys(names))


def _job(options: dict[str, Any], home: Path, output: Location) -> Job:
    """What is read is found from the file's folder, and what is written goes under `output`."""
    for key in ("input_shape", "compiler_options"):
        if isinstance(text := options.get(key), str) and text.startswith("@"):
            options[key] = f"@{locate(text[1:], home)}"
    for key in (key for key in _PATHS if key in options):
        if not isinstance(options[key], str):
            raise InputError(f"{key!r} must be a path, not {options[key]!r:.60}.")
        options[key] = locate(options[key], home if key in ("model", "sample_inputs") else output)
    return Job.create(**{"output_dir": output, **options})


def _items(number: int, entry: Any, defaults: Mapping[str, Any], home: Path, output: Location) -> Iterator[Item]:
    try:
        options = {**defaults, **_options(entry)}
        pairs = product(_names(options, "model", None), _names(options, "target", "host"))
    except InputError as error:
        model = entry.get("model") if isinstance(entry, dict) else None
        name = model if isinstance(model, str) else f"job {number}"
        yield Item(name, "", InputError(f"Job {number} of the batch: {error.message}"))
        return
    for model, target in pairs:
        try:
            yield Item(model, target, _job({**options, "model": model, "target": target}, home, output))
        except CompileError as error:
            yield Item(model, target, error)


def _apart(jobs: Mapping[int, Job]) -> dict[int, Job]:
    """No job overwrites another's files. Many a model is called model.tar.gz."""
    moved = dict(jobs)
    artifacts = Counter(job.artifact for job in jobs.values())
    reports, dumps = (Counter(getattr(job, key) for job in jobs.values()) for key in ("report", "dump_ir"))
    for index, job in jobs.items():
        label = job.artifact.name.removesuffix(".tar.gz")
        if artifacts[job.artifact] > 1:
            job, label = replace(job, output_dir=job.output_dir / f"job-{index + 1}"), f"job-{index + 1}"
        if job.report and reports[job.report] > 1:
            name = PurePosixPath(job.report.name)
            job = replace(job, report=job.report.parent / f"{name.stem}-{label}{name.suffix}")
        if job.dump_ir and dumps[job.dump_ir] > 1:
            job = replace(job, dump_ir=job.dump_ir / label)
        moved[index] = job
    return moved


def read_jobs(path: Path, output: Location, fallbacks: Mapping[str, Any]) -> list[Item]:
    """`fallbacks` are the options of a job whose entry and defaults leave them out."""
    own, entries = _read_entries(path)
    try:
        defaults = {**fallbacks, **_options(own)}
    except InputError as error:
        raise InputError(f"Cannot load the defaults in {path}: {error.message}") from error
    home = path.absolute().parent
    found = (item for n, entry in enumerate(entries, start=1) for item in _items(n, entry, defaults, home, output))
    if len(items := list(islice(found, MAX_JOBS + 1))) > MAX_JOBS:
        raise InputError(f"{path} lists more than the limit of {MAX_JOBS} jobs. Split it.")
    jobs = _apart({index: item.job for index, item in enumerate(items) if isinstance(item.job, Job)})
    return [replace(item, job=jobs.get(index, item.job)) for index, item in enumerate(items)]
