"""Branches, loops and their lists. tf2onnx makes each Loop, and we make up for what it assumes about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto
from tf2onnx import tf_loader, utils
from tf2onnx.onnx_opset import controlflow

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import Wire
from compiler.loaders.tensorflow.operators.scattering import grown_to_fit, last_written
from compiler.loaders.tensorflow.splicing import Declared, Splicer

_SIDES = ("then_branch", "else_branch")


def origin(graph: Any, name: str) -> str:
    """The tensor that `name` is a copy of."""
    while (node := graph.get_node_by_output(name)) is not None and node.type == "Identity":
        name = node.input[0]
    return name


def _bound_branch(name: str, arguments: list[str], results: list[Declared]) -> Any:
    """The function, reading the enclosing graph's tensors in place of its parameters."""
    body = tf_loader.find_function(name)
    for parameter, argument in zip(body.inputs, arguments, strict=True):
        parameter.type = "Identity"
        body.replace_inputs(parameter, [argument])
    body.inputs = []
    for output, declared in zip(body.outputs, results, strict=True):
        body.set_shape(output, declared.shape and list(declared.shape))
        body.set_dtype(output, declared.code)
    return body


def branch(graph: Any, node: Any) -> None:
    """tf2onnx's own handler renames a branch's tensors, but not where a branch within it reads them."""
    if graph.get_rank(node.input[0]):
        raise UnsupportedAttributeError("a condition that is not a scalar is not supported.")
    if graph.get_dtype(node.input[0]) != TensorProto.BOOL:
        graph.insert_new_node_on_input(node, "Cast", node.input[0], input_index=0, to=TensorProto.BOOL)
    # The branches read copies, since an enclosing loop rewires only the readers in its own body.
    arguments = [graph.make_node("Identity", [name]).output[0] for name in node.input[1:]]
    results = [Declared.of(graph, name) for name in node.output]
    bodies = {side: _bound_branch(node.get_attr_str(side), arguments, results) for side in _SIDES}
    settings = {"outputs": node.output, "shapes": node.output_shapes, "dtypes": node.output_dtypes}
    graph.remove_node(node.name)
    graph.make_node("If", node.input[:1], name=node.name, branches=bodies, **settings)


@dataclass(frozen=True)
class _Written:
    """A list of which a loop sets one item in each turn."""

    index: str  # in the body
    size: Wire  # as reserved
    grows: bool
    element: Declared


def _written_lists(graph: Any, node: Any, body: Any) -> dict[int, _Written]:
    """By their places among the loop's variables."""
    found = {}
    for place, reserved in enumerate(node.inputs):
        if reserved.type != "TensorListReserve":
            continue
        write = body.get_node_by_output(origin(body, body.outputs[place]))
        if write.type != "TensorListSetItem" or origin(body, write.input[0]) != body.input_names[place]:
            raise UnsupportedAttributeError("a list of which each turn does not set exactly one item is not supported.")
        if body.input_names[place] in body.ta_reads:
            raise UnsupportedAttributeError("a list that is both read and written is not supported.")
        size = Declared(TensorProto.INT32, ()).wire(graph, reserved.input[1])
        grows = bool(write.get_attr_value("resize_if_index_out_of_bounds", False))
        found[place] = _Written(write.input[1], size, grows, Declared(reserved.get_attr_value("element_dtype"), None))
    return found


def _put_in_order(graph: Any, loop: Any, body: Any, items: str, written: _Written) -> None:
    """A Loop gives the items in the order of its turns, which need not be the order of their indices."""
    index = body.make_node("Cast", [written.index], {"to": TensorProto.INT64}, shapes=[[]], dtypes=[TensorProto.INT64])
    body.outputs.append(index.output[0])
    ids = Wire(utils.make_name(loop.name), "int64", (None,))
    loop.output = [*loop.output, ids.name]

    readers = graph.find_output_consumers(items)
    w = Splicer(graph, loop.name)
    size = w.integers(written.size)
    size = grown_to_fit(w, ids, size) if written.grows else size
    ordered = last_written(w, written.element.wire(graph, items), ids, size)
    w.flush()
    graph.set_dtype(ordered.name, written.element.code)
    graph.replace_all_inputs(items, ordered.name, readers)


def _narrow_counters(condition: Any) -> None:
    """tf2onnx widens the count of turns and its limit, but each only at times, and then compares them."""
    for name in condition.input_names[:2]:
        narrow = condition.make_node("Cast", [name], {"to": TensorProto.INT32})
        condition.insert_node_on_output(narrow, name)
    condition.topological_sort(condition.get_nodes())


def while_loop(graph: Any, node: Any) -> None:
    body = tf_loader.find_function(node.get_attr_str("body"))
    _narrow_counters(tf_loader.find_function(node.get_attr_str("cond")))
    lists = _written_lists(graph, node, body)
    # tf2onnx puts the lists last among the outputs, in reverse order.
    places = [place for place, source in enumerate(node.inputs) if source.type == "TensorListReserve"]
    controlflow.While.version_7(graph, node)
    loop = graph.get_node_by_name(f"{node.name}_loop")
    for place, items in zip(places, reversed(list(loop.output)), strict=False):
        if place in lists:
            _put_in_order(graph, loop, body, items, lists[place])


def list_as_tensor(graph: Any, node: Any) -> None:
    """A list is held as a tensor with one row for each item."""
    if node.type == "TensorListFromTensor":
        graph.copy_dtype(node.input[0], node.output[0])
        graph.copy_shape(node.input[0], node.output[0])
    node.type = "Identity"
    graph.replace_inputs(node, node.input[:1])


HANDLERS: dict[str, Callable[[Any, Any], None]] = {
    "If": branch,
    "StatelessIf": branch,
    "StatelessWhile": while_loop,
    "TensorListFromTensor": list_as_tensor,
    "TensorListStack": list_as_tensor,
    "While": while_loop,
}
