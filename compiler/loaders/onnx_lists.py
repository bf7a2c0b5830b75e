"""Makes an ONNX output that is a list of a fixed length into an output for each of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError, first_line
from compiler.loaders.onnx_reference import open_onnx_reference
from compiler.system.blame import raise_if_ours

_TRIED_SIZES = (2, 3, 32, 64)


def _lengths(model: onnx.ModelProto, folder: Path, inputs: Sequence[TensorSpec]) -> set[tuple[int, ...]]:
    """Those of its outputs that are lists, in runs of a few sizes."""
    reference = open_onnx_reference(model, folder)
    found = set()
    failures = []
    for size in _TRIED_SIZES:
        arrays = {
            spec.name: np.ones([size if isinstance(n, str) else n for n in spec.shape], spec.dtype) for spec in inputs
        }
        try:
            found.add(tuple(len(output) for output in reference.run(arrays) if isinstance(output, list)))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_ours(error)
            failures.append(error)
    if not found:
        raise InputError(f"The model returns a list, whose length cannot be found: {first_line(failures[0])}")
    return found


def _split_output(graph: onnx.GraphProto, name: str, length: int) -> list[onnx.ValueInfoProto]:
    """Each position is looked up by the list's length, so that a run fails if that is ever another."""
    graph.initializer.append(numpy_helper.from_array(np.array([length], np.int64), f"{name}/usual"))
    graph.node.append(helper.make_node("SequenceLength", [name], [f"{name}/length"]))
    graph.node.append(helper.make_node("Sub", [f"{name}/length", f"{name}/usual"], [f"{name}/excess"]))
    graph.node.append(helper.make_node("Abs", [f"{name}/excess"], [f"{name}/difference"]))
    for number in range(length):
        item = f"{name}.{number}"
        graph.initializer.append(numpy_helper.from_array(np.array([number], np.int64), f"{item}/place"))
        graph.node.append(helper.make_node("Gather", [f"{item}/place", f"{name}/difference"], [f"{item}/at"]))
        graph.node.append(helper.make_node("SequenceAt", [name, f"{item}/at"], [item], item))
    return [helper.make_empty_tensor_value_info(f"{name}.{number}") for number in range(length)]


def split_list_outputs(model: onnx.ModelProto, folder: Path, inputs: Sequence[TensorSpec]) -> None:
    """The tensors of the list `name` become `name.0`, `name.1` and so on."""
    graph = model.graph
    names = [output.name for output in graph.output if output.type.HasField("sequence_type")]
    if not names:
        return
    lengths, *others = _lengths(model, folder, inputs)
    if others:
        raise InputError(
            f"The model returns a list, {names[0]!r}, whose length follows a free dimension. Fix that dimension with "
            "--input-shape, or have the model stack the list into one tensor."
        )
    outputs: list[onnx.ValueInfoProto] = []
    for output in list(graph.output):
        is_list = output.name in names
        outputs += _split_output(graph, output.name, lengths[names.index(output.name)]) if is_list else [output]
    del graph.output[:]
    graph.output.extend(outputs)
