"""Verification sees faults that only hard values show, says what it could not check, and raises no false alarm."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

from commands import neo
from compiler import pipeline
from compiler.artifact.measures import element_errors
from compiler.errors import VerificationError
from compiler.loaders.source import Reference
from compiler.runtime.self_test import self_test
from compiler.verify import hard_cases
from graphs import Net, compile_here, needs_qemu


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Compiles a graph as if it had been converted from `source`, a function, and returns the verification."""

    def check(model, source=None, **options):
        load = pipeline.load
        reference = Reference("the source", lambda inputs: [np.asarray(source(*inputs.values()))])

        def load_with_source(*arguments):
            framework, loaded = load(*arguments)
            return framework, replace(loaded, open_reference=lambda: reference)

        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "load", load_with_source if source else load)
            return compile_here(model, tmp_path, **options)[1].metadata["Verification"]

    return check


def integers(net, dtype="int64"):
    return net.input(3, 20, dtype=dtype)


def through_floats(net, x):
    return net.Cast(x, to=onnx.TensorProto.FLOAT)


def attention(net):
    hidden = net.Where(net.Cast(net.input(2, 6, name="mask", dtype="int64"), to=9), net.input(2, 6), -np.inf)
    return net.Softmax(hidden)


def safe_attention(mask, x):
    weights = np.exp(x - x.max(axis=1, keepdims=True, where=mask > 0, initial=-np.inf), where=mask > 0, out=x * 0)
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)


TABLE = np.arange(1, 11, dtype="f4")
WRONG_CONVERSIONS = {
    "zeros": (lambda n: n.Div(x := n.input(50), n.Abs(x)), np.sign),
    "ties": (lambda n: n.ArgMax(n.input(9, 9), select_last_index=1, keepdims=0), lambda x: x.argmax(axis=0)),
    "halves": (lambda n: n.Floor(n.Add(n.input(50), 0.5)), np.rint),
    "large": (lambda n: n.Log(n.Add(n.Exp(n.input(50)), 1.0)), lambda x: np.logaddexp(x, 0)),
    "small": (lambda n: n.Log(n.Add(n.Abs(n.input(50)), 1.0)), lambda x: np.log1p(np.abs(x))),
    "negative": (lambda n: n.Div(integers(n), np.int64(7)), lambda x: x // 7),
    "past 2^24": (
        lambda n: n.Cast(n.Floor(n.Div(through_floats(n, integers(n, "int32")), 7.0)), to=6),
        lambda x: x // 7,
    ),
    "past 2^31": (lambda n: n.Cast(n.Cast(integers(n), to=6), to=7), lambda x: x),
    "timestamps": (lambda n: n.Less(through_floats(n, integers(n)), through_floats(n, integers(n))), np.less),
    "index": (lambda n: n.Gather(TABLE, integers(n)), lambda i: TABLE[i] * (i >= 0)),
    "left padding": (
        lambda n: n.Mul(n.input(2, 6, name="mask", dtype="int64"), np.int64(1)),
        lambda mask: np.where(mask[:, :1] | ~mask.any(axis=1, keepdims=True), mask, 1),
    ),
    "hidden row": (attention, safe_attention),
    "its own constant": (lambda n: n.Greater(integers(n), np.int64(86400)), lambda x: x >= 86400),
}


@pytest.mark.parametrize("fault", WRONG_CONVERSIONS)
def test_a_conversion_that_is_wrong_only_on_hard_values_fails_the_job(fault, check):
    build, source = WRONG_CONVERSIONS[fault]
    net = Net()
    with pytest.raises(VerificationError, match=r"differs from the source.*\] with "):
        check(net.model(build(net)), source)


def test_the_fault_is_seen_when_the_artifact_is_emulated(check):
    needs_qemu("linux_arm64")
    build, source = WRONG_CONVERSIONS["negative"]
    net = Net()
    with pytest.raises(VerificationError, match="differs from the source"):
        check(net.model(build(net)), source, target="linux_arm64")


def stretched(net):
    """ONNX Runtime copies where the standard interpolates, so this always differs from it."""
    scales = np.float32([1, 1, 1.03, 1.03])
    return net.Resize(net.input(1, 1, 32, 32), "", scales, mode="linear", coordinate_transformation_mode="asymmetric")


def branch(net, condition, taken, otherwise, name="choice"):
    def arm(value):
        node = helper.make_node("Identity", [value], [f"{name}/{value}"])
        return helper.make_graph([node], "arm", [], [helper.make_empty_tensor_value_info(node.output[0])])

    return net.If(condition, then_branch=arm(taken), else_branch=arm(otherwise), name=name)


HIDING = {
    "a tiny scale": lambda n, y: n.Mul(y, 1e-9),
    "a threshold": lambda n, y: n.Greater(y, 127.0),
    "a far threshold": lambda n, y: n.Less(n.Mul(y, 1e-8), -0.5),
    "a rectifier": lambda n, y: n.Relu(n.Sub(y, 3e7)),
    "a branch": lambda n, y: branch(n, n.Less(n.Mul(n.ReduceMax("x0", keepdims=0), 1e-3), -1e-3), y, "x0"),
}


@pytest.mark.parametrize("cover", HIDING)
def test_a_fault_cannot_hide_behind(cover, check):
    net = Net()
    with pytest.raises(VerificationError, match="differs from ONNX Runtime"):
        check(net.model(HIDING[cover](net, stretched(net))))


def test_a_branch_on_a_size_is_reached(check):
    net = Net()
    x = net.input(1, "length")
    record = check(net.model(branch(net, net.Greater(net.Size(x), np.int64(700)), net.Neg(x), x)))
    assert record["Unchecked"] == []


def test_branches_inside_a_loop_are_counted(check):
    inner = Net()
    state = inner.input(name="state")
    chosen = branch(inner, inner.IsNaN(state), inner.Neg(state), inner.Abs(state), name="rare")
    flags = [helper.make_tensor_value_info(name, kind, []) for name, kind in (("turn", 7), ("go", 9))]
    results = [flags[1], helper.make_tensor_value_info(chosen, 1, [])]
    body = helper.make_graph(inner.nodes, "body", [*flags, *inner.inputs], results)
    net = Net()
    record = check(net.model(net.Loop(np.int64(3), "", net.input(), body=body)))
    assert record["Unchecked"] == ["No case took the then branch of 'rare', so it is unchecked."]


def test_what_stays_unchecked_is_in_the_summary_and_the_metadata(tmp_path, cache):
    net = Net()
    x = net.input(8)
    never = net.Greater(net.Sin(x), 2.0, name="never")
    chosen = branch(net, net.Greater(net.ReduceMax(net.Cos(x), keepdims=0), 2.0), net.Neg(x), x)
    onnx.save(net.model(never, chosen, net.Shape(x)), tmp_path / "model.onnx")
    done = neo("compile", tmp_path / "model.onnx", "-o", tmp_path, "--json")
    constant, untaken = json.loads(done.stdout)["Verification"]["Unchecked"]
    assert "'never:0' was the same in every case" in constant
    assert "the then branch of 'choice'" in untaken
    assert "Output 'never:0' was the same" in done.stderr


def test_a_case_that_the_source_refuses_is_left_out(check):
    def source(x):
        if (x < 0).any():
            raise ValueError("counts cannot be negative")
        return x // 7

    net = Net()
    assert check(net.model(net.Div(integers(net), np.int64(7))), source)["HardCases"] > 0


def test_a_case_that_rounding_upsets_is_left_out(check):
    net = Net()
    x = net.input(40, 300)
    record = check(net.model(net.Sin(net.MatMul(x, net.normal(300, 40) / 20))))
    assert record["HardCasesLeftOut"] > 0
    assert record["HardCases"] > 0


def test_a_nan_that_the_source_may_drop_is_no_fault(check):
    net = Net()
    x = net.input(1, 2, 8, 8)
    pooled = net.MaxPool(net.Div(x, net.Abs(x)), kernel_shape=[8, 8])
    assert check(net.model(pooled))["HardCasesLeftOut"] > 0


def test_equal_scores_may_be_ranked_in_any_order(check):
    net = Net()
    indices = net.TopK(net.input(50), [5], outputs=2)[1]
    assert check(net.model(indices), lambda x: 49 - np.argsort(-x[::-1], kind="stable")[:5])["HardCasesLeftOut"] > 0


def test_an_output_that_is_only_rounding_error_is_no_fault(check):
    net = Net()
    normalised = net.LayerNormalization(net.input(20, 300), np.ones(300, "f4"))
    assert check(net.model(net.ReduceMean(normalised, [1])))["NearTies"] > 0


def test_tiny_probabilities_are_no_fault(check, tmp_path):
    net = Net()
    check(net.model(net.Sigmoid(net.Sub(net.input(200), 14.0))))
    assert self_test(tmp_path / "artifact")


def test_an_input_that_sets_a_size_stays_ordinary(check):
    net = Net()
    steps = net.Range(np.int64(0), net.input(dtype="int64"), np.int64(1))
    seen = []
    check(net.model(steps), lambda count: np.arange(seen.append(count) or min(count, 1000)))
    assert max(seen) < 10


def test_a_large_model_says_which_values_it_had_no_time_for(check, monkeypatch):
    monkeypatch.setattr(hard_cases, "MAX_WORK", 1)
    net = Net()
    record = check(net.model(net.Relu(net.input(100))))
    assert record["HardCases"] == 2
    assert "no time for inputs with large magnitudes" in record["Unchecked"][0]


def test_sizes_that_only_the_source_refuses_give_way_to_round_ones(check):
    def source(x):
        np.split(x, 32, axis=1)
        np.split(x, 32, axis=2)
        return -x

    net = Net()
    assert check(net.model(net.Neg(net.input(1, "height", "width"))), source)["Samples"] >= 3


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_no_value_of_a_sample_is_stored(dtype, check, tmp_path):
    secret = np.array([4111111111111111, 4111111111111111], dtype)
    np.savez(tmp_path / "samples.npz", x0=secret)
    net = Net()
    check(net.model(net.Neg(net.input(1, dtype=dtype))), sample_inputs=tmp_path / "samples.npz")
    stored = np.load(tmp_path / "artifact/check.npz")
    assert stored["samples"] > 0
    assert not any(np.isin(np.abs(stored[name]), secret).any() for name in stored)


def test_errors_do_not_depend_on_a_small_outputs_scale(seed):
    random = np.random.default_rng(seed)
    expected = random.uniform(-1, 1, 100) ** 9
    actual = expected + random.normal(0, 1e-4, 100)
    scale = 2.0 ** -random.integers(1, 80)
    np.testing.assert_allclose(element_errors(actual * scale, expected * scale), element_errors(actual, expected))
