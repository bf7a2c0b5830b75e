"""A neo-compile artifact as a model of Triton's Python backend. `neo-compile export-triton` copies it as model.py."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from compiler.runtime.generator import Generator
from compiler.serving.failures import Refusal, as_refusal
from compiler.serving.loading import LazyModel, Loaded, Memory, check_runs_here
from compiler.serving.merging import Arrays, answer_all
from compiler.serving.sentences import translate_all

ARTIFACT = Path(__file__).resolve().with_name("artifact")


class TritonPythonModel:
    """Triton's dynamic batcher gathers the waiting requests, but leaves merging them to the model."""

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        given = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        idle, threads = given.get("idle_unload"), given.get("threads")
        _check_numpy()
        check_runs_here(ARTIFACT)
        self._max_rows = config["max_batch_size"]
        self._memory = Memory(float(idle) if idle else None, listener=self._log)
        self._model = LazyModel(config["name"], lambda: ARTIFACT, self._memory, int(threads) if threads else None)

    def execute(self, requests: list[Any]) -> list[Any]:
        responses: list[Any] = [None] * len(requests)
        try:
            with self._model.use() as model:
                if isinstance(model.model, Generator):
                    return self._translate(model.model, requests)
                inputs = ((number, _inputs(model, request)) for number, request in enumerate(requests))
                for results in answer_all(model, inputs, self._max_rows, self._log_batch):
                    for number, result in results:
                        responses[number] = self._response(model, requests[number], result)
        except Exception as error:
            return [_failure(as_refusal(error)) if response is None else response for response in responses]
        return responses

    def _translate(self, model: Generator, requests: list[Any]) -> list[Any]:
        self._log_batch(len(requests))
        given = [triton.get_input_tensor_by_name(request, "INPUT_TEXT_TOKENIZED").as_numpy() for request in requests]
        return [
            _failure(texts)
            if isinstance(texts, Refusal)
            else triton.InferenceResponse([triton.Tensor("OUTPUT_TEXT", texts)])
            for texts in translate_all(model, given)
        ]

    def finalize(self) -> None:
        self._memory.close()

    def _response(self, model: Loaded, request: Any, result: Arrays | Refusal) -> Any:
        if isinstance(result, Refusal):
            return _failure(result)
        wanted, least_rank = request.requested_output_names(), 2 if self._max_rows else 1  # Triton has no scalars
        tensors = [
            triton.Tensor(spec["name"], array[..., None] if array.ndim < least_rank else array)
            for spec, array in zip(model.outputs, result, strict=True)
            if spec["name"] in wanted
        ]
        return triton.InferenceResponse(output_tensors=tensors)

    @staticmethod
    def _log(name: str, event: str, why: str) -> None:
        write = triton.Logger.log_warn if event == "load_failed" else triton.Logger.log_info
        write(f"neo-compile: {name!a} {event}" + (f" {why!a}" if why else ""))

    @staticmethod
    def _log_batch(requests: int) -> None:
        if requests > 1:
            triton.Logger.log_verbose(f"neo-compile: merged {requests} requests")


def _check_numpy() -> None:
    """A backend that was built for numpy 1 takes numpy 2's elements to have no size, and says nothing."""
    probe = np.arange(4, dtype=np.float32)
    # Made as an input is. numpy's own DLPack capsule would crash the backend.
    if not np.array_equal(triton.Tensor.from_dlpack("copy", triton.Tensor("probe", probe)).as_numpy(), probe):
        found = f"numpy {np.__version__}, in {Path(np.__file__).parent}"
        raise triton.TritonModelException(f"This Triton's Python backend garbles the arrays of {found}. Use numpy<2.")


def _inputs(model: Loaded, request: Any) -> Arrays:
    arrays = [triton.get_input_tensor_by_name(request, spec["name"]).as_numpy() for spec in model.inputs]
    return [x if spec["shape"] else np.reshape(x, ()) for spec, x in zip(model.inputs, arrays, strict=True)]


def _failure(refusal: Refusal) -> Any:
    code = triton.TritonError.INVALID_ARG if refusal.status < 500 else triton.TritonError.INTERNAL
    return triton.InferenceResponse(output_tensors=[], error=triton.TritonError(str(refusal), code))
