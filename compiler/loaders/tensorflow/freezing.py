"""Turns a function's variables and lookup tables into constants, and refuses one that keeps state between calls."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.loaders.tensorflow.graph_defs import feeding, node_name, with_callees
from compiler.loaders.tensorflow.startup import tf
from compiler.loaders.tensorflow.to_onnx import Frozen
from compiler.runtime.names import show_names

_WRITES = re.compile(r"Assign\w*VariableOp|ResourceScatter\w+|ResourceStridedSliceAssign|RngReadAndSkip")
_RANDOM = re.compile(r"Stateless(Random\w+|TruncatedNormal\w*|Shuffle|Multinomial)")


def _source(nodes: Mapping[str, Any], name: str) -> str:
    while (node := nodes[node_name(name)]).op == "Identity":
        name = node.input[0]
    return node.name


def _state_refusal(graph: Any, writes: Iterable[str]) -> InputError:
    layers = show_names(sorted({name.split("/")[-2:][0] for name in writes}))
    if any(_RANDOM.fullmatch(node.op) for node in with_callees(graph, graph.node)):
        return InputError(
            f"The model draws new random numbers at each call, in {layers}. Keras's model.export() leaves augmentation "
            "layers switched on like this. Compile the .keras file, or export a function that passes training=False."
        )
    return InputError(
        f"The model keeps state between calls, in {layers}, and an artifact keeps none. Make the "
        "state an input and an output: for a Keras layer with stateful=True, use initial_state and return_state=True."
    )


def _drop_writes(graph: Any, outputs: Sequence[str]) -> None:
    """They do no harm where no output depends on the variable, as with the seed of a dropout that is not in use."""
    writes = {node.name: node for node in graph.node if _WRITES.fullmatch(node.op)}
    if inner := {node.name for node in with_callees(graph, graph.node) if _WRITES.fullmatch(node.op)} - writes.keys():
        raise _state_refusal(graph, inner)
    for node in graph.node:
        node.input[:] = [name for name in node.input if not (name.startswith("^") and name[1:] in writes)]
    nodes = {node.name: node for node in graph.node}
    data_only = type(graph)(node=graph.node) if writes else graph
    for node in data_only.node if writes else ():
        node.input[:] = [name for name in node.input if not name.startswith("^")]
    needed = {node.name for node in feeding(data_only, outputs)}
    if state := [name for name, node in writes.items() if _source(nodes, node.input[0]) in needed]:
        raise _state_refusal(graph, state)


def _search(keys: Any, default: Any, known: np.ndarray, values: np.ndarray) -> Any:
    """A binary search of the sorted `known`, for the last that is no greater than each key."""
    if not len(known):
        return tf.fill(tf.shape(keys), default)
    table = tf.constant(known)
    place = tf.zeros_like(keys, tf.int32)
    for power in reversed(range((len(known) - 1).bit_length())):
        further = tf.minimum(place + (1 << power), len(known) - 1)
        place = tf.where(tf.gather(table, further) <= keys, further, place)
    return tf.where(tf.equal(tf.gather(table, place), keys), tf.gather(values, place), default)


def _write_search(graph: Any, find: Any, handle: Any) -> None:
    """Puts plain operators in place of a node that finds keys in a table."""
    key_type, value_type = (tf.as_dtype(find.attr[name].type) for name in ("Tin", "Tout"))
    exported = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_type, Tvalues=value_type)
    known, values = (part.numpy() for part in exported)
    order = np.argsort(known)
    with tf.Graph().as_default() as own, tf.name_scope(f"{find.name}/search"):
        slots = tf.compat.v1.placeholder(key_type), tf.compat.v1.placeholder(value_type, [])
        result = _search(*slots, known[order], values[order])
    given = {slot.op.name: name for slot, name in zip(slots, find.input[1:], strict=False)}
    for node in own.as_graph_def().node:
        if node.name not in given:
            node.input[:] = [given.get(name, name) for name in node.input]
            graph.node.append(node)
    find.op = "Identity"
    find.input[:] = [result.name]
    find.attr.clear()
    find.attr["T"].type = value_type.as_datatype_enum


def _inline_tables(graph: Any, handles: Mapping[str, Any]) -> None:
    nodes = {node.name: node for node in graph.node}
    for node in nodes.values():
        if node.op != "LookupTableFindV2" or tf.string in (node.attr["Tin"].type, node.attr["Tout"].type):
            continue
        if (handle := handles.get(_source(nodes, node.input[0]))) is not None:
            _write_search(graph, node, handle)


def freeze(function: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Frozen:
    """Of a ConcreteFunction, given names for its flat inputs and outputs."""
    from tensorflow.python.framework import convert_to_constants as converting

    # The public function also builds a new function from the graph, which fails while that has writes.
    data = converting._FunctionConverterDataInEager(function, lower_control_flow=False, aggressive_inlining=True)
    graph, _ = converting._replace_variables_by_constants(data)
    results = [tensor.name for tensor in function.outputs]
    _drop_writes(graph, results)
    _inline_tables(graph, {slot.op.name: handle for handle, slot in function.graph.captures})
    slots = (tensor.name for tensor in function.inputs)
    return Frozen(graph, dict(zip(inputs, slots, strict=False)), dict(zip(outputs, results, strict=True)))
