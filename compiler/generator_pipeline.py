"""The stages of a job whose model generates text. Such a model is described by its loader, so nothing is imported."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.codegen.target_choice import chosen_target
from compiler.errors import InputError
from compiler.importer.tvm_startup import load_tvm
from compiler.loaders.source import ScoredText, SourceGenerator
from compiler.precision.generators import MOST_DIVERGENCE, Rounding, round_to_int8
from compiler.request.compiler_options import notes_on
from compiler.request.frameworks import Framework
from compiler.request.job import CompileResult, Job, Report
from compiler.system.heap import trim_heap
from compiler.targets import Target

if TYPE_CHECKING:
    from compiler.codegen.levels import Level


@dataclass(frozen=True)
class PreparedGenerator:
    framework: Framework
    source: SourceGenerator
    texts: list[ScoredText] | None  # None until something needs them
    rounding: Rounding


def prepare(job: Job, framework: Framework, source: SourceGenerator, report: Report) -> PreparedGenerator:
    refused = {
        "--input-shape": job.config.inputs,
        "--sample-inputs": job.sample_inputs,
        "--precision bfloat16": job.precision == "bfloat16",
    }
    for option in filter(refused.get, refused):
        raise InputError(f"{option} does not apply to a model that generates text. Leave it out.")
    report("import")
    if not job.reduced_precision:
        return PreparedGenerator(framework, source, None, Rounding())
    texts = source.score_texts()
    return PreparedGenerator(framework, source, texts, round_to_int8(source.network, texts, MOST_DIVERGENCE))


def _lower(model: PreparedGenerator, target: Target) -> list[Level]:
    from compiler.codegen.levels import Level, choose_levels
    from compiler.lowering.generators.entries import lowering_of

    programs_for = lowering_of(model.source.network, model.source.search, model.rounding.matrices)
    return list(choose_levels(target, lambda cpu: Level(target, programs_for(cpu))))


def build(job: Job, model: PreparedGenerator, work: Path, report: Report) -> CompileResult:
    load_tvm()
    from compiler.codegen.build import generate, link
    from compiler.packaging.generators import describe_generator, generator_notes
    from compiler.packaging.package import add_tokenizer, measure_sizes, package
    from compiler.verify.generators import GeneratorBuild, GeneratorVerdict, check_generator

    report("optimise")
    trim_heap()
    source = model.source
    target = chosen_target(job)
    levels = _lower(model, target)

    generated = generate(levels, work / "objects", partial(report, "generate"))
    generated.dump(job.dump_ir)
    trim_heap()  # the packed weights have moved to their file

    report("link")
    folder = work / "artifact"
    link(generated, target.cpu, folder)
    metadata = describe_generator(job, model.framework, source, model.rounding, levels, folder)
    add_tokenizer(source.tokenizer, metadata, folder)

    verdict = GeneratorVerdict(metadata["Verification"])
    if job.verify:
        report("verify")
        built = GeneratorBuild(source, levels[0], folder, metadata)
        bound = MOST_DIVERGENCE if job.reduced_precision else None
        verdict = check_generator(built, levels, model.texts or source.score_texts(), bound, work)

    report("package")
    metadata["Verification"] = verdict.record
    archive = package(folder, target.cpu, metadata, verdict.stored, job.build_time)
    sizes = measure_sizes(source.files, folder, target.cpu, archive)
    notes = [*source.notes, *notes_on(job.options, model.framework, target), *generator_notes(metadata, target)]
    return CompileResult(archive, metadata, sizes, [*notes, *verdict.notes])
