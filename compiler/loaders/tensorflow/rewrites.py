"""The few of tf2onnx's graph rewriters that we use, each shown only the nodes for which it is right.

Its other rewriters match patterns loosely, and fuse nothing that our own passes do not.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tf2onnx import rewriter

from compiler.loaders.tensorflow.control_flow import origin
from compiler.loaders.tensorflow.dataflow import prepare_tensor_arrays
from compiler.system.blame import raise_if_ours

Rewriter = Callable[[Any, list[Any]], list[Any]]
FUSED = frozenset({"_FusedConv2D", "_FusedMatMul", "_FusedDepthwiseConv2dNative"})
_PLAIN_FUSIONS = {b"BiasAdd", b"Elu", b"Relu", b"Relu6"}


def _where(suits: Callable[[Any, Any], bool], rewrite: Rewriter, graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter tries its patterns only on the nodes that it is given."""
    rewrite(graph, [node for node in nodes if suits(graph, node)])
    return graph.get_nodes()


def _is_plain_fusion(graph: Any, node: Any) -> bool:
    return node.type in FUSED and set(node.get_attr_value("fused_ops")) <= _PLAIN_FUSIONS and _is_channels_last(node)


def _is_channels_last(node: Any) -> bool:
    return not node.get_attr_value("data_format", b"NHWC").startswith(b"NC")


def _ends_dilated_convolution(graph: Any, node: Any) -> bool:
    """SpaceToBatchND, a convolution and BatchToSpaceND, with nothing else reading the steps between."""
    if node.type != "BatchToSpaceND" or not node.inputs[2].is_const():
        return False
    for _ in range(4):
        node = node.inputs[0]
        if node is None or not node.input or len(graph.find_output_consumers(node.output[0])) != 1:
            return False
        if node.type == "SpaceToBatchND":
            return node.inputs[2].is_const()
        steps = [*node.get_attr_value("strides", []), *node.get_attr_value("dilations", [])]
        if not _is_channels_last(node) or set(steps) - {1}:
            return False
    return False


def _is_unpadded(graph: Any, node: Any) -> bool:
    return node.type == "Conv2D" and node.get_attr_value("padding") == b"VALID" and graph.get_rank(node.input[0]) == 4


def _carries_its_cell(graph: Any, found: dict[str, Any]) -> bool:
    """Whether a loop's body hands on the states of the cell that was found in it, and reads and writes in step."""

    def result(place: int) -> Any:
        return graph.get_node_by_output(origin(graph, graph.outputs[place]))

    write = result(found["out_idx"])
    if write.type != "TensorListSetItem":
        return False
    reads = [node for node in graph.get_nodes() if node.type == "TensorListGetItem"]
    counter = origin(graph, reads[0].input[1])
    if counter not in graph.input_names or result(graph.input_names.index(counter)).type not in ("Add", "AddV2"):
        return False
    if origin(graph, write.input[1]) != counter and not write.inputs[1].is_const():  # Keras may keep only the last
        return False
    if found["seq_len_idx"] is not None or not found.get("state_is_tuple", True):
        return not found["from_keras"]
    hidden = result(found["h_idx"] if "h_idx" in found else found["initial_state_idx"])
    if hidden.output[0] != origin(graph, write.input[2]):
        return False
    if "c_idx" not in found:
        return True
    activations = [factor for factor in hidden.inputs if factor is not None and factor.input]
    return any(result(found["c_idx"]) is activation.inputs[0] for activation in activations)


def _check_cells(graph: Any, nodes: list[Any]) -> list[Any]:
    """A cell that is used in any other way stays a loop."""
    for kind in ("lstm_rewriter_context", "gru_rewriter_context"):
        found = getattr(graph, kind)
        setattr(graph, kind, None)
        if found and "HardSigmoid" not in found.get("activations_fgh", ()) and _carries_its_cell(graph, found):
            setattr(graph, kind, found)
    return nodes


_REWRITERS: list[Rewriter] = [
    partial(_where, _is_plain_fusion, rewriter.rewrite_fused_ops),
    partial(_where, _ends_dilated_convolution, rewriter.rewrite_conv_dilations),
    partial(_where, _is_unpadded, rewriter.rewrite_conv2d_with_pad),
    rewriter.rewriter_lstm_tf2,
    rewriter.rewrite_gru_tf2,
    _check_cells,
    rewriter.rewrite_single_direction_lstm,
    rewriter.rewrite_single_direction_gru,
    rewriter.rewrite_custom_rnn_cell,
    rewriter.rewrite_generic_loop,
    rewriter.rewrite_cond,
]


def sort_nodes(graph: Any) -> None:
    with suppress(ValueError):  # a cycle that no rewriter took, whose operators are then refused by name
        graph.topological_sort(graph.get_nodes())


def _run_rewriters(graph: Any) -> None:
    for apply in _REWRITERS:
        # tf2onnx keeps nodes in no fixed order, and can take a loop only after those within it.
        graph.reset_nodes(sorted(graph.get_nodes(), key=lambda node: (-node.name.count("/"), node.name)))
        try:
            graph.reset_nodes(apply(graph, graph.get_nodes()))
        except Exception as error:  # a rewriter raises every kind where it gives up
            raise_if_ours(error)  # and otherwise its nodes are converted one by one, or refused
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            _run_rewriters(body)


def rewrite(graph: Any) -> None:
    prepare_tensor_arrays(graph)
    _run_rewriters(graph)
    graph.delete_unused_nodes(graph.outputs)
    sort_nodes(graph)
