"""The calls that a job makes to its worker process. This code runs in that process."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from compiler import pipeline
from compiler.codegen.target_choice import check_target
from compiler.errors import InputError
from compiler.generator_pipeline import PreparedGenerator
from compiler.importer.converted import Converted, import_model
from compiler.loaders.source import SourceGenerator
from compiler.request.frameworks import Framework
from compiler.request.input_config import config_for
from compiler.request.job import CompileResult, Job, Report


def _describe_generator(framework: Framework, source: SourceGenerator) -> dict[str, Any]:
    described = {"Kind": "model", "Framework": framework.name, **source.signature, "Generation": source.settings}
    return described | {"DataInputConfig": None, "Problem": None}


class Compiler:
    """Compiles jobs that share a `Job.conversion`, and converts their model only once."""

    def __init__(self) -> None:
        self._model: Converted | PreparedGenerator | None = None

    def compile(self, job: Job, work: Path, last: bool, report: Report) -> CompileResult:
        if last and self._model is None:
            return pipeline.compile_job(job, work, report)
        check_target(job)
        self._model = self._model or pipeline.convert(job, work, report)
        if isinstance(self._model, Converted):
            for entry in (self._model, *self._model.entries.values()):
                entry.more_targets = not last
        return pipeline.build(job, self._model, work, report)

    def describe(self, job: Job, work: Path, report: Report) -> dict[str, Any]:
        """Returns what `inspect` says of a model. One that cannot be imported is still described, with the reason."""
        framework, source = pipeline.load(job, work, report)
        if isinstance(source, SourceGenerator):
            return _describe_generator(framework, source)
        report("import")
        problem = None
        try:
            *_, graph = import_model(source)
            outputs = graph.signature(source.details)["Outputs"]
        except InputError as error:
            problem = str(error)
            outputs = [{"name": output.name} for output in source.graph.graph.output]
        return {
            "Kind": "model",
            "Framework": framework.name,
            "Inputs": [spec.to_json() | source.details.get(spec.name, {}) for spec in source.inputs],
            "Outputs": outputs,
            "DataInputConfig": config_for(source.inputs),
            "Problem": problem,
        }
