"""Converts a frozen TensorFlow graph to ONNX."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import onnx
from onnx import helper

from compiler.artifact.signature import DTYPES, TensorSpec
from compiler.errors import CompileError, InputError, first_line
from compiler.loaders.onnx_writer import element_code
from compiler.loaders.tensorflow.graph_defs import feeding, node_name, separate_functions, tensor_name
from compiler.loaders.tensorflow.startup import tf
from compiler.onnx_tools.graphs import all_nodes
from compiler.request.input_config import PartialSpec
from compiler.system.blame import raise_if_ours


@dataclass(frozen=True)
class Frozen:
    graph: Any  # a GraphDef with no variables
    inputs: Mapping[str, str]  # our name, to the tensor's
    outputs: Mapping[str, str]


def declared_spec(name: str, dtype: Any, shape: Any) -> PartialSpec:
    dtype, shape = tf.as_dtype(dtype).base_dtype.name, tf.TensorShape(shape)
    if dtype == "string":
        raise InputError(
            f"Input {name!r} is text or bytes, and an artifact takes only numbers. Save the part of the model that "
            "comes after the layers that read text, such as StringLookup and TextVectorization, and give it their ids."
        )
    if dtype not in DTYPES:
        raise InputError(f"Input {name!r} is of type {dtype}. Export the model so that it takes tensors of numbers.")
    return PartialSpec(None if shape.rank is None else tuple(shape.as_list()), dtype)


def tf_shape(spec: TensorSpec) -> list[int | None]:
    return [extent if isinstance(extent, int) else None for extent in spec.shape]


def _keep_control_flow(graph: Any) -> None:
    """TensorFlow's optimiser would lower If and While to Switch and Merge, of which fewer forms can be converted."""
    for node in chain(graph.node, *(function.node_def for function in graph.library.function)):
        node.attr.pop("_lower_using_switch_merge", None)


def cut_out(frozen: Frozen, specs: Sequence[TensorSpec]) -> Frozen:
    """Only what the outputs need, fed by placeholders of the chosen shapes."""
    graph, inputs = tf.compat.v1.GraphDef(library=frozen.graph.library, versions=frozen.graph.versions), {}
    for number, spec in enumerate(specs):
        slot = graph.node.add(name=f"neo_input_{number}", op="Placeholder")
        slot.attr["dtype"].type = tf.as_dtype(spec.dtype).as_datatype_enum
        slot.attr["shape"].shape.CopyFrom(tf.TensorShape(tf_shape(spec)).as_proto())
        inputs[spec.name] = f"{slot.name}:0"
    fed = {tensor_name(tensor): inputs[name] for name, tensor in frozen.inputs.items()}
    stops = set(map(node_name, fed))
    for node in feeding(frozen.graph, frozen.outputs.values(), stops):
        if node.name not in stops:
            graph.node.append(node)
            copy = graph.node[-1]
            kept = [name for name in node.input if not (name.startswith("^") and node_name(name) in stops)]
            copy.input[:] = [fed.get(tensor_name(name), name) for name in kept]
            copy.device = ""
            for stale in ("_output_shapes", "_class"):
                copy.attr.pop(stale, None)
    _keep_control_flow(graph)
    outputs = {name: fed.get(tensor_name(tensor), tensor_name(tensor)) for name, tensor in frozen.outputs.items()}
    return Frozen(graph, inputs, outputs)


def _rename_ends(model: onnx.ModelProto, frozen: Frozen, specs: Sequence[TensorSpec]) -> None:
    graph = model.graph
    used = {value.name for value in graph.input}
    del graph.input[:], graph.output[:], graph.value_info[:]
    for spec in specs:
        graph.input.append(helper.make_tensor_value_info(spec.name, element_code(spec.dtype), tf_shape(spec)))
    own = {*frozen.inputs, *frozen.outputs}

    def inner(name: str) -> str:
        return f"neo_tensor/{name}" if name in own else name

    for node in all_nodes(graph):
        node.input[:], node.output[:] = list(map(inner, node.input)), list(map(inner, node.output))
    for tensor in graph.initializer:
        tensor.name = inner(tensor.name)
    for name, tensor_in in frozen.inputs.items():
        if tensor_in in used:
            graph.node.insert(0, helper.make_node("Identity", [name], [tensor_in], f"neo_input/{name}"))
    for name, tensor_out in frozen.outputs.items():
        name = f"{name}_" if name in frozen.inputs else name
        graph.node.append(helper.make_node("Identity", [inner(tensor_out)], [name], f"neo_output/{name}"))
        graph.output.append(helper.make_empty_tensor_value_info(name))


def to_onnx(frozen: Frozen, specs: Sequence[TensorSpec], title: str) -> onnx.ModelProto:
    """`frozen` comes from `cut_out`."""
    from tf2onnx import tf_loader

    from compiler.loaders.tensorflow.conversion import convert

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    inputs, outputs = list(frozen.inputs.values()), list(dict.fromkeys(frozen.outputs.values()))
    try:
        with tf.Graph().as_default():
            graph = tf_loader.tf_optimize(inputs, outputs, frozen.graph)
        separate_functions(graph)
        model = convert(graph, inputs, outputs)
    except CompileError:
        raise
    except Exception as error:  # TensorFlow and tf2onnx raise every kind
        raise_if_ours(error)
        raise InputError(
            f"The {title} model cannot be converted. Check its input shapes: {first_line(error)}"
        ) from error
    _rename_ends(model, frozen, specs)
    return model
