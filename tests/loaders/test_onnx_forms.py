"""ONNX models that draw noise, return lists, squeeze a free dimension, or broadcast one that is 1."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy import stats

from compiler.errors import InputError
from compiler.runtime import Model, ModelError
from compiler.runtime.self_test import self_test
from graphs import Net, assert_same, compile_here, needs_qemu, reference


def noisy():
    net = Net()
    x = net.input("rows", 3, name="x")
    normal = net.RandomNormalLike(x, mean=1.0, scale=2.0)
    return net.model(
        normal, net.RandomUniformLike(x, low=-1.0, high=3.0), net.Bernoulli(x), net.Multinomial(net.Log(net.Abs(x)))
    )


def test_noise_has_its_distribution_and_follows_the_seed(tmp_path):
    folder, result = compile_here(noisy(), tmp_path)
    assert result.metadata["Verification"]["Mode"] == "native" and self_test(folder)
    assert not result.metadata["Rows"]["Independent"]
    chances = np.tile(np.float32([0.1, 0.3, 0.6]), (30_000, 1))
    model, other = Model(folder), Model(folder)
    assert not np.array_equal(model.run(chances)[0], other.run(chances)[0])
    model.seed(7)
    other.seed(7)
    normal, uniform, flips, classes = first = model.run(chances)
    assert_same(model.output_names, other.run(chances), first, rtol=0)
    assert stats.kstest(normal.ravel(), "norm", (1, 2)).pvalue > 1e-3
    assert stats.kstest(uniform.ravel(), "uniform", (-1, 4)).pvalue > 1e-3
    np.testing.assert_allclose([flips.mean(0), np.bincount(classes.ravel()) / len(classes)], chances[:2], atol=0.01)
    draws = [normal.ravel(), np.roll(normal.ravel(), 1), uniform.ravel(), model.run(chances)[0].ravel()]
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.015


def test_an_emulator_is_given_the_same_noise(tmp_path):
    needs_qemu("rasp4b_64")
    assert compile_here(noisy(), tmp_path, "rasp4b_64")[1].metadata["Verification"]["Mode"] == "emulated"


def returning_rows(rows):
    net = Net()
    model = net.model(net.SplitToSequence(net.input(rows, "n", name="x"), keepdims=0, name="rows"))
    model.graph.output[0].CopyFrom(helper.make_tensor_sequence_value_info("rows:0", TensorProto.FLOAT, None))
    return model


def test_a_list_of_fixed_length_becomes_several_outputs(tmp_path):
    model = Model(compile_here(returning_rows(2), tmp_path)[0])
    x = Net().normal(2, 5)
    assert model.output_names == ["rows:0.0", "rows:0.1"]
    np.testing.assert_array_equal(model.run(x), x)
    with pytest.raises(InputError, match="whose length follows a free dimension"):
        compile_here(returning_rows("rows"), tmp_path)


def totals_of(net, x):
    return net.ReduceSum(x, [1], keepdims=0)


@pytest.mark.parametrize("target", ["host", "rasp4b_64"])
def test_an_output_loses_a_squeezed_free_dimension_where_the_source_does(target, tmp_path):
    if target != "host":
        needs_qemu(target)
    net = Net()
    x = net.input("batch", 3, name="x")
    arms = {}
    for side, node in (("then_branch", ["Squeeze", [x, "axes"]]), ("else_branch", ["Identity", [x]])):
        nodes = [helper.make_node("Constant", [], ["axes"], value_ints=[0])] * (side == "then_branch")
        arms[side] = helper.make_graph(
            [*nodes, helper.make_node(*node, [side])], side, [], [helper.make_empty_tensor_value_info(side)]
        )
    y = net.If(net.Equal(net.Gather(net.Shape(x), np.array([0])), np.array([1])), **arms)
    totals = net.Squeeze(net.ReduceSum(x, [1]))
    found = net.Squeeze(net.NonZero(net.Greater(totals_of(net, x), np.float32(3))))
    source = net.model(net.Relu(y), totals, net.Reshape(totals, [-1]), net.Add(totals, totals_of(net, x)), found)
    folder, result = compile_here(source, tmp_path, target)
    assert [spec.get("squeezed_axes") for spec in result.metadata["Model"]["Outputs"]] == [[0], [0], None, None, [0]]
    if target == "host":
        model = Model(folder)
        for rows in ([1], [2], [1, 2], [2, 2, 1]):
            inputs = {"x": np.float32(rows)[:, None].repeat(3, axis=1)}
            assert_same(model.output_names, model.run(inputs), reference(source, inputs))
        assert self_test(folder)


def test_a_free_dimension_of_1_broadcasts_in_an_entry_of_its_own(tmp_path):
    net = Net()
    a, b, c = net.input("p", 4, name="a"), net.input("q", "width", name="b"), net.input("r", 2, 4, name="c")
    both = net.Mul(a, b)
    source = net.model(both, net.ReduceSum(a, [0]), net.MatMul(c, net.Unsqueeze(both, [2])))
    folder, result = compile_here(source, tmp_path)
    assert list(result.metadata["Entries"]) == ["broadcasting"] and self_test(folder)
    model = Model(folder)

    def inputs(p, q, width, r):
        return {"a": net.normal(p, 4), "b": net.normal(q, width), "c": net.normal(r, 2, 4)}

    for sizes in [(1, 7, 4, 7), (3, 3, 4, 3), (5, 1, 1, 1), (1, 1, 4, 6), (2, 2, 1, 2), (2, 2, 4, 2)]:
        feeds = inputs(*sizes)
        assert_same(model.output_names, model.run(feeds), reference(source, feeds))
    for sizes in [(2, 3, 4, 3), (2, 2, 3, 2), (1, 5, 4, 3)]:
        with pytest.raises(ModelError, match=r"do not suit layer|out of range"):
            model.run(inputs(*sizes))


def test_a_table_of_positions_gives_a_plain_limit(tmp_path):
    net = Net()
    ids = net.input("batch", "length", name="ids", dtype="int64")
    positions = net.Slice(net.normal(20, 4), [0], net.Shape(ids, start=1), [0])
    folder, result = compile_here(net.model(net.Add(net.Gather(net.normal(9, 4), ids), positions)), tmp_path)
    assert not result.metadata["Entries"]
    with pytest.raises(ModelError, match="`ids` has 21 tokens, and the model takes up to 20"):
        Model(folder).run(np.ones((1, 21), "i8"))
