"""TensorFlow 1's loops, which are cycles in the graph. tf2onnx's rewriters never read a TensorArray's indices.

They assume that turn `i` reads and writes item `i`, which we check, and that every item is written, which we mend.
"""

from __future__ import annotations

from typing import Any

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tensorflow.control_flow import origin

# The operators of TensorFlow 1's branches and loops, which the rewriters take away.
DATAFLOW = frozenset(
    {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"}
    | {f"TensorArray{action}V3" for action in ("", "Gather", "Read", "Scatter", "Size", "Write")}
)
FILL_ROWS = "FillRows"  # our own operator


def _source(node: Any, i: int) -> Any:
    return node.graph.get_node_by_output(origin(node.graph, node.input[i]))


def _equals(node: Any, value: int) -> bool:
    return node.is_const() and node.get_tensor_value() == value


def _counts_turns(switch: Any) -> bool:
    """Whether a loop's variable is 0, 1, 2 and so on."""
    if switch.type != "Switch" or (merge := switch.inputs[0]).type != "Merge":
        return False
    sources = {node.type: _source(node, 0) for node in merge.inputs}
    if sources.keys() != {"Enter", "NextIteration"} or sources["NextIteration"].type not in ("Add", "AddV2"):
        return False
    terms = [_source(sources["NextIteration"], i) for i in range(2)]
    return _equals(sources["Enter"], 0) and switch in terms and any(_equals(term, 1) for term in terms)


def _is_last_turn(node: Any) -> bool:
    if node.type != "Sub" or not _equals(_source(node, 1), 1):
        return False
    return (count := _source(node, 0)).type == "Exit" and _counts_turns(count.inputs[0])


def _lists_every_item(node: Any) -> bool:
    if node.is_const():
        return (indices := node.get_tensor_value()) == list(range(len(indices)))
    return node.type == "Range" and _equals(_source(node, 0), 0) and _equals(_source(node, 2), 1)


def _is_in_order(node: Any) -> bool:
    indices = _source(node, 1)
    if node.type in ("TensorArrayGatherV3", "TensorArrayScatterV3"):
        return _lists_every_item(indices)
    return _counts_turns(indices) if node.inputs[0].type == "Enter" else _is_last_turn(indices)


def _is_in_loop(node: Any) -> bool:
    seen = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if node.type == "Enter":
            return True
        if node.type != "Exit" and node.name not in seen:
            seen.add(node.name)
            pending += filter(None, node.inputs)
    return False


def _obstacle(node: Any) -> str | None:
    if not _is_in_order(node):
        return "items that are not read and written in the order of the loop's turns are not supported."
    if node.type == "TensorArrayScatterV3" and _is_in_loop(node):
        return "an array that is filled from a tensor inside another loop is not supported."
    return None


def _gathered_rows(gather: Any) -> str | None:
    """The tensor that says how many rows it takes. None where that is the number of turns."""
    indices = _source(gather, 1)
    if indices.is_const():
        return gather.graph.make_node("Size", [indices.output[0]], skip_conversion=False).output[0]
    if (count := _source(indices, 1)).type != "TensorArraySizeV3":
        return count.output[0]
    array = _source(count, 0)
    return None if _equals(_source(array, 0), 0) else array.input[0]


def fill_rows(w: OnnxWriter, o: Any, rows: Wire, count: Wire) -> Wire:
    """Items that the loop did not reach are zero."""
    rows = Wire(rows.name, rows.dtype, (), ranked=False)  # TensorFlow's shape is that of the whole array
    count = w.item(count, 0)
    padded = w.Pad(rows, w.joined(0, w.Max(w.Sub(count, w.length(rows, 0)), 0)), None, [0])
    return w.Slice(padded, [0], w.joined(count), [0])


def prepare_tensor_arrays(graph: Any) -> None:
    for node in list(graph.get_nodes()):
        if node.type not in {f"TensorArray{action}V3" for action in ("Gather", "Read", "Scatter", "Write")}:
            continue
        if reason := _obstacle(node):
            raise UnsupportedAttributeError(f"{node.type} node {node.name!r}: {reason}")
        if node.type == "TensorArrayGatherV3" and (count := _gathered_rows(node)):
            declared = {"shapes": node.output_shapes, "dtypes": node.output_dtypes}
            filled = graph.make_node(FILL_ROWS, [node.output[0], count], skip_conversion=False, **declared)
            graph.insert_node_on_output(filled, node.output[0])
