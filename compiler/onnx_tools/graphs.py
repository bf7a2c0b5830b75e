"""Reading the structure and the constants of an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from compiler.errors import InputError, first_line


def layer_name(proto: onnx.NodeProto) -> str:
    return proto.name or next((name for name in proto.output if name), proto.op_type)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_used(node: onnx.NodeProto) -> Iterator[str]:
    """Yields a node's inputs, and every name that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from names_used(inner)


def live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, producers first, and otherwise in the file's order."""
    nodes = list(graph.node)
    producer = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = [[producer[name] for name in names_used(node) if name in producer] for node in nodes]

    live: set[int] = set()
    reached = [producer[output.name] for output in graph.output if output.name in producer]
    while reached:
        if (i := reached.pop()) not in live:
            live.add(i)
            reached += needs[i]

    order: dict[int, None] = {}
    entered: set[int] = set()
    pending = [(i, False) for i in sorted(live, reverse=True)]
    while pending:
        i, ready = pending.pop()
        if ready:
            order[i] = None
        elif i not in order:
            if i in entered:
                raise InputError(f"The graph has a cycle through node {layer_name(nodes[i])!r}.")
            entered.add(i)
            pending += [(i, True), *((need, False) for need in needs[i])]
    return [nodes[i] for i in order]


def read_tensor(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if onnx.external_data_helper.uses_external_data(tensor):
        # Reading fills in the proto, which would keep a second copy of the weights alive.
        tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
    if tensor.data_type == onnx.TensorProto.STRING:
        raise InputError(f"The constant {tensor.name!r} holds strings, which are not supported.")
    try:
        return onnx.numpy_helper.to_array(tensor, str(folder))
    except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        raise InputError(f"Framework cannot load the weight {tensor.name!r}: {first_line(error)}") from error


def constant_value(node: onnx.NodeProto, folder: Path) -> np.ndarray:
    """Of a Constant node."""
    name = node.attribute[0].name if node.attribute else "no value"
    if name == "value":
        return read_tensor(node.attribute[0].t, folder)
    if name.startswith(("value_float", "value_int")):
        return np.array(onnx.helper.get_attribute_value(node.attribute[0]), "f4" if "float" in name else "i8")
    raise InputError(f"Constant node {layer_name(node)!r} has {name}, which is not supported.")


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Those of its branches and loops too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
