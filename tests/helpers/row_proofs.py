"""Takes a model as far as the graph that the proof of independent rows reads, which is much quicker than compiling."""

import tempfile
from pathlib import Path

import onnx

from compiler import pipeline
from compiler.importer.source_model import import_source
from compiler.request.job import Job


def imported(model, **options):
    """`model` is a file's path, or an ONNX model."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx") if isinstance(model, onnx.ModelProto) else model
        if path is not model:
            onnx.save(model, path)
        _, source = pipeline.load(Job.create(path, **options), Path(folder), lambda *progress: None)
        return import_source(source)[2]
