"""Seeded random graphs, in which every tensor whose rows are proved independent must really have such rows.

    PYTHONPATH=tests/helpers:tests/long python -m random_rows [FIRST_SEED [COUNT]]

ONNX Runtime runs each graph on several batches that are drawn from one pool of rows. Beside the usual rules, there are
some that hide the rows in other axes, and some that let a row reach its neighbours, its position or the batch's size.
"""

import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from compiler.errors import InputError
from compiler.importer.tvm_startup import load_tvm
from compiler.independence import find_obstacle
from graphs import Net
from random_graphs import RULES, Generator, Tensor
from row_proofs import imported

POOL, NODES = 6, 30
FREE_BATCHES = ([0, 1, 2, 3], [1], [3, 0], [2, 4, 4, 0, 5, 1])


class RowGenerator(Generator):
    def __init__(self, seed):
        self.net, self.random = Net(opset=21, seed=seed), np.random.default_rng(seed)
        rows = self.pick(["n", "n", 2, 3, 4])
        self.batches = FREE_BATCHES if rows == "n" else [self.random.integers(0, POOL, rows) for _ in range(5)]
        self.tensors, self.feeds = [], [{} for _ in self.batches]
        for rank in (self.integer(1, 3), 1):
            shape = self.integers(1, 4, rank)
            declared = [f"m{extent}" if self.chance(0.25) else extent for extent in shape]
            for dtype in ("float32", self.pick("float32 int64")):
                name, pool = self.net.input(rows, *declared, dtype=dtype), self.array([POOL, *shape], dtype)
                for feed, batch in zip(self.feeds, self.batches, strict=True):
                    feed[name] = pool[batch]
                self.tensors.append(Tensor(name, [feed[name] for feed in self.feeds], True))
        self.rows = self.add("Shape", self.tensors[0], end=1)

    def extent(self, x, axis):
        return self.add("Gather", self.add("Shape", x), axis)

    def count(self, x, axis, rank):
        """0, 1, 2, ... for an axis of `x`, along the first of that many axes."""
        return self.add("Reshape", self.add("Range", 0, self.extent(x, axis), 1), [-1, *[1] * (rank - 1)])

    def by_rows(self, x, *rest):
        return self.add("Reshape", x, self.add("Concat", self.rows, list(rest or [-1]), axis=0))

    def places(self, x):
        """Small integers from the data, as [rows, any], of which some are negative and some may be too large."""
        whole = self.add("Cast", self.by_rows(x), to=onnx.TensorProto.INT64)
        return self.add("Clip", whole, self.pick([0, 0, -1]), self.pick([0, 1, 1, 2]))


def regroup(g, x):
    g.pick(
        [
            lambda: g.add("Reshape", x, [-1, g.integer(1, 4)]),
            lambda: g.add("Reshape", x, [g.integer(1, 4), -1]),
            lambda: g.add("Transpose", x, perm=g.random.permutation(x.rank).tolist()),
            lambda: g.by_rows(x, g.integer(1, 4), -1),
            lambda: g.add("Reshape", x, g.add("Concat", [g.integer(1, 3)], g.rows, [-1], axis=0)),
            lambda: g.add("Split", g.add("Concat", x, g.add("Neg", x), axis=0), num_outputs=2, outputs=2),
            lambda: g.add("Slice", g.add("Concat", x, x, axis=0), [1], g.add("Add", g.rows, 1), [0]),
        ]
    )()


def use_position(g, x):
    number = g.pick([lambda: g.count(x, 0, x.rank), lambda: g.extent(x, g.axis(x))])()
    g.add("Add", x, g.add("CastLike", number, x))


def index_flat(g, x):
    """As exporters write x[arange(rows)[:, None], columns], with faults."""
    table = g.by_rows(x)
    width = g.extent(table, 1)
    columns = g.pick([lambda: g.places(x), lambda: g.add("Range", 0, width, 1), lambda: np.array([0, 1])])()
    starts = g.add("Mul", g.count(table, 0, 2), g.pick([width, width, width, 0, 1]))
    at = g.add("Add", g.add("Add", starts, columns), g.pick([0, 0, 0, -1]))
    g.add("Gather", g.add("Reshape", table, [-1]), at)


def index_pairs(g, x):
    table, columns = g.by_rows(x), g.places(x)
    rows = g.add("Expand", g.count(table, 0, 2), g.add("Shape", columns))
    rows = g.pick([lambda: rows, lambda: rows, lambda: g.add("Sub", rows, 1), lambda: g.add("Min", rows, 1)])()
    pairs = g.add("Concat", *(g.add("Unsqueeze", each, [2]) for each in (rows, columns)), axis=2)
    picked = g.add("GatherND", table, pairs)
    g.add("ScatterND", table, pairs, g.add("Neg", picked), reduction="add")


def recur(g, x):
    """A loop whose state may be handed to the next row, or summed over the rows, from its second turn on."""
    step = g.pick(["Add(a, x)", "Max(a, x)", "Transpose(a)", "CumSum(a, axis)", "Add(x, total)"])
    body = onnx.parser.parse_graph(
        f"body (int64 turn, bool going, a, c) => (more, b, d, seen) {{ axis = Constant<value_int = {g.axis(x)}>() "
        f"total = ReduceMax(a) b = {step} d = Identity(a) more = Identity(going) seen = Neg(c) }}"
    )
    for node in body.node:
        node.input[:] = [x.name if name == "x" else name for name in node.input]
    for slot in body.input[2:]:
        slot.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None))
    turns = g.pick([lambda: 3, lambda: 3, lambda: g.extent(x, g.axis(x))])()
    g.add("Loop", turns, np.array(True), x, x, body=body, outputs=3)


ROW_RULES = [(regroup, False)] * 10 + [(rule, True) for rule in (use_position, index_flat, index_pairs, recur)] * 2


def is_independent(y, batches):
    first_seen = {}
    for batch, values in zip(batches, y.values, strict=True):
        if values.shape[:1] != (len(batch),):
            return False
        for row, value in zip(batch, values.astype("f8"), strict=True):
            other = first_seen.setdefault(row, value)
            if other.shape != value.shape or not np.allclose(other, value, 1e-4, 0 if y.exact else 1e-4):
                return False
    return True


def check(seed):
    """Counts the tensors by whether they were proved independent, and whether they were seen to be."""
    g = RowGenerator(seed)
    g.grow(RULES + ROW_RULES, NODES)
    for x in g.tensors[len(g.net.inputs) :]:
        with suppress(Exception):  # as in `grow`; a failed node is used by no output
            g.by_rows(x)
    outputs = g.tensors[len(g.net.inputs) :]
    try:
        graph = imported(g.net.model(*(y.name for y in outputs)))
    except InputError:
        return Counter(refused=1)
    counts = Counter()
    for y, output in zip(outputs, graph.outputs, strict=True):
        proved, seen = find_obstacle(replace(graph, outputs=[output])) is None, is_independent(y, g.batches)
        assert seen or not proved, f"seed {seed}: {y.name} was proved independent, and is not"
        counts["proved" if proved else "missed" if seen else "dependent"] += 1
    return counts


def main(first=0, count=1000):
    load_tvm()
    print(dict(sum(map(check, range(first, first + count)), Counter())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
