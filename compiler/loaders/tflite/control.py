"""WHILE and IF. `run` converts one of the file's subgraphs on the given inputs, where the writer now stands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tensorflow.operators.scattering import last_written
from compiler.loaders.tflite.tensor_lists import Reserved, Written

Run: TypeAlias = Callable[[int, Sequence[Any]], list[Any]]


def _like(wires: Sequence[Wire], others: Sequence[Wire]) -> list[Wire]:
    """With only the dimensions on which the two agree."""
    merged = []
    for wire, other in zip(wires, others, strict=True):
        ranked = wire.ranked and other.ranked and wire.rank == other.rank
        shape = tuple(a if a == b else None for a, b in zip(wire.shape, other.shape, strict=False)) if ranked else ()
        merged.append(Wire(wire.name, wire.dtype, shape, ranked=ranked))
    return merged


def branch(w: OnnxWriter, run: Run, options: Any, condition: Wire, *operands: Any) -> list[Wire]:
    arms, results = [], []
    for number in (options.thenSubgraphIndex, options.elseSubgraphIndex):
        with w.subgraph([]) as (arm, _):
            results.append(run(number, operands))
            w.give(arm, results[-1])
        arms.append(arm)
    return w.control(
        "If", [w.Reshape(condition, w.joined(1))], _like(*results), then_branch=arms[0], else_branch=arms[1]
    )


def loop(
    w: OnnxWriter, run: Run, options: Any, *start: Any, unchanged: Sequence[bool], shapes: Sequence[Wire | None]
) -> list[Any]:
    """`shapes` are those that the body declares. What it hands on unchanged, such as a weight, stays known."""
    lists = [i for i, x in enumerate(start) if isinstance(x, Reserved)]
    carried = [i for i in range(len(start)) if i not in lists and not unchanged[i]]
    slots = [shapes[i] or start[i] for i in carried]

    def goes_on(state: Sequence[Any]) -> Wire:
        (flag,) = run(options.condSubgraphIndex, state)
        return flag

    def replaced(values: Sequence[Wire]) -> list[Any]:
        return [values[carried.index(i)] if i in carried else x for i, x in enumerate(start)]

    first = goes_on(start)
    with w.subgraph([Wire("", "int64", ()), first, *slots]) as (body, (_, _, *given)):
        following = run(options.bodySubgraphIndex, replaced(given))
        written = [following[i] for i in lists]
        if not all(isinstance(x, Written) for x in written):
            raise UnsupportedAttributeError("a list of which each turn does not set exactly one item is not supported.")
        stacked = [part for x in written for part in (x.item, x.index)]
        state = [following[i] for i in carried]
        w.give(body, [goes_on(replaced(state)), *state, *stacked])
    stacks = [Wire("", x.dtype, (None, *x.shape), ranked=x.ranked) for x in stacked]
    results = w.control("Loop", [None, first, *(start[i] for i in carried)], [*slots, *stacks], body=body)
    last = replaced(results)
    for i, items, ids in zip(lists, results[len(carried) :: 2], results[len(carried) + 1 :: 2], strict=True):
        last[i] = last_written(w, items, ids, start[i].size)
    return last
