"""The reference for an ONNX graph."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from compiler.errors import InputError, first_line
from compiler.loaders.source import Reference
from compiler.onnx_tools.graphs import all_nodes
from compiler.onnx_tools.own_operators import evaluator, uses_own_operators
from compiler.onnx_tools.session import folder_if_needed, open_session
from compiler.system.blame import raise_if_ours

_THREADS = 2  # the same on every machine, since their number can change the rounding of what the self-test stores
# The model is valid, but ONNX Runtime has no kernel for one of its types, or is older than it.
_BEYOND_RUNTIME = ("NOT_IMPLEMENTED", "Unsupported model IR version", "official support")


def _stand_in(model: onnx.ModelProto, folder: Path) -> Reference:
    whole = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.load_external_data_for_model(whole, str(folder))
    numpy_model = evaluator(whole)

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(output) for output in numpy_model.run(None, dict(inputs))]

    return Reference(f"the evaluator of onnx {onnx.__version__} (ONNX Runtime cannot run this model)", run)


def open_onnx_reference(model: onnx.ModelProto, folder: Path) -> Reference:
    for node in model.graph.node:
        if node.op_type == "TopK":  # unsorted, any order is right; ours is the sorted one
            for attribute in node.attribute:
                attribute.i = 1 if attribute.name == "sorted" else attribute.i
    try:
        try:
            session = open_session(model.SerializeToString(), folder_if_needed(model, folder), threads=_THREADS)
        except Exception as error:
            if any(sign in str(error) for sign in _BEYOND_RUNTIME):
                return _stand_in(model, folder)
            raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise_if_ours(error)
        raise InputError(f"Framework cannot load the model. ONNX Runtime says: {first_line(error)}") from error
    return Reference(f"ONNX Runtime {version('onnxruntime')}", lambda inputs: session.run(None, dict(inputs)))


def open_converted_reference(model: onnx.ModelProto, framework: str) -> Reference:
    """For a framework that is not installed. It checks our kernels; only the tests check the conversion."""
    if uses_own_operators(model):
        numpy_model = evaluator(model)
        name = f"numpy on the graph converted from {framework}"
        return Reference(name, lambda inputs: list(map(np.asarray, numpy_model.run(None, dict(inputs)))))
    unnamed = onnx.ModelProto.FromString(model.SerializeToString())
    for node in all_nodes(unnamed.graph):  # a layer's nodes share its name, which ONNX Runtime forbids
        node.name = ""
    reference = open_onnx_reference(unnamed, Path())
    return Reference(f"{reference.name} on the graph converted from {framework}", reference.run)
