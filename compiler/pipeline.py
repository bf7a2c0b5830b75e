"""The stages of a job, in the worker process. TVM is imported late, so that bad input is refused quickly."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.artifact.samples import Inputs, read_samples
from compiler.errors import InputError
from compiler.gpu import nvrtc
from compiler.importer.tvm_startup import load_tvm
from compiler.ir.graph import Graph
from compiler.loaders.base import read_source
from compiler.loaders.detect import is_model
from compiler.loaders.factory import choose_loader
from compiler.loaders.source import LoadSettings, SourceModel
from compiler.packaging.metadata import provenance, row_metadata, runtime_metadata, write_metadata
from compiler.packaging.package import package
from compiler.precision.support import check_target
from compiler.request.compiler_options import allows_winograd, cpu_options, notes_on
from compiler.request.frameworks import Framework
from compiler.request.input_config import config_for
from compiler.request.job import ARCHIVE_NAME, Job
from compiler.runtime import Model
from compiler.system.locations import local
from compiler.system.timing import run_times
from compiler.targets import Device, Gpu, Target
from compiler.unpack.archive import model_files

if TYPE_CHECKING:
    from compiler.precision.reduce import Reduction

Report = Callable[..., None]  # a stage, and optionally the steps done and the steps in all
LATENCY_SECONDS = 0.2


def _dump(job: Job, name: str, content: object) -> None:
    if job.dump_ir:
        job.dump_ir.mkdir(parents=True, exist_ok=True)
        (job.dump_ir / name).write_text(content.read_text() if isinstance(content, Path) else str(content))


def load(job: Job, work: Path, report: Report) -> tuple[Framework, SourceModel]:
    report("unpack")
    files = model_files(local(job.model), work / "model", is_model)
    report("load")
    loader = choose_loader(files, job.framework, job.config)
    return loader.framework, read_source(loader, LoadSettings(job.options, job.trust_model, job.samples_path))


def _import(source: SourceModel) -> tuple[SourceModel, Any, Graph]:
    load_tvm()
    from compiler.importer.source_model import import_source

    return import_source(source)


@dataclass(frozen=True)
class _Converted:
    """What a model's targets share. It may depend only on what `Job.conversion` names."""

    framework: Framework
    source: SourceModel
    samples: list[Inputs]
    reduction: Reduction | None
    module: Any  # Relax, kept only while another target will need it


def _convert(job: Job, work: Path, report: Report) -> tuple[_Converted, Graph]:
    framework, source = load(job, work, report)
    samples = read_samples(job.samples_path, source.inputs) if job.samples_path else []
    report("import")
    from compiler.precision.reduce import reduce_precision

    reduction = None
    if job.reduced_precision:
        reduction = reduce_precision(source, job.reduced_precision, samples, _with_chosen_cpu(job).cpu)
        if reduction is None:
            source = replace(source, notes=[*source.notes, "The model is quantised already, and was left as it is."])
    imported, module, graph = _import(reduction.reduced if reduction else source)
    return _Converted(framework, imported, samples, reduction, module), graph


def _check_cuda(gpu: Gpu) -> None:
    nvrtc.library()
    if gpu.code:
        nvrtc.check_code(gpu.code)


def _with_chosen_cpu(job: Job) -> Target:
    mcpu, mattr = cpu_options(job.options)
    if not mcpu and not mattr:
        return job.target
    load_tvm()
    from compiler.codegen.llvm import choose_cpu

    return replace(job.target, cpu=choose_cpu(job.target.cpu, mcpu, mattr))


def _build(job: Job, converted: _Converted, graph: Graph, work: Path, report: Report) -> dict[str, Any]:
    framework, source, samples = converted.framework, converted.source, converted.samples
    from compiler.codegen.build import GPU_SOURCE, generate, link
    from compiler.codegen.placement import place
    from compiler.passes import optimise
    from compiler.verify.cases import stored_arrays
    from compiler.verify.check import SKIPPED, Verdict, verify
    from compiler.verify.precision_error import measure_error
    from compiler.verify.runners import Build

    report("optimise")
    target = _with_chosen_cpu(job)
    rows = row_metadata(graph)
    optimise(graph)
    program, placement_notes = place(graph, target, allows_winograd(job.options), job.precision == "bfloat16")
    _dump(job, "3-optimised.txt", graph)

    generated = generate(program, target, work / "objects", partial(report, "generate"))
    _dump(job, "4-driver.c", generated.driver)
    if program.device is not Device.CPU:
        _dump(job, "5-kernels.cl", generated.driver.with_name(GPU_SOURCE))

    report("link")
    folder, archive, runtime = work / "artifact", work / ARCHIVE_NAME, target.cpu.architecture.runtime_name
    link(generated, target.cpu, folder)
    metadata = runtime_metadata(graph, target, program.device, source.details) | rows
    metadata |= provenance(job, framework, source.files, folder)
    write_metadata(metadata, folder)

    verdict, latency = Verdict(SKIPPED), None
    if job.verify:
        report("verify")
        verdict = verify(source, Build(graph, program, target, folder), samples, work, partial(report, "verify"))
        if converted.reduction:
            verdict.record.update(measure_error(converted.reduction, verdict))
    if verdict.record["Mode"] == "native":
        with Model(folder) as model:
            latency = round(float(np.median(run_times(model.run, verdict.cases[0].inputs, LATENCY_SECONDS))), 4)

    report("package")
    metadata["Verification"] = verdict.record
    write_metadata(metadata, folder)
    package(folder, stored_arrays(verdict.cases, job.keep_samples), archive, runtime, job.build_time)
    files = {
        "Source": source.files,
        "Artifact": [archive],
        "Code": [folder / "compiled.so", folder / runtime],
        "Weights": [folder / "compiled.params"],
    }
    return {
        "metadata": metadata,
        "latency_ms": latency,
        "latency_shapes": [list(x.shape) for x in verdict.cases[0].inputs.values()] if latency else [],
        "sizes": {name: sum(path.stat().st_size for path in paths) for name, paths in files.items()},
        "notes": [*source.notes, *notes_on(job.options, framework, target), *placement_notes, *verdict.notes],
    }


class Pipeline:
    """Compiles jobs that share a `conversion`, and converts their model once."""

    def __init__(self) -> None:
        self._converted: _Converted | None = None

    def compile(self, job: Job, work: Path, last: bool, report: Report) -> dict[str, Any]:
        """Leaves the artifact in `work`, packed and unpacked. Returns the fields of a CompileResult."""
        if job.target.gpu and job.target.gpu.device is Device.CUDA:
            _check_cuda(job.target.gpu)
        if job.reduced_precision:
            check_target(_with_chosen_cpu(job), job.reduced_precision)
        if self._converted is None:
            self._converted, graph = _convert(job, work, report)
        else:
            from compiler.importer.relax_to_graph import relax_to_graph

            gc.collect()  # the last target's graph
            graph = relax_to_graph(self._converted.module)  # the passes rewrite a graph in place
        _dump(job, "1-relax.txt", self._converted.module)
        _dump(job, "2-imported.txt", graph)
        if last:  # the module holds a copy of the weights
            self._converted = replace(self._converted, module=None)
        return _build(job, self._converted, graph, work, report)

    def describe(self, job: Job, work: Path, report: Report) -> dict[str, Any]:
        """What `inspect` says of a model. One that cannot be imported is still described, with the reason."""
        framework, source = load(job, work, report)
        report("import")
        try:
            outputs, problem = _import(source)[2].signature(source.details)["Outputs"], None
        except InputError as error:
            outputs, problem = [{"name": output.name} for output in source.graph.graph.output], str(error)
        return {
            "Kind": "model",
            "Framework": framework.name,
            "Inputs": [spec.to_json() | source.details.get(spec.name, {}) for spec in source.inputs],
            "Outputs": outputs,
            "DataInputConfig": config_for(source.inputs),
            "Problem": problem,
        }


def compile_job(job: Job, work: Path, report: Report) -> dict[str, Any]:
    """One job, in this process."""
    return Pipeline().compile(job, work, True, report)
