"""The stages of a job, in order. They run in the worker process."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from compiler import generator_pipeline
from compiler.artifact.samples import Inputs, read_samples
from compiler.codegen.target_choice import check_target, chosen_target
from compiler.generator_pipeline import PreparedGenerator
from compiler.importer.converted import Converted, import_model
from compiler.loaders.base import read_source
from compiler.loaders.detect import is_model
from compiler.loaders.factory import choose_loader
from compiler.loaders.source import LoadSettings, SourceGenerator, SourceModel
from compiler.request.compiler_options import notes_on
from compiler.request.frameworks import Framework
from compiler.request.job import CompileResult, Job, Report
from compiler.runtime.loaded import BROADCASTING_ENTRY
from compiler.system.locations import local
from compiler.targets.cpus import SSE2
from compiler.unpack.archive import model_files


def compile_job(job: Job, work: Path, report: Report) -> CompileResult:
    """Runs every stage in this process, and leaves the artifact in `work`, both packed and unpacked."""
    check_target(job)
    return build(job, convert(job, work, report), work, report)


def load(job: Job, work: Path, report: Report) -> tuple[Framework, SourceModel | SourceGenerator]:
    report("unpack")
    files = model_files(local(job.model), work / "model", is_model)
    report("load")
    loader = choose_loader(files, job.framework, job.config)
    return loader.framework, read_source(loader, LoadSettings(job.options, job.trust_model, job.samples_path))


def _stand_ins(source: SourceModel) -> list[Inputs]:
    source, _, graph = import_model(source)
    from compiler.verify.stand_ins import generated_inputs

    return generated_inputs(source, graph, SSE2)


def convert(job: Job, work: Path, report: Report) -> Converted | PreparedGenerator:
    """Runs the stages that a model's targets share. They may depend only on what `Job.conversion` names."""
    framework, source = load(job, work, report)
    if isinstance(source, SourceGenerator):
        return generator_pipeline.prepare(job, framework, source, report)
    samples = read_samples(job.samples_path, source.inputs)
    report("import")
    from compiler.precision.reduce import apply_precision

    reduction = None
    if job.reduced_precision:
        source, reduction = apply_precision(source, job, samples, chosen_target(job), partial(_stand_ins, source))
    model = Converted(framework, samples, reduction, *import_model(source))
    for name, entry in {} if reduction else source.entries.items():
        unrounded = read_samples(job.samples_path, entry.inputs, entry.optional_columns)
        model.entries[name] = Converted(framework, unrounded, None, *import_model(entry))
    if framework is Framework.ONNX and not reduction:
        model.add_broadcasting_entry()
    return model


def build(job: Job, model: Converted | PreparedGenerator, work: Path, report: Report) -> CompileResult:
    """Runs the stages for one target. They need TVM, which is imported late so that a bad model is refused quickly."""
    if isinstance(model, PreparedGenerator):
        return generator_pipeline.build(job, model, work, report)
    from compiler.codegen.build import generate, link
    from compiler.codegen.placement import plan
    from compiler.packaging.metadata import describe_build
    from compiler.packaging.package import add_tokenizer, measure_sizes, package
    from compiler.verify.cases import stored_arrays
    from compiler.verify.stage import verify

    report("optimise")
    target = chosen_target(job)
    if target.gpu:  # a GPU runs one entry
        model = model.without(BROADCASTING_ENTRY)
    planned = plan(model, target, job.precision, job.dump_ir)

    generated = generate(planned.levels, work / "objects", partial(report, "generate"))
    generated.dump(job.dump_ir)

    report("link")
    folder = work / "artifact"
    link(generated, target.cpu, folder)
    metadata = describe_build(job, model, planned.levels, planned.rows, folder)

    verdict = verify(job, model, planned.levels, folder, metadata, report)

    report("package")
    metadata["Verification"] = verdict.record
    add_tokenizer(model.source.tokenizer, metadata, folder)
    archive = package(folder, target.cpu, metadata, stored_arrays(verdict.cases, job.keep_samples), job.build_time)
    sizes = measure_sizes(model.source.files, folder, target.cpu, archive)
    notes = [*model.source.notes, *notes_on(job.options, model.framework, target), *planned.notes, *verdict.notes]
    return CompileResult(archive, metadata, sizes, notes, verdict.latency_ms, verdict.latency_shapes)
