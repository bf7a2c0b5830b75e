"""The driver IR's blocks and run-time sizes, in programs written directly against it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compiler.codegen.build import generate, link
from compiler.codegen.levels import Level
from compiler.ir import formula as f
from compiler.ir import sizes
from compiler.ir.graph import Graph, Value
from compiler.ir.sizes import Symbol
from compiler.lowering.emitter import Destination, Emitter
from compiler.lowering.memory_plan import plan_memory
from compiler.lowering.program import Buffer, Call, If, Loop, Program, ReadSize, View
from compiler.packaging.metadata import runtime_metadata, write_metadata
from compiler.runtime import Model, ModelError
from compiler.targets import find_target


class Writer(Emitter):
    def __init__(self, **inputs):
        super().__init__(find_target("host").cpu, None)
        self.inputs = inputs
        for number, value in enumerate(inputs.values()):
            self.views[value] = View.of(Buffer(value.dtype, value.shape, input_index=number))

    def new(self, shape, dtype="float32"):
        self.views[value := Value(shape, dtype)] = self.allocate(dtype, shape)
        return value

    def assign(self, value, formula):
        """The statements that compute it."""
        self.statements = []
        self.compute(Destination(self.operands(formula, value.shape), self.views[value]))
        return self.statements

    def load(self, body, outputs, symbols, folder):
        target, named = find_target("host"), [(f"y{i}", value) for i, value in enumerate(outputs)]
        inputs = {name: self.views[value] for name, value in self.inputs.items()}
        program = Program(inputs, [(name, self.views[value]) for name, value in named], symbols, body)
        levels = [Level(target.for_cpu(target.cpu.with_only(())), [program])]
        link(generate(levels, folder / "objects"), target.cpu, folder)
        write_metadata(runtime_metadata(Graph(self.inputs, named, symbols, []).signature({}), levels), folder)
        return Model(folder)


def test_an_if_inside_a_loop(tmp_path):
    count, turn = Symbol(0, "count", least=0), Symbol(1, "turn", least=0)
    w = Writer(start=(start := Value((1,), "int64")), limit=(limit := Value((1,), "int64")))
    x, following, even, going, turns = (w.new((1,), kind) for kind in ("int64", "int64", "bool", "bool", "int64"))
    collatz = [
        *w.assign(even, f.apply("equal", f.apply("mod", x.read(), 2), 0)),
        If(w.views[even], w.assign(following, x.read() / 2), w.assign(following, x.read() * 3 + 1)),
        *w.assign(x, following.read()),
        *w.assign(going, f.apply("greater", x.read(), 1)),
        *w.assign(turns, f.size(turn.size + 1)),
    ]
    body = [*w.assign(x, start.read()), *w.assign(going, f.const(1, "bool")), *w.assign(turns, f.const(0, "int64"))]
    body += [ReadSize(count, w.views[limit]), Loop(turn, count.size, w.views[going], collatz)]
    model = w.load(body, [x, turns], [count, turn], tmp_path)
    for most, expected in ((1000, [1, 111]), (3, [124, 3]), (0, [27, 0])):
        assert [y.item() for y in model.run({"start": [27], "limit": [most]})] == expected


def test_an_output_whose_size_comes_from_data(tmp_path):
    length = Symbol(0, "length", least=0)
    w = Writer(n=(n := Value((1,), "int64")))
    y = w.new((length.size,))
    body = [ReadSize(length, w.views[n]), *w.assign(y, f.cast(f.make("axis", "int64", value=0), "float32"))]
    model = w.load(body, [y], [length], tmp_path)
    for size in (3, 0, 100_000):
        np.testing.assert_array_equal(model.run([size])[0], np.arange(size))
    with pytest.raises(ModelError, match="over the limit"):
        model.run([2**62])


@given(st.lists(st.tuples(st.integers(1, 500), st.lists(st.integers(0, 99), max_size=3)), min_size=1, max_size=20))
def test_buffers_alive_together_never_overlap(steps):
    views, body, last_use = [], [], {}
    for now, (size, reads) in enumerate(steps):
        used = [*(views[i % len(views)] for i in reads if views), View.of(Buffer("uint8", (size,)))]
        views.append(used[-1])
        body.append(Call(None, used, ()))
        last_use |= dict.fromkeys(used, now)
    (region,) = plan_memory(Program({}, [], [], body))
    for now in range(len(steps)):
        alive = sorted((region.offsets[v.buffer], v.buffer.bytes) for v in views[: now + 1] if last_use[v] >= now)
        ends = [start for start, _ in alive[1:]] + [region.fixed_bytes]
        assert all(start + size <= end for (start, size), end in zip(alive, ends, strict=True))


OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // sizes.maximum(b, 1),
    "%": lambda a, b: a % sizes.maximum(b, 1),
    "min": sizes.minimum,
    "max": sizes.maximum,
}
EXPRESSIONS = st.recursive(
    st.integers(-9, 9) | st.sampled_from("ab"),
    lambda parts: st.tuples(st.sampled_from(list(OPERATIONS)), parts, parts),
    max_leaves=8,
)


@given(EXPRESSIONS, st.integers(1, 50), st.integers(1, 50))
def test_symbolic_sizes_agree_with_integers(expression, a, b):
    def compute(part, names):
        if isinstance(part, tuple):
            return OPERATIONS[part[0]](compute(part[1], names), compute(part[2], names))
        return names.get(part, part)

    symbolic = compute(expression, {"a": Symbol(0, "a").size, "b": Symbol(1, "b").size})
    exact = compute(expression, {"a": a, "b": b})
    assert sizes.evaluate(symbolic, lambda symbol: (a, b)[symbol.index]) == exact >= sizes.lower_bound(symbolic)


def test_sizes_after_strides_and_padding_stay_short_and_right(seed):
    random = np.random.default_rng(seed)
    n = Symbol(0, "n").size
    assert sizes.ceildiv(sizes.ceildiv(sizes.ceildiv(n, 2), 2), 4) == sizes.ceildiv(n, 16)
    assert sizes.minimum(n, 4 * sizes.ceildiv(n, 4)) == n
    for a, b, c, d, e, g in random.integers(-6, 7, (400, 6)).tolist():
        first, second = random.integers(1, 6, 2).tolist()
        size, *exact = (e * ((c * ((a * m + b) // first) + d) // second) + g * m + d for m in (n, *range(1, 40)))
        assert [sizes.evaluate(size, lambda _, m=m: m) for m in range(1, 40)] == exact
        assert min(exact) >= 0 or not sizes.is_never_negative(size)
