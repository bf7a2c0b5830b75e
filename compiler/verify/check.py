"""Runs the artifact on every case, and compares its outputs with the source model's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from compiler.artifact.metadata import Mode, Verification
from compiler.artifact.samples import Inputs
from compiler.codegen.build import Build, Progress
from compiler.errors import VerificationError
from compiler.ir.graph import Graph
from compiler.loaders.source import SourceModel
from compiler.lowering.program import Fail, walk
from compiler.runtime import ModelError
from compiler.verify.cases import Case
from compiler.verify.expected import Expected, expected_outputs
from compiler.verify.judge import HALF_TOLERANCE, TOLERANCE, Agreement, Judge
from compiler.verify.near_ties import NearTies, has_steps
from compiler.verify.runners import Run, Runner, at_level, choose_runner, runner_for_hard_cases


@dataclass
class Verdict:
    record: Verification
    cases: list[Case] = field(default_factory=list)  # for the self-test, with the ordinary ones first
    notes: list[str] = field(default_factory=list)
    hard: list[Case] = field(default_factory=list)  # every hard case that was compared
    quick_run: Run | None = None  # runs the artifact or its host twin; None where only an emulator has run it
    latency_ms: float | None = None
    latency_shapes: list[list[int]] = field(default_factory=list)


@dataclass
class _Findings:
    agreed: list[tuple[Case, Agreement]] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # of hard cases, by the artifact

    @property
    def cases(self) -> list[Case]:
        return [case for case, _ in self.agreed]


def _tolerance(graph: Graph) -> float:
    values = [*graph.inputs.values(), *(value for node in graph.walk() for value in node.operands() + node.outputs)]
    return HALF_TOLERANCE if any(value.dtype == "float16" for value in values) else TOLERANCE


def _run_cases(runner: Runner, judge: Judge, progress: Progress) -> _Findings:
    findings = _Findings()
    for done, case in enumerate(runner.cases):
        progress(done, len(runner.cases))
        try:
            outputs = runner.run(case.inputs)
        except ModelError as error:
            if not case.hardness:
                raise
            findings.refusals.append(f"Unlike the source, the artifact refuses inputs with {case.hardness}: {error}")
            continue
        agreement = judge(case, outputs)
        if agreement:
            findings.agreed.append((case, agreement))
    return findings


def _unchecked(expected: Expected, ordinary: _Findings, hard: _Findings) -> list[str]:
    sentences = [*expected.coverage.gaps([*ordinary.cases, *hard.cases]), *dict.fromkeys(hard.refusals)]
    if expected.untried:
        sentences.append(f"The model's size left no time for inputs with {', '.join(expected.untried)}.")
    return sentences


def _record(mode: Mode, tolerance: float, expected: Expected, ordinary: _Findings, hard: _Findings) -> Verification:
    results = [agreement for _, agreement in ordinary.agreed]
    record: Verification = {
        "Mode": mode,
        "Reference": expected.reference,
        "Error": float(f"{max(result.error for result in results):.3g}"),
        "Tolerance": tolerance,
        "Samples": len(results),
        "NearTies": 0 if expected.allowance else sum(result.excused for result in results),
        "HardCases": len(hard.agreed),
        "HardCasesLeftOut": len(expected.hard) - len(hard.agreed),
        "Unchecked": _unchecked(expected, ordinary, hard),
    }
    if expected.allowance:
        worst = np.max([result.differences for result in results], axis=0)
        pairs = zip(worst, expected.allowance, strict=True)
        record["Quantisation"] = [{"Difference": float(f"{d:.3g}"), "Allowed": float(f"{a:.3g}")} for d, a in pairs]
    return record


def _may_round_otherwise(source: SourceModel, case: Case) -> bool:
    """Whether the device's rounding, which is not its twin's, could fail the self-test on this case."""
    floats = [output for output in case.outputs if output.dtype.kind == "f"]
    return has_steps(source.graph) or any(np.abs(output).max(initial=0) < TOLERANCE for output in floats)


@dataclass(frozen=True)
class _LevelCheck:
    runner: Runner
    hard_runner: Runner
    ordinary: _Findings
    hard: _Findings


def _check_level(build: Build, expected: Expected, judge: Judge, work: Path, progress: Progress) -> _LevelCheck:
    try:
        runner = choose_runner(build, expected.ordinary, work, progress)
        ordinary = _run_cases(runner, judge, progress)
        hard_runner = runner_for_hard_cases(runner, build, expected.hard, work, progress)
        hard = _run_cases(hard_runner, judge, progress)
    except ModelError as error:
        raise VerificationError(f"The artifact fails where {expected.reference} succeeds: {error}") from error
    if not ordinary.agreed:
        raise VerificationError("Rounding alone decides the outputs' sizes on these inputs. Give --sample-inputs.")
    return _LevelCheck(runner, hard_runner, ordinary, hard)


def check(
    source: SourceModel, builds: Sequence[Build], samples: Sequence[Inputs], work: Path, progress: Progress
) -> Verdict:
    """`builds` are one entry at each level. The record describes the first, and has the largest error of any."""
    build = builds[0]
    ties = NearTies(source.graph, source.folder)
    tolerance = _tolerance(build.graph)
    expected = expected_outputs(source, build, samples, ties, half=tolerance == HALF_TOLERANCE)
    names = [name for name, _ in build.graph.outputs]
    has_data_sizes = any(node.symbols_set() for node in build.graph.walk())
    judge = Judge(names, expected.reference, tolerance, ties, has_data_sizes)

    first = _check_level(build, expected, judge, work, progress)
    record = _record(first.runner.mode, tolerance, expected, first.ordinary, first.hard)
    modes = {build.target.cpu.level: first.runner.mode}
    # Hard cases are sensitive to rounding, so the self-test gets them only where it will round as they were run.
    same_bits = first.hard_runner.mode != "host-twin" and build.target.gpu is None
    for other in builds[1:]:
        with at_level(other.target.cpu):
            found = _check_level(other, expected, judge, work, progress)
        error = _record(found.runner.mode, tolerance, expected, found.ordinary, found.hard)["Error"]
        record["Error"] = max(record["Error"] or 0.0, error or 0.0)
        modes[other.target.cpu.level] = found.runner.mode
        same_bits &= found.hard_runner.mode != "host-twin"
        del found  # and so its prepared weights leave memory
    if len(builds) > 1:
        record["Levels"] = modes

    for case in first.ordinary.cases:
        if "host-twin" in modes.values() and _may_round_otherwise(source, case):
            case.slack = case.slack or ties.slack(case.inputs)
    failing = dict.fromkeys(statement.message for statement in walk(build.program.body) if isinstance(statement, Fail))
    return Verdict(
        record=record,
        cases=[*first.ordinary.cases, *(first.hard.cases if same_bits else ())],
        notes=[*first.runner.notes, *(f"A run will fail in {message}." for message in failing)],
        hard=first.hard.cases,
        quick_run=None if first.hard_runner.mode == "emulated" else first.hard_runner.run,
    )
