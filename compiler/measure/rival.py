"""The source framework's side of `bench --against`. It runs in the worker."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from compiler.artifact.measures import element_errors
from compiler.artifact.samples import Inputs
from compiler.errors import InputError, first_line
from compiler.loaders.source import Reference, SourceModel
from compiler.pipeline import load
from compiler.request.frameworks import Framework
from compiler.request.job import Job, Report
from compiler.system.blame import raise_if_ours
from compiler.system.timing import run_times

# Their references run one operator at a time.
_EAGER = (Framework.PYTORCH, Framework.HUGGINGFACE, Framework.KERAS)


def _tuned_session(source: SourceModel, inputs: Inputs, threads: int) -> Callable[[Any], list[np.ndarray]]:
    """ONNX Runtime at its best, with fixed shapes and every optimisation. Verification runs it with neither."""
    import onnxruntime

    model = onnx.ModelProto.FromString(source.graph.SerializeToString())
    for value in (value for value in model.graph.input if value.name in inputs):
        for dim, extent in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=False):
            dim.dim_value = extent
    for node in model.graph.node:  # a converted layer's nodes share its name, which ONNX Runtime forbids
        node.name = ""
    del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(source.folder))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda arrays: session.run(None, arrays)


def _tuned_interpreter(source: SourceModel, inputs: Inputs, threads: int) -> Callable[[Any], list[np.ndarray]]:
    """LiteRT with its default delegate. Verification uses its slower, plainer kernels."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(source.files[0]), num_threads=threads)
    slots = {spec.name: slot for spec, slot in zip(source.inputs, interpreter.get_input_details(), strict=True)}
    for name, slot in slots.items():
        interpreter.resize_tensor_input(slot["index"], inputs[name].shape)
    interpreter.allocate_tensors()
    outputs = [slot["index"] for slot in interpreter.get_output_details()]

    def run(arrays: Inputs) -> list[np.ndarray]:
        for name, slot in slots.items():
            interpreter.set_tensor(slot["index"], arrays[name])
        interpreter.invoke()
        return list(map(interpreter.get_tensor, outputs))

    return run


def _difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float | None:
    """By verification's measure. None where it is unbounded, as between unequal labels."""
    shapes = [[list(output.shape) for output in side] for side in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"The artifact was not made from this model: its outputs have the shapes {shapes[0]}, not {shapes[1]}."
        )
    worst = max(float(element_errors(a, b).max(initial=0)) for a, b in zip(ours, theirs, strict=True))
    return float(f"{worst:.3g}") if np.isfinite(worst) else None


class Rival:
    def open(
        self, job: Job, work: Path, inputs: Inputs, ours: list[np.ndarray], threads: int, report: Report
    ) -> dict[str, Any]:
        """Gives the threads that it really has: the other frameworks' references are bound to one."""
        framework, source = load(job, work, report)
        if not isinstance(source, SourceModel):
            raise InputError("The artifact was not made from this model, which generates text.")
        reference = source.open_reference()
        report("measure")
        try:
            if reference.name.startswith("ONNX Runtime"):
                reference = Reference(reference.name, _tuned_session(source, inputs, threads))
            elif framework is Framework.TFLITE:
                reference = Reference(reference.name.partition("'")[0], _tuned_interpreter(source, inputs, threads))
            elif framework in (Framework.PYTORCH, Framework.HUGGINGFACE):
                sys.modules["torch"].set_num_threads(threads)
            else:
                threads = 1
            self._run, self._inputs = reference.run, {spec.name: inputs[spec.name] for spec in source.inputs}
            theirs = self._run(self._inputs)
        except Exception as error:  # each framework raises its own kinds
            raise_if_ours(error)
            raise InputError(f"{reference.name} cannot run the model on these inputs: {first_line(error)}") from error
        name = f"{reference.name} (eager)" if framework in _EAGER else reference.name
        return {"Name": name, "Threads": threads, "Difference": _difference(ours, theirs)}

    def time(self, seconds: float, report: Report) -> list[float]:
        report("measure")
        return run_times(self._run, self._inputs, seconds).tolist()
