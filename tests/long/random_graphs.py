"""Seeded random graphs, compiled and compared with ONNX Runtime.

    PYTHONPATH=tests/helpers:tests/long python -m random_graphs [FIRST_SEED [COUNT]]

A rule proposes a node. It is kept only if ONNX Runtime runs it on every set of inputs, so rules need not know the
standard's conditions. Inputs are small multiples of a quarter, so that sums and products are exact in any order: only
exact tensors reach operators such as Floor or ArgMax, where the last bit could change the answer.
"""

import sys
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from compiler.importer.tvm_startup import load_tvm
from compiler.system import timing
from graphs import Net, load, reference

FREE_SIZES = ({"n": 3, "m": 7}, {"n": 1, "m": 1}, {"n": 2, "m": 18})
TYPES = ("float32",) * 5 + ("float64", "int32", "int64", "uint8", "bool")
NODES, MAX_ELEMENTS = 14, 20_000
RULES = []


@dataclass
class Tensor:
    name: str
    values: list  # for each set of inputs
    exact: bool

    @property
    def shape(self):
        return self.values[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def shapes(self):
        return [value.shape for value in self.values]


class Generator:
    def __init__(self, seed):
        self.net, self.random = Net(opset=21, seed=seed), np.random.default_rng(seed)
        self.tensors, self.feeds = [], [{} for _ in FREE_SIZES]
        extents = [1, 2, 3, 4, 5, 8, 17, *(["n", "m"] * 2 if self.chance(0.6) else [])]
        for rank in (4, self.integer(1, 3)):
            shape = [self.pick(extents) for _ in range(rank)]
            self.add_input(shape, "float32")
            self.add_input(shape, self.pick(TYPES))

    def integer(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def chance(self, probability=0.5):
        return bool(self.random.random() < probability)

    def pick(self, choices):
        choices = choices.split() if isinstance(choices, str) else choices
        return choices[self.integer(0, len(choices) - 1)]

    def axis(self, x):
        return self.integer(-x.rank, x.rank - 1)

    def array(self, shape, dtype):
        steps = self.random.integers(0 if np.dtype(dtype).kind in "ub" else -8, 2 if dtype == "bool" else 9, shape)
        return np.asarray(steps / 4 if np.dtype(dtype).kind == "f" else steps, dtype)

    def add_input(self, shape, dtype):
        name = self.net.input(*shape, dtype=dtype)
        for feed, free in zip(self.feeds, FREE_SIZES, strict=True):
            feed[name] = self.array([free.get(extent, extent) for extent in shape], dtype)
        self.tensors.append(Tensor(name, [feed[name] for feed in self.feeds], True))

    def partner(self, x):
        """A tensor like `x`, or a constant that broadcasts against it."""
        twins = [y for y in self.tensors if (y.dtype, y.shapes) == (x.dtype, x.shapes) and (y.exact or not x.exact)]
        if self.chance():
            return self.pick(twins or [x])
        fixed = [column[0] if len(set(column)) == 1 and self.chance() else 1 for column in zip(*x.shapes, strict=True)]
        return self.array(fixed[self.integer(0, x.rank) :], x.dtype)

    def add(self, kind, *operands, exact=True, outputs=1, uses=None, **attributes):
        """`exact` says whether exact operands give an exact result. `uses` is a tensor that a subgraph reads."""
        given = [x for x in (*operands, uses) if isinstance(x, Tensor)]
        names = getattr(self.net, kind)(
            *(x.name if isinstance(x, Tensor) else x for x in operands), outputs=outputs, **attributes
        )
        names, alone = [names] if outputs == 1 else names, Net(opset=21)
        alone.nodes = self.net.nodes[-1:]
        alone.weights = [tensor for tensor in self.net.weights if tensor.name in alone.nodes[0].input]
        codes = {x.name: helper.np_dtype_to_tensor_dtype(x.dtype) for x in given}
        alone.inputs = [helper.make_tensor_value_info(name, code, None) for name, code in codes.items()]
        runs = [reference(alone.model(*names), {x.name: x.values[i] for x in given}) for i in range(len(self.feeds))]
        exact = exact and all(x.exact for x in given)
        results = [Tensor(name, list(values), exact) for name, *values in zip(names, *runs, strict=True)]
        for y in results:
            tame = all(v.size <= MAX_ELEMENTS and (np.abs(v.astype("f8")) < 500).all() for v in y.values)
            if not tame or len({v.ndim for v in y.values}) > 1 or y.rank > 5:
                raise ValueError("too large to compare")
            y.exact &= all((v.astype("f8") * 64 % 1 == 0).all() for v in y.values)
        self.tensors += results
        return results[0] if outputs == 1 else results

    def grow(self, rules=RULES, nodes=NODES):
        net = self.net
        while len(net.nodes) < nodes:
            before = len(net.nodes), len(net.weights), len(self.tensors)
            x, (rule, needs_exact) = self.pick(self.tensors[-3:] if self.chance() else self.tensors), self.pick(rules)
            try:
                if x.exact or not needs_exact:
                    rule(self, x)
            except Exception:  # ONNX Runtime's errors share no base class
                del net.nodes[before[0] :], net.weights[before[1] :], self.tensors[before[2] :]
        used = {name for node in net.nodes for name in node.input}
        return [x for x in self.tensors[len(net.inputs) :] if x.name not in used or self.chance(0.1)]


def rule(needs_exact=False, weight=1):
    return lambda function: RULES.extend([(function, needs_exact)] * weight)


@rule(weight=2)
def smooth(g, x):
    kinds = "Sigmoid Tanh Erf Softplus Softsign Gelu Elu Selu Celu Mish HardSwish HardSigmoid LeakyRelu Sin Cos Atan"
    g.add(g.pick(kinds), x, exact=False)


@rule(weight=3)
def arithmetic(g, x):
    g.add(g.pick("Relu Abs Neg"), x) if g.chance(0.25) else g.add(g.pick("Add Sub Mul Min Max"), x, g.partner(x))


@rule(needs_exact=True, weight=2)
def steps(g, x):
    if g.chance(0.3):
        return g.add(g.pick("Floor Ceil Round Sign Not ThresholdedRelu Shrink Hardmax"), x)
    if g.chance():
        return g.add("Cast", g.add("Abs", x), to=helper.np_dtype_to_tensor_dtype(np.dtype(g.pick(TYPES[:-2]))))
    flags = g.add(g.pick("Less Equal GreaterOrEqual And Xor"), x, g.partner(x))
    return g.add("Where", flags, x, g.partner(x))


@rule(needs_exact=True)
def divide(g, x):
    g.add(g.pick("Div Mod"), x, np.array(g.pick([2, 4, 1] if x.dtype.kind == "u" else [2, -4, -1]), x.dtype))


@rule(weight=2)
def rearrange(g, x):
    g.pick(
        [
            lambda: g.add("Transpose", x, perm=g.random.permutation(x.rank).tolist()),
            lambda: g.add("Flatten", x, axis=g.axis(x)),
            lambda: g.add("Reshape", x, g.pick([[-1], [0, -1], [0, 0, -1], [-1, 1, x.shape[-1] or 1]])),
            lambda: g.add("Unsqueeze", x, [g.axis(x)]),
            lambda: g.add("Squeeze", x, [g.axis(x)]),
            lambda: g.add("Tile", x, g.integers(1, 2, x.rank)),
            lambda: g.add("Expand", x, [2, *[1] * x.rank]),
            lambda: g.add(g.pick("DepthToSpace SpaceToDepth"), x, blocksize=2),
            lambda: g.add("Trilu", x, g.integer(-2, 2), upper=g.integer(0, 1)),
        ]
    )()


@rule(weight=2)
def cut_and_join(g, x):
    axis, bounds = g.axis(x), [0, 1, 2, -1, -3, 6, 2**62, -(2**62)]
    g.pick(
        [
            lambda: g.add("Slice", x, [g.pick(bounds)], [g.pick(bounds)], [axis], [g.pick([1, 1, 2, -1, -3])]),
            lambda: g.add("Concat", x, g.partner(x), x, axis=axis),
            lambda: g.add("Split", x, axis=axis, num_outputs=2, outputs=2),
            lambda: g.add("Pad", x, g.integers(0, 2, 2), "", [axis], mode=g.pick("constant edge reflect wrap")),
            lambda: g.add("Gather", x, g.random.integers(-1, 2, g.integers(1, 3, g.integer(0, 2))), axis=axis),
        ]
    )()


@rule(weight=2)
def reduce(g, x):
    kind = g.pick("Sum Max Min L1 SumSquare Mean L2 LogSumExp" if x.dtype.kind == "f" else "Sum Max Min")
    axes = sorted({g.axis(x) % x.rank for _ in range(2)})
    if kind not in ("Mean", "Max", "Min") or all(value.size for value in x.values):
        g.add(f"Reduce{kind}", x, axes, keepdims=g.integer(0, 1), exact=kind not in ("Mean", "L2", "LogSumExp"))


@rule()
def normalise(g, x):
    g.pick(
        [
            lambda: g.add(g.pick("Softmax LogSoftmax"), x, axis=g.axis(x), exact=False),
            lambda: g.add("LayerNormalization", x, g.array(x.shape[-1:], x.dtype), epsilon=0.1, exact=False),
            lambda: g.add("InstanceNormalization", x, *g.array((2, x.shape[1]), x.dtype), epsilon=0.1, exact=False),
            lambda: g.add("LRN", x, size=3, alpha=0.5, exact=False),
        ]
    )()


@rule(weight=2)
def multiply(g, x):
    equation = g.pick("...ij,...kj->...ik ...i,...i->... ab,cb->ca ...ij,...ij->...ji")

    def einsum():
        if any(shape[-1] == 0 for shape in x.shapes):
            raise ValueError("ONNX Runtime divides by the empty axis, which kills the process")
        g.add("Einsum", x, x, equation=equation)

    g.pick(
        [
            lambda: g.add("MatMul", x, g.array((x.shape[-1], g.pick([1, 3, 20])), x.dtype)),
            lambda: g.add("MatMul", x, g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])),
            lambda: g.add("Gemm", x, x, g.array((), x.dtype), alpha=0.5, **{g.pick("transA transB"): 1}),
            einsum,
        ]
    )()


@rule(weight=3)
def slide(g, x):
    rank = x.rank - 2
    kernel = g.integers(1, 3, rank)
    window = {"strides": g.integers(1, 2, rank), "pads": [g.integer(0, size - 1) for size in kernel * 2]}
    reach = [size - sum(window["pads"][i::rank]) for i, size in enumerate(kernel)]
    if any(np.less(shape[2:], np.maximum(reach, 1)).any() for shape in x.shapes):
        return None  # ONNX Runtime lets a pool's window hang over the edge, and may crash on an empty image
    if g.chance(0.4):
        kind = g.pick("MaxPool AveragePool LpPool")
        window |= {"count_include_pad": g.integer(0, 1)} if kind == "AveragePool" else {}
        return g.add(kind, x, kernel_shape=kernel, ceil_mode=g.integer(0, 1), exact=kind == "MaxPool", **window)
    groups = g.pick([1, x.shape[1]])
    if g.chance(0.25):
        return g.add("ConvTranspose", x, g.array((x.shape[1], 2, *kernel), x.dtype), group=groups, **window)
    weights = g.array((groups * g.pick([1, 3]), x.shape[1] // groups, *kernel), x.dtype)
    return g.add("Conv", x, weights, g.array(len(weights), x.dtype), group=groups, exact=False, **window)


@rule()
def sample(g, x):
    if x.dtype != "float32" or x.rank != 4 or not all(value.size for value in x.values):
        return None
    if g.chance():
        mode, scales = g.pick("nearest linear cubic"), np.float32([1, 1, g.pick([2, 1.5, 1]), g.pick([3, 1.3])])
        coordinates = g.pick("half_pixel asymmetric align_corners")
        return g.add("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates, exact=False)
    settings = {"mode": g.pick("linear nearest cubic"), "padding_mode": g.pick("zeros border reflection")}
    grid = g.random.uniform(-1.6, 1.6, (x.shape[0], 2, 3, 2)).astype("f4")
    return g.add("GridSample", x, grid, align_corners=g.integer(0, 1), exact=False, **settings)


@rule(needs_exact=True, weight=2)
def rank(g, x):
    axis = g.axis(x)
    if not all(value.size for value in x.values):
        return None
    if g.chance():
        kind, last = g.pick("ArgMax ArgMin"), g.integer(0, 1)
        indices = g.add(kind, x, axis=axis, select_last_index=last)
    else:
        _, indices = g.add("TopK", x, [g.integer(1, 3)], axis=axis, largest=g.integer(0, 1), outputs=2)
    picked = g.add("GatherElements", x, indices, axis=axis)
    return g.add("ScatterElements", x, indices, g.add("Neg", picked), axis=axis, reduction=g.pick("none add mul max"))


@rule()
def accumulate(g, x):
    g.add("CumSum", x, g.axis(x), exclusive=g.integer(0, 1), reverse=g.integer(0, 1))


@rule(needs_exact=True, weight=2)
def select(g, x):
    if g.chance(0.25):
        by_rows = g.chance() and all(value.size for value in x.values)  # ONNX Runtime aborts on empty rows
        return g.add("Unique", x, sorted=g.integer(0, 1), outputs=4, **({"axis": g.axis(x)} if by_rows else {}))
    flags = g.add("Greater", x, np.array(g.pick([0, 1, 1.9]), x.dtype))
    if g.chance() or not x.rank:
        return g.add("Compress", x, g.add("Reshape", flags, [-1]))
    places = g.add("Transpose", g.add("NonZero", flags))
    return g.add("ScatterND", x, places, g.add("Neg", g.add("GatherND", x, places)))


@rule(needs_exact=True)
def size_from_data(g, x):
    total = g.add("Cast", g.add("ReduceSum", x, keepdims=0), to=onnx.TensorProto.INT64)
    count = g.add("Unsqueeze", g.add("Mod", total, 4), [0])
    g.pick(
        [
            lambda: g.add("Slice", x, g.add("Sub", count, 2), [2**62], [g.axis(x)]),
            lambda: g.add("Pad", x, g.add("Concat", count, [1], axis=0), "", [g.axis(x)]),
            lambda: g.add("Expand", x, g.add("Concat", count, [1] * x.rank or [1], axis=0)),
            lambda: g.add("Reshape", x, g.add("Concat", g.add("Min", count, 1), [-1], axis=0)),
            lambda: g.add("Range", 0, g.add("Squeeze", count, [0]), 1),
        ]
    )()


@rule()
def size_from_shape(g, x):
    shape = g.add("Shape", x)
    g.pick(
        [
            lambda: g.add("Reshape", x, g.add("Gather", shape, g.random.permutation(x.rank)), allowzero=1),
            lambda: g.add("ConstantOfShape", g.add("Div", g.add("Add", shape, 1), 2)),
            lambda: g.add("Slice", x, [0] * x.rank, g.add("Div", shape, 2)),
        ]
    )()


def _body(g, x, inputs, outputs, lines):
    """In ONNX's text, where x is the tensor from outside."""
    graph = onnx.parser.parse_graph(f"body ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}")
    names = {"x": x.name}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return graph


@rule(needs_exact=True)
def branch(g, x):
    choices = ["y = Neg(x)", "y = Identity(x)", "y = Add(x, x)", f"y = Concat<axis = {g.axis(x)}>(x, x)"]
    flag = g.add("Greater", g.add("ReduceSum", x, keepdims=0), np.zeros((), x.dtype))
    arms = {name: _body(g, x, "", "y", [g.pick(choices)]) for name in ("then_branch", "else_branch")}
    g.add("If", flag, uses=x, **arms)


@rule(needs_exact=True)
def repeat(g, x):
    step = g.pick(["b = Sub(x, a)", "b = Max(a, x)", f"b = Concat<axis = {g.axis(x)}>(a, x)"])
    going = g.pick(["more = Identity(going)", "two = Constant<value_int = 2>() more = Less(turn, two)"])
    body = _body(g, x, "int64 turn, bool going, a", "more, b, seen", [step, going, "seen = Neg(x)"])
    body.input[2].type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), None))
    g.add("Loop", g.integer(1, 4), np.array(True), x, body=body, outputs=2)


def check(seed):
    generator = Generator(seed)
    outputs = generator.grow()
    with load(generator.net.model(*(x.name for x in outputs))) as model:
        for number, feed in enumerate(generator.feeds):
            for ours, x in zip(model.run(feed), outputs, strict=True):
                theirs = x.values[number]
                scale = max(1, np.abs(theirs.astype("f8")).max(initial=0))
                limits = (0, 0) if x.exact else (1e-3, 1e-4 * scale)
                np.testing.assert_allclose(ours, theirs, *limits, err_msg=x.name, strict=True)


def main(first=0, count=1000):
    load_tvm()
    timing.LATENCY_SECONDS = failures = 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{count - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
