"""If, Loop and Scan."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from compiler.importer.blocks import write_if, write_loop
from compiler.importer.converters.broadcasting import restated
from compiler.importer.onnx_node import OnnxNode, Stacked, Tensor, TensorList
from compiler.ir import sizes
from compiler.ir.sizes import Size
from compiler.onnx_tools.graphs import live_nodes, names_used

ENDLESS = 2**31 - 1  # exporters write "no limit" as the largest int32 or int64
MAX_UNROLLED = 256


def _only_squeezes(node: OnnxNode) -> bool:
    """Whether it is PyTorch's `squeeze` of a free dimension."""
    arms = (node.attribute(name).node for name in ("then_branch", "else_branch"))
    then, otherwise = ([inner.op_type for inner in arm if inner.op_type != "Constant"] for arm in arms)
    return (then, otherwise) == (["Squeeze"], ["Identity"])


def if_(node: OnnxNode) -> list[Tensor]:
    assert node.subgraph is not None
    then, otherwise = (partial(node.subgraph, node.attribute(name), []) for name in ("then_branch", "else_branch"))
    if isinstance(node.inputs[0], np.ndarray):
        return then() if np.all(node.inputs[0]) else otherwise()
    if _only_squeezes(node):
        (whole,) = otherwise()
        with node.context.aside():
            rest = node.context.shape(then()[0])
        left_out = Counter(node.context.shape(whole)) - Counter(rest)
        return then() if all(map(node.context.squeezes, left_out)) else [whole]
    return write_if(node, node.ops.reshape(node.inputs[0], []), then, otherwise)


def _origin(body: onnx.GraphProto, name: str, through: tuple[str, ...] = ("Identity",)) -> str:
    source = {inner.output[0]: inner.input[0] for inner in body.node if inner.op_type in through}
    for _ in source:
        name = source.get(name, name)
    return name


def _unchanged(body: onnx.GraphProto) -> list[bool]:
    """For the condition and each state: whether the body hands it on as it is. TensorFlow passes weights that way."""
    return [_origin(body, result.name) == slot.name for slot, result in zip(body.input[1:], body.output, strict=False)]


def _counted_turns(node: OnnxNode, body: onnx.GraphProto, start: list[Tensor], condition: str) -> list[Size | None]:
    """For each part of the condition, the turns that it allows, or None where that depends on the data.

    PyTorch's condition is always true. TensorFlow's is `counter + 1 < limit`, perhaps among others.
    """
    producers = {inner.output[0]: inner for inner in body.node}
    changing = {slot.name for slot, same in zip(body.input, [False, *_unchanged(body)], strict=False) if not same}

    def behind(name: str) -> onnx.NodeProto:
        return producers.get(_origin(body, name, ("Identity", "Cast")), onnx.NodeProto())

    def known(name: str) -> Any:
        part = onnx.helper.make_graph(body.node, "part", body.input, [onnx.ValueInfoProto(name=name)], body.initializer)
        if not node.subgraph or changing & {name, *(used for inner in live_nodes(part) for used in names_used(inner))}:
            return None
        symbols = len(node.context.sizes.symbols)
        with node.context.aside():
            (value,) = node.subgraph(part, [np.array(0), *start])
        settled = isinstance(value, np.ndarray) and value.size == 1 and symbols == len(node.context.sizes.symbols)
        return value.item() if settled else None

    if (test := behind(condition)).op_type == "And":
        return [turns for name in test.input for turns in _counted_turns(node, body, start, name)]
    if test.op_type == "Less" and (step := behind(test.input[0])).op_type == "Add" and known(step.input[1]) == 1:
        for slot, result, first in zip(body.input[1:], body.output, start, strict=False):
            counts = _origin(body, step.input[0]) == slot.name and _origin(body, result.name) == step.output[0]
            fixed = isinstance(first, np.ndarray) and first.dtype != object
            if counts and fixed and (limit := known(test.input[1])) is not None:
                limit = math.ceil(min(limit, ENDLESS)) if isinstance(limit, float) else limit
                return [sizes.maximum(limit - int(first.item()), 1)]
    return [ENDLESS if known(condition) is True else None]


def _appends(body: onnx.GraphProto, i: int) -> str | None:
    """What the body adds to the end of state `i`, if that is all that it does with it."""
    slot, result = body.input[i + 1].name, _origin(body, body.output[i].name)
    users = [inner for inner in body.node if slot in names_used(inner)]
    if len(users) != 1 or users[0].op_type != "SequenceInsert" or any(users[0].input[2:]):
        return None
    readers = [inner for inner in body.node if inner.op_type != "Identity" and result in names_used(inner)]
    return users[0].input[1] if users[0].output[0] == result and not readers else None


def _unrolled(node: OnnxNode, body: onnx.GraphProto, turns: int, state: list[Tensor]) -> list[Tensor]:
    assert node.subgraph is not None
    o, items = node.ops, []
    for turn in range(turns):
        results = node.subgraph(body, [np.array(turn), *state])
        state = results[: len(state)]
        items.append([o.Unsqueeze(x, [0]) for x in results[len(state) :]])
    return [*state[1:], *(o.Concat(*column, axis=0) for column in zip(*items, strict=True))]


def _turns(node: OnnxNode, body: onnx.GraphProto, start: list[Tensor]) -> tuple[Size, bool]:
    """The most that it takes, and whether it may take fewer."""
    if isinstance(start[0], np.ndarray) and not start[0]:
        return 0, False
    counted = [] if _unchanged(body)[0] else _counted_turns(node, body, start, body.output[0].name)
    given = [turns for turns in (*node.sizes("the trip count", 0, []), *counted) if turns is not None]
    limits = [sizes.maximum(turns, 0) for turns in given if not isinstance(turns, int) or turns < ENDLESS]
    conditional = None in counted or not isinstance(start[0], np.ndarray)
    if not limits and not conditional:
        raise node.unsupported("a loop with neither a limit on its turns nor a condition")
    return reduce(sizes.minimum, limits) if limits else sizes.LARGEST, conditional


def loop(node: OnnxNode) -> list[Tensor]:
    body, o = node.attribute("body"), node.ops
    start = [o.reshape(node.inputs[1], []) if node.has(1) else np.array(True), *node.inputs[2:]]
    unchanged, (turns, conditional) = _unchanged(body), _turns(node, body, start)
    lists = {i: _appends(body, i) for i, x in enumerate(start) if isinstance(x, TensorList) and not unchanged[i]}
    if lists and not conditional and isinstance(turns, int) and 0 < turns <= MAX_UNROLLED:
        return _unrolled(node, body, turns, start)
    if not all(item and not start[i] for i, item in lists.items()):
        raise node.unsupported("a loop that does more to a list of tensors than to fill an empty one")
    carried = [0] * conditional + [i for i in range(1, len(start)) if not unchanged[i] and i not in lists]

    def replaced(state: list[Tensor]) -> list[Tensor]:
        return [state[carried.index(i)] if i in carried else tensor for i, tensor in enumerate(start)]

    def turn(number: Tensor, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        assert node.subgraph is not None
        results = node.subgraph(body, [number, *replaced(state)])
        following = [results[i] if i else o.reshape(results[0], []) for i in carried]
        return following, [*(results[i][0] for i in lists), *results[len(start) :]]

    last, stacks = write_loop(node, turns, [start[i] for i in carried], turn, conditional, steady=False)
    filled = dict(zip(lists, map(Stacked, stacks), strict=False))
    return [*(filled.get(i, x) for i, x in enumerate(replaced(last)) if i), *stacks[len(lists) :]]


def _scan(node: OnnxNode, inputs: list[Tensor]) -> list[Tensor]:
    o, body, count = node.ops, node.attribute("body"), node.attribute("num_scan_inputs")
    start, scanned = inputs[:-count], inputs[-count:]

    def setting(name: str, i: int) -> int:
        return node.attribute(name, [0] * (i + 1))[i]

    scanned = [o.move_axis(x, setting("scan_input_axes", i), 0) for i, x in enumerate(scanned)]
    backwards = "directions" if node.opset < 9 else "scan_input_directions"
    scanned = [o.flip(x, 0) if setting(backwards, i) else x for i, x in enumerate(scanned)]
    turns = node.context.shape(scanned[0])[0]
    scanned = [restated(node, x, (turns, *node.context.shape(x)[1:])) for x in scanned]

    def turn(number: Tensor, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        assert node.subgraph is not None
        results = node.subgraph(body, [*state, *(o.Gather(x, number) for x in scanned)])
        return results[: len(state)], results[len(state) :]

    last, stacks = write_loop(node, turns, start, turn, steady=False)
    stacks = [o.flip(x, 0) if setting("scan_output_directions", i) else x for i, x in enumerate(stacks)]
    return [*last, *(o.move_axis(x, 0, setting("scan_output_axes", i)) for i, x in enumerate(stacks))]


def scan(node: OnnxNode) -> list[Tensor]:
    if node.opset >= 9:
        return _scan(node, node.inputs)
    if node.has(0):
        raise node.unsupported("sequence_lens")

    def row(number: Tensor, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], _scan(node, [node.ops.Gather(x, number) for x in node.inputs[1:]])

    return write_loop(node, node.shape(1)[0], [], row)[1]  # in opset 8, every tensor has a batch axis


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"If": if_, "Loop": loop, "Scan": scan}
