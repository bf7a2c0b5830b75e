"""If, Loop, Scan, and sizes that come from data, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.parser import parse_graph

from compiler.errors import InputError, UnsupportedAttributeError
from compiler.lowering import program
from compiler.runtime import ModelError
from graphs import Net, assert_matches, build_here, compile_here, load, reference


def branches(then, otherwise):
    arms = {"then_branch": then, "else_branch": otherwise}
    return {name: parse_graph(f"arm () => (y) {{ {text} }}") for name, text in arms.items()}


def test_branches_on_data_and_on_a_free_dimension():
    net = Net()
    x, flag = net.input("n", 3, name="x"), net.input(name="flag", value=True)
    longer = net.If(flag, **branches("y = Relu(x)", "y = Concat<axis = 0>(x, x)"))
    single = net.Equal(net.Gather(net.Shape(x), 0), 1)
    outputs = [net.MatMul(longer, net.normal(3, 5)), net.If(single, **branches("y = Neg(x)", "y = Identity(x)"))]
    feeds = [{"x": net.normal(n, 3), "flag": np.array(flag)} for n in (1, 40, 2) for flag in (True, False)]
    assert_matches(net, outputs, *feeds)


def test_noise_in_a_branch_is_refused(tmp_path):
    net = Net()
    net.input(4, name="x")
    chosen = net.If(net.input(dtype="bool"), **branches("y = RandomNormalLike(x)", "y = Neg(x)"))
    with pytest.raises(InputError, match="RandomNormalLike node 'y' draws random numbers"):
        build_here(net.model(chosen), tmp_path)


def test_constant_conditions_leave_no_branch_or_loop(tmp_path):
    net = Net()
    net.input(4, name="x")
    never = parse_graph("body (int64 i, bool going, float[4] a) => (more, b) { b = Exp(a) more = Identity(going) }")
    chosen = net.If(np.array(False), **branches("y = RandomNormalLike(x)", "y = Neg(x)"))
    outputs = [net.Loop(9, np.array(False), chosen, body=never)]
    assert_matches(net, outputs)
    built, _ = build_here(net.model(*outputs), tmp_path, verify=False)
    assert not any(isinstance(statement, program.If | program.Loop) for statement in built.program.body)


def test_a_branch_for_other_shapes_fails_only_when_taken():
    net = Net()
    net.input(value=np.float32([1, -2, 3]), name="x")
    pairs = "to = Constant<value_ints = [2, 2]>() z = Reshape(x, to) y = Flatten<axis = 0>(z)"
    y = net.If(net.input(name="flag", value=True), **branches(pairs, "y = Flatten<axis = 0>(x)"), name="choose")
    with load(net.model(y)) as model:
        with pytest.raises(ModelError, match=r"branch that layer 'choose' takes.*cannot reshape \[3\]"):
            model.run(net.feeds)
        np.testing.assert_array_equal(model.run(net.feeds | {"flag": False})[0], [[1, -2, 3]])


def test_verification_takes_the_branch_that_an_input_selects(tmp_path):
    net = Net()
    net.input(3, name="x")
    y = net.If(net.Equal(net.input(name="rate", value=0), 16000), **branches("y = Relu(x)", "y = Neg(x)"))
    stored = np.load(compile_here(net.model(y), tmp_path)[0] / "check.npz")
    assert [stored[f"{case}.input.1"] == 16000 for case in (0, 1)] == [True, False]


def test_branches_of_different_ranks_are_refused():
    net = Net()
    net.input(2, name="x")
    with pytest.raises(UnsupportedAttributeError, match="rank or type depends on the branch"):
        load(net.model(net.If(net.input(value=True), **branches("y = Relu(x)", "y = Flatten(x)"))))


GROWING = """
    body (int64 turn, bool going, float[] seen, float[] spare) => (more, longer, kept, total) {
        total = ReduceSum<keepdims = 0>(seen)
        longer = Concat<axis = 0>(seen, x)
        zero = Constant<value_float = 0.0>()
        positive = Greater(seen, zero)
        kept = Compress(seen, positive)
        more = Less(total, limit)
    }
"""


@pytest.mark.parametrize("bounded", [False, True])
def test_a_loop_grows_its_state_and_stacks_until_it_stops(bounded):
    net = Net()
    x, _ = net.input("n", name="x"), net.input(name="limit", value=np.float32(0))
    turns, begin = net.input(name="turns", value=0), net.input(name="begin", value=True)
    outputs = net.Loop(turns if bounded else "", begin, x, x, body=parse_graph(GROWING), outputs=3)

    def feed(x, limit, turns=10_000, begin=True):
        given = {"x": np.float32(x), "limit": np.float32(limit), "turns": turns, "begin": begin}
        return {name: np.asarray(value) for name, value in given.items()}

    feeds = [feed([2, -1], 9), feed([1], 1500), feed([1, -1, 1], 50, turns=3), feed([1], 9, begin=False), feed([5], 0)]
    assert_matches(net, outputs, *feeds)


@pytest.mark.parametrize("more", ["more = Cast<to = 9>(one)", "more = Less(next, three)"])
def test_a_loop_that_only_counts_keeps_fixed_shapes(tmp_path, more):
    net = Net()
    body = parse_graph(f"""body (int64 turn, bool going, int64 i) => (more, next, row) {{
        one = Constant<value_int = 1>()  three = Constant<value_int = 3>()
        next = Add(i, one)  row = Gather(x, i)  {more} }}""")
    net.input(6, 2, name="x")
    _, rows = net.Loop(4, np.array(True), 1, body=body, outputs=2)
    (output,) = compile_here(net.model(rows), tmp_path)[1].metadata["Model"]["Outputs"]
    assert output["shape"] == [4 if "Cast" in more else 2, 2]


def test_stacked_results_must_keep_their_shape():
    net = Net()
    body = parse_graph("""body (int64 turn, bool going) => (more, found) {
        more = Identity(going)  row = Gather(x, turn)  found = NonZero(row) }""")
    net.input(2, 3, name="x")
    source, even = net.model(net.Loop(2, np.array(True), body=body)), {"x": np.float32([[1, 0, 1], [0, 1, 1]])}
    with load(source) as model:
        with pytest.raises(ModelError, match="same shape"):
            model.run(np.float32([[1, 0, 0], [1, 1, 1]]))
        np.testing.assert_array_equal(model.run(even), reference(source, even))


def test_a_stack_of_unknown_length_and_width_has_room_after_the_loop():
    net = Net()
    net.input("n", name="x")
    text = "found = NonZero(x) row = Cast<to = 1>(found) more = Less(i, last)"
    body = parse_graph(f"body (int64 i, bool going) => (more, row) {{ {text} }}")
    net.input(name="last", value=2)
    stack = net.Loop(100, np.array(True), body=body)
    y = net.Neg(net.Concat(stack, net.Exp(stack), axis=0))
    assert_matches(net, [y], *({"x": net.normal(n), "last": np.array(last)} for n, last in [(50, 9), (3, 0), (70, 30)]))


def test_a_loop_fills_a_list():
    net = Net()
    body = parse_graph("""body (int64 turn, bool going, seq(float[]) items) => (more, seq(float[]) longer) {
        more = Identity(going)  row = Gather(x, turn)  longer = SequenceInsert(items, row) }""")
    rows = net.Gather(net.Shape(net.input("n", 2, 3, name="x")), 0)
    free, fixed = (net.Loop(turns, np.array(True), net.SequenceEmpty(), body=body) for turns in (rows, 2))
    outputs = [net.ConcatFromSequence(free, axis=1), net.SequenceAt(free, -1), net.SequenceLength(free)]
    outputs.append(net.ConcatFromSequence(net.SequenceErase(fixed, 0), axis=-1, new_axis=1))
    assert_matches(net, outputs, *({"x": net.normal(n, 2, 3)} for n in (2, 5)))


def test_scan_along_any_axis_in_either_direction():
    net = Net()
    body = parse_graph("body (float[3] s, float[3] a, float[3] b) => (t, u) { u = Mul(a, b)  t = Add(s, u) }")
    x = net.input(3, "n", name="x")
    ways = {"scan_input_axes": [1, -1], "scan_input_directions": [0, 1], "scan_output_axes": [1]}
    outputs = net.Scan(net.normal(3), x, net.Exp(x), body=body, num_scan_inputs=2, outputs=2, **ways)
    assert_matches(net, outputs, *({"x": net.normal(3, n)} for n in (1, 6)))


def test_settings_that_arrive_at_run_time():
    net = Net()
    x, pair = net.input(4, 6, name="x"), net.input(value=[0, 0], name="pair")
    first, second = (net.Slice(pair, [i], [i + 1]) for i in (0, 1))
    count = net.Abs(first)
    stop = net.Cast(net.Squeeze(second), to=TensorProto.FLOAT)
    outputs = [
        net.Reshape(x, pair),
        net.Slice(x, first, second, [1]),
        net.MatMul(net.Expand(net.Slice(x, [0], [1]), net.Concat(count, [6], axis=0)), net.normal(6, 2)),
        *net.TopK(x, net.Add(count, 1), outputs=2),
        net.Range(0.5, stop, 0.75),
        net.Pad(x, net.Concat(first, [2], axis=0), "", [0]),
        net.OneHot([0, -1], net.Add(count, 1), np.float32([-1, 2])),
        net.Resize(x, "", net.Concat(np.float32([1]), net.Cast(net.Add(count, 1), to=TensorProto.FLOAT), axis=0)),
    ]
    assert_matches(net, outputs, *(net.feeds | {"pair": np.array(p)} for p in ([2, 12], [0, -1], [-1, 3])))


def test_bounds_that_are_clamped_again_and_again_stay_small():
    net = Net()
    y, start = net.input(90, name="x"), net.input(value=[1], name="start")
    for _ in range(30):
        y = net.Slice(y, start, [-1])
    assert_matches(net, [y], *(net.feeds | {"start": np.array([at])} for at in (0, 1, -70, 5)))


def test_an_absurd_size_fails_one_run():
    net = Net()
    with load(net.model(net.Relu(net.ConstantOfShape(net.input(value=[1, 1]), name="fill")))) as model:
        for shape, message in (([2**62, 2**62], "over the limit"), ([-3, 2], "must be at least 0")):
            with pytest.raises(ModelError, match=message):
                model.run(np.array(shape))
        assert model.run(np.array([3, 0]))[0].shape == (3, 0)
    with load(net.model(net.ReduceSum("fill:0"))) as model, pytest.raises(ModelError, match="too many terms"):
        model.run(np.array([2**30, 2**30]))
