"""Checks a generator's logits against the source library's: for prompts, for steps through the cache, and batched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from compiler.artifact.measures import condensed, divergences, logit_errors
from compiler.artifact.metadata import Metadata, Mode, Verification
from compiler.codegen.levels import Level
from compiler.errors import InputError, VerificationError
from compiler.loaders.source import ScoredText, SourceGenerator
from compiler.packaging.metadata import requirements, write_metadata
from compiler.precision.transformer_in_numpy import simulated_logits
from compiler.runtime import Generator, ModelError, Status
from compiler.runtime.search_options import UNSET
from compiler.system.heap import trim_heap
from compiler.targets import Cpu
from compiler.targets.emulators import emulator_command
from compiler.verify.emulator import EmulatedProgram
from compiler.verify.runners import MAX_EMULATED_WORK, at_level, link_twin, load_level, own_level_first, twin_note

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
    level: Level
    folder: Path
    metadata: Metadata

    @property
    def cpu(self) -> Cpu:
        return self.level.target.cpu


def _vector_operations(build: GeneratorBuild, texts: Sequence[ScoredText]) -> int:
    network = build.source.network
    weights = sum(
        rows * columns for layer in network.named_layers().values() for rows, columns in (it.shape for it in layer)
    )
    heard = network.encoder.limit if network.encoder and network.speech else 0
    return weights * sum((heard or len(text.input)) + len(text.target) for text in texts) // build.cpu.lanes(4)


def _language_and_task(source: SourceGenerator) -> tuple[int, int]:
    """Whisper's tokens for those in which it is checked."""
    language = min(source.settings.get("Languages", {}).values(), default=UNSET)
    task = source.search.defaults["task"]
    return language, source.settings.get("Tasks", {}).get("transcribe", UNSET) if task == UNSET else task


def _emulated(build: GeneratorBuild, work: Path) -> Score:
    program = EmulatedProgram(build.cpu, "replay_generator.c", build.folder, work)
    settings, width = build.source.settings, build.source.network.target_size
    language, task = _language_and_task(build.source)

    def score(pairs: Pairs) -> list[np.ndarray]:
        parts = [np.array([language, task, len(pairs)], np.int32)]
        for given, target in pairs:
            parts += [np.array([len(given)], np.int32), given, np.array([len(target), *target], np.int32)]
        logits = np.frombuffer(program.run(b"".join(part.tobytes() for part in parts)), np.float32).reshape(-1, width)
        results = np.split(logits, np.cumsum([len(target) for _, target in pairs]))[:-1]
        return [rows[:-1] for rows in results] if settings.get("NeedsStart") else results

    return score


def _twin(build: GeneratorBuild, work: Path) -> Path:
    folder = work / f"twin-{build.cpu.level}"
    twin = link_twin(build.level, folder)
    metadata: Metadata = {**build.metadata, "Requirements": requirements([twin]), "Digests": {}}
    write_metadata(metadata, folder)
    return folder


def _scorer(model: Generator) -> Score:
    try:
        model._submit([], {})
    except ModelError as error:
        raise InputError(f"The model's own generation config is refused: {error}") from error
    return model._checked_logits


def _choose_runner(build: GeneratorBuild, texts: Sequence[ScoredText], work: Path) -> tuple[Mode, Score, list[str]]:
    write_metadata(build.metadata, build.folder)
    if model := load_level(Generator, build.folder, build.cpu):
        return "native", _scorer(model), []
    affordable = _vector_operations(build, texts) <= MAX_EMULATED_WORK
    if emulator_command(build.cpu) and affordable:
        return "emulated", _emulated(build, work), []
    return "host-twin", _scorer(Generator(_twin(build, work))), [twin_note(build.cpu, affordable)]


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


def _scores(
    build: GeneratorBuild, texts: list[ScoredText], pairs: Pairs, work: Path
) -> tuple[Mode, list[np.ndarray], list[str]]:
    trim_heap()
    mode, score, notes = _choose_runner(build, texts, work)
    try:
        together = score(pairs)
        (alone,) = score(pairs[:1])
    except ModelError as error:
        if error.status is Status.NO_RESOURCES:
            raise MemoryError(str(error)) from error
        raise VerificationError(f"The artifact failed on a text that {build.source.library} takes: {error}") from error
    if not np.array_equal(alone, together[0]):
        raise VerificationError("A text's logits in a batch differ from those that it has alone.")
    return mode, together, notes


def _error(logits: list[np.ndarray], texts: list[ScoredText], bound: float | None, library: str) -> float:
    expected = [text.logits for text in texts]
    if bound is None:
        return max(_require_close(*pair, library) for pair in zip(logits, expected, strict=True))
    divergence = float(np.hstack(list(map(divergences, logits, expected))).mean())
    if not divergence <= bound:
        raise VerificationError(
            f"The logits diverge from those of {library} by {divergence:.2g}, over the bound of {bound}."
        )
    return divergence


def check_generator(
    build: GeneratorBuild, levels: Sequence[Level], texts: list[ScoredText], bound: float | None, work: Path
) -> GeneratorVerdict:
    """`bound` is on the mean divergence of a rounded model."""
    source = build.source
    pairs = [(it.input, [*(it.start if source.settings.get("NeedsStart") else ()), *it.target]) for it in texts]
    # The bound would hide a small fault in reading the model, so that is checked without rounding.
    for text in texts if bound else ():
        _require_close(simulated_logits(source.network, {}, [text]), text.logits, source.library)

    modes: dict[str, Mode] = {}
    errors = []
    notes = []
    for level in own_level_first(levels):
        with at_level(level.target.cpu) if modes else nullcontext():
            modes[level.target.cpu.level], logits, remarks = _scores(replace(build, level=level), texts, pairs, work)
            errors.append(_error(logits, texts, bound, source.library))
        notes.append(remarks)
        del logits
    trim_heap()

    mode = next(iter(modes.values()))
    record = Verification(
        Mode=mode, Reference=source.library, Error=max(errors), Tolerance=bound or TOLERANCE, Samples=len(texts)
    )
    record["NearTies"] = 0
    if bound:
        record["Divergence"] = max(errors)
    if len(levels) > 1:
        record["Levels"] = modes
    language, task = _language_and_task(source)
    settings = {"language": np.array(language), "task": np.array(task), "by_divergence": np.array(bool(bound))}
    return GeneratorVerdict(record, settings | _stored(texts, pairs), notes[0])
