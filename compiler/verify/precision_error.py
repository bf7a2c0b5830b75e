"""How far an artifact of reduced precision is from its float32 source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compiler.errors import InputError
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.source import Reference, SourceModel
from compiler.precision.answers import changed_answers, largest_error
from compiler.precision.reduce import Reduction
from compiler.verify.cases import Case, answer
from compiler.verify.check import Verdict
from compiler.verify.judge import TOLERANCE, Judge
from compiler.verify.near_ties import NearTies


def _check_conversion(source: SourceModel, reference: Reference, cases: Sequence[Case]) -> None:
    """Verification saw only the converted graph, so this compares that graph with the source."""
    converted = open_converted_reference(source.graph, reference.name)
    names = [output.name for output in source.graph.graph.output]
    judge = Judge(names, reference.name, TOLERANCE, NearTies(source.graph, source.folder), has_data_sizes=True)
    for case in cases:
        try:
            exact = answer(reference, case.inputs, case.from_user)
        except InputError:
            continue
        judge(replace(exact, hardness=case.hardness), converted.run(case.inputs))


def record_precision_error(reduction: Reduction, verdict: Verdict) -> None:
    """Adds Float32Error and Answers to the record. Without samples, the generated cases stand in for them."""
    exact = reduction.exact
    samples = reduction.measuring
    ordinary = [case for case in verdict.cases if not case.hardness]
    inputs = samples or [case.inputs for case in ordinary]
    run = verdict.quick_run or reduction.reduced.open_reference().run
    ours = [run(sample) for sample in inputs]
    reference = exact.open_reference()
    theirs = [answer(reference, sample, from_user=bool(samples)).outputs for sample in inputs]
    if not reference.name.startswith("ONNX Runtime"):
        _check_conversion(exact, reference, [ordinary[0], *verdict.hard])
    verdict.record["Float32Error"] = float(f"{largest_error(ours, theirs):.3g}")
    if reduction.float_layers:
        verdict.record["FloatLayers"] = reduction.float_layers
    answers = changed_answers(exact.graph.graph, ours, theirs) if samples else None
    if answers:
        verdict.record["Answers"] = answers
