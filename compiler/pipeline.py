"""The stages of a job, in order. They run in the worker process."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from compiler.artifact.samples import read_samples
from compiler.codegen.target_choice import check_target, chosen_target
from compiler.importer.converted import Converted, import_model
from compiler.loaders.base import read_source
from compiler.loaders.detect import is_model
from compiler.loaders.factory import choose_loader
from compiler.loaders.source import LoadSettings, SourceModel
from compiler.request.compiler_options import notes_on
from compiler.request.frameworks import Framework
from compiler.request.job import CompileResult, Job, Report
from compiler.system.dumps import dump
from compiler.system.locations import local
from compiler.unpack.archive import model_files


def compile_job(job: Job, work: Path, report: Report) -> CompileResult:
    """Runs every stage in this process, and leaves the artifact in `work`, both packed and unpacked."""
    check_target(job)
    return build(job, convert(job, work, report), work, report)


def load(job: Job, work: Path, report: Report) -> tuple[Framework, SourceModel]:
    report("unpack")
    files = model_files(local(job.model), work / "model", is_model)
    report("load")
    loader = choose_loader(files, job.framework, job.config)
    return loader.framework, read_source(loader, LoadSettings(job.options, job.trust_model, job.samples_path))


def convert(job: Job, work: Path, report: Report) -> Converted:
    """Runs the stages that a model's targets share. They may depend only on what `Job.conversion` names."""
    framework, source = load(job, work, report)
    samples = read_samples(job.samples_path, source.inputs)
    report("import")
    from compiler.precision.reduce import apply_precision

    reduction = None
    if job.reduced_precision:
        source, reduction = apply_precision(source, job.reduced_precision, samples, chosen_target(job).cpu)
    return Converted(framework, samples, reduction, *import_model(source))


def build(job: Job, model: Converted, work: Path, report: Report) -> CompileResult:
    """Runs the stages for one target. They need TVM, which is imported late so that a bad model is refused quickly."""
    from compiler.codegen.build import Build, generate, link
    from compiler.codegen.placement import try_gpu
    from compiler.lowering.lower import lower
    from compiler.lowering.overwrite_residuals import overwrite_residuals
    from compiler.packaging.metadata import describe_build, prove_rows
    from compiler.packaging.package import measure_sizes, package
    from compiler.passes import optimise, specialise
    from compiler.verify.cases import stored_arrays
    from compiler.verify.stage import verify

    graph = model.take_graph(job.dump_ir)
    report("optimise")
    target = chosen_target(job)
    rows = prove_rows(graph)
    optimise(graph)
    program, device_notes = try_gpu(graph, target)
    if program is None:
        specialise(graph, target.cpu, job.precision)
        program = lower(graph, target.cpu)
        overwrite_residuals(program)
    dump(job.dump_ir, "3-optimised.txt", graph)

    generated = generate(program, target, work / "objects", partial(report, "generate"))
    generated.dump(job.dump_ir)

    report("link")
    built = Build(graph, program, target, work / "artifact")
    link(generated, target.cpu, built.folder)
    metadata = describe_build(job, model, built, rows)

    verdict = verify(job, model, built, metadata, work, report)

    report("package")
    metadata["Verification"] = verdict.record
    archive = package(built.folder, metadata, stored_arrays(verdict.cases, job.keep_samples), job.build_time)
    sizes = measure_sizes(model.source.files, built, archive)
    notes = [*model.source.notes, *notes_on(job.options, model.framework, target), *device_notes, *verdict.notes]
    return CompileResult(archive, metadata, sizes, notes, verdict.latency_ms, verdict.latency_shapes)
