"""Checks a generator's logits against the source library's: for prompts, for steps through the cache, and batched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from compiler.artifact.metadata import Metadata, Mode, Verification
from compiler.codegen.build import generate, link
from compiler.errors import InputError, VerificationError
from compiler.loaders.source import ScoredText, SourceGenerator
from compiler.lowering.program import Program
from compiler.packaging.metadata import requirements, write_metadata
from compiler.precision.transformer_in_numpy import simulated_logits
from compiler.runtime import Generator, ModelError, Status
from compiler.runtime.search_options import UNSET
from compiler.runtime.self_test import condensed, divergences, logit_errors
from compiler.system.heap import trim_heap
from compiler.targets import Device, Target, host_cpu, runs_here
from compiler.targets.emulators import emulator_command
from compiler.verify.emulator import EmulatedProgram
from compiler.verify.runners import MAX_EMULATED_WORK, twin_note

TOLERANCE = 2e-4
STORED_LOGITS = 32  # of each row, for the self-test
Pairs: TypeAlias = Sequence[tuple[np.ndarray, Sequence[int]]]
Score: TypeAlias = Callable[[Pairs], list[np.ndarray]]


@dataclass(frozen=True)
class GeneratorVerdict:
    record: Verification
    stored: dict[str, np.ndarray] = field(default_factory=lambda: {"samples": np.array(0)})
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GeneratorBuild:
    source: SourceGenerator
    programs: Sequence[Program]
    target: Target
    folder: Path
    metadata: Metadata


def _vector_operations(build: GeneratorBuild, texts: Sequence[ScoredText]) -> int:
    network = build.source.network
    weights = sum(
        rows * columns for layer in network.named_layers().values() for rows, columns in (it.shape for it in layer)
    )
    heard = network.encoder.limit if network.encoder and network.speech else 0
    return weights * sum((heard or len(text.input)) + len(text.target) for text in texts) // build.target.cpu.lanes(4)


def _emulated(build: GeneratorBuild, work: Path) -> Score:
    program = EmulatedProgram(build.target.cpu, "replay_generator.c", build.folder, work)
    settings, width = build.source.settings, build.source.network.target_size
    language = min(settings.get("Languages", {}).values(), default=UNSET)
    task = build.source.search.defaults["task"]
    task = settings.get("Tasks", {}).get("transcribe", UNSET) if task == UNSET else task

    def score(pairs: Pairs) -> list[np.ndarray]:
        parts = [np.array([language, task, len(pairs)], np.int32)]
        for given, target in pairs:
            parts += [np.array([len(given)], np.int32), given, np.array([len(target), *target], np.int32)]
        logits = np.frombuffer(program.run(b"".join(part.tobytes() for part in parts)), np.float32).reshape(-1, width)
        results = np.split(logits, np.cumsum([len(target) for _, target in pairs]))[:-1]
        return [rows[:-1] for rows in results] if settings.get("NeedsStart") else results

    return score


def _twin(build: GeneratorBuild, work: Path) -> Path:
    target = replace(build.target, cpu=build.target.cpu.in_instructions_of(host_cpu()))
    link(generate(build.programs, target, work / "twin-objects"), target.cpu, work / "twin")
    metadata: Metadata = {**build.metadata, "Requirements": requirements(target, Device.CPU), "Digests": {}}
    write_metadata(metadata, work / "twin")
    return work / "twin"


def _open(folder: Path) -> Score:
    model = Generator(folder)
    try:
        model._submit([], {})
    except ModelError as error:
        raise InputError(f"The model's own generation config is refused: {error}") from error
    return model._checked_logits


def _choose_runner(build: GeneratorBuild, texts: Sequence[ScoredText], work: Path) -> tuple[Mode, Score, list[str]]:
    cpu = build.target.cpu
    if runs_here(cpu):
        write_metadata(build.metadata, build.folder)
        return "native", _open(build.folder), []
    affordable = _vector_operations(build, texts) <= MAX_EMULATED_WORK
    if emulator_command(cpu) and affordable:
        return "emulated", _emulated(build, work), []
    return "host-twin", _open(_twin(build, work)), [twin_note(cpu, affordable)]


def _require_close(actual: np.ndarray, expected: np.ndarray, library: str) -> float:
    error = float(logit_errors(actual, expected).max())
    if not error <= TOLERANCE:
        raise VerificationError(
            f"The logits differ from those of {library} by {error:.2g}, over the tolerance of {TOLERANCE}."
        )
    return error


def _stored(texts: Sequence[ScoredText], pairs: Pairs) -> dict[str, np.ndarray]:
    arrays = {"samples": np.array(len(texts))}
    for number, (text, (given, target)) in enumerate(zip(texts, pairs, strict=True)):
        count = min(STORED_LOGITS, text.logits.shape[1] - 1)
        ids = np.sort(np.argpartition(-text.logits, count, -1)[:, :count]).astype(np.int32)
        case = {"input": given, "target": np.array(target, np.int32), "ids": ids, "logits": condensed(text.logits, ids)}
        arrays |= {f"{number}.{part}": array for part, array in case.items()}
    return arrays


def check_generator(
    build: GeneratorBuild, texts: list[ScoredText], bound: float | None, work: Path
) -> GeneratorVerdict:
    """`bound` is on the mean divergence of a rounded model."""
    source = build.source
    pairs = [(it.input, [*(it.start if source.settings.get("NeedsStart") else ()), *it.target]) for it in texts]
    trim_heap()
    mode, score, notes = _choose_runner(build, texts, work)
    try:
        together = score(pairs)
        (alone,) = score(pairs[:1])
    except ModelError as error:
        if error.status is Status.NO_RESOURCES:
            raise MemoryError(str(error)) from error
        raise VerificationError(f"The artifact failed on a text that {source.library} takes: {error}") from error
    del score  # and so the artifact's weights leave memory
    trim_heap()
    expected = [text.logits for text in texts]
    if not np.array_equal(alone, together[0]):
        raise VerificationError("A text's logits in a batch differ from those that it has alone.")

    record = Verification(
        Mode=mode, Reference=source.library, Error=0, Tolerance=bound or TOLERANCE, Samples=len(texts)
    )
    record["NearTies"] = 0
    if bound is None:
        record["Error"] = max(_require_close(*pair, source.library) for pair in zip(together, expected, strict=True))
    else:
        # The bound would hide a small fault in reading the model, so that is checked without rounding.
        for text in texts:
            _require_close(simulated_logits(source.network, {}, [text]), text.logits, source.library)
        divergence = float(np.hstack(list(map(divergences, together, expected))).mean())
        record["Error"] = record["Divergence"] = divergence
        if not divergence <= bound:
            raise VerificationError(
                f"The logits diverge from those of {source.library} by {divergence:.2g}, over the bound of {bound}."
            )
    return GeneratorVerdict(record, _stored(texts, pairs), notes)
