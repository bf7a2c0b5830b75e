"""Which models may have their rows merged and split."""

import numpy as np
import onnx
import pytest

from compiler.row_axis import RowAxis, find_row_axis
from compiler.runtime import Model
from graphs import Net, compile_here, transformer

FIRST = np.array([0])


def axis_of(model, folder, **options):
    artifact, _ = compile_here(model, folder, **options)
    with Model(artifact) as loaded:
        return find_row_axis(loaded, artifact)


def dynamically_quantised(net, x):
    steps, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    return net.DequantizeLinear(steps, scale, zero)


def over_the_row_count(net, x):
    return net.Div(x, net.Cast(net.Shape(x, end=1), to=onnx.TensorProto.FLOAT))


CASES = {
    "softmax within a row": ("batch", lambda net, x: net.Softmax(x, axis=1), RowAxis(None)),
    "a fixed batch": (6, lambda net, x: net.Relu(x), RowAxis(6)),
    "a batch of one": (1, lambda net, x: net.Softmax(x, axis=0), RowAxis(1)),
    "softmax over the batch": ("batch", lambda net, x: net.Softmax(x, axis=0), None),
    "a label after the batch's mean": (
        "batch",
        lambda net, x: net.ArgMax(net.Sub(x, net.ReduceMean(x, FIRST)), axis=1),
        None,
    ),
    "dynamic quantisation": ("batch", dynamically_quantised, None),
    "the number of rows": ("batch", over_the_row_count, None),
    "a row's place": (6, lambda net, x: net.Add(x, net.normal(6, 4)), None),
    "pairs of rows": ("batch", lambda net, x: net.MatMul(x, net.Transpose(x)), None),
    "a count that the data decides": ("batch", lambda net, x: net.Transpose(net.NonZero(x)), None),
    "a scalar input": ("batch", lambda net, x: net.Mul(x, net.input(value=np.float32(2))), None),
}


@pytest.mark.parametrize("case", CASES)
def test_small_models(case, tmp_path):
    rows, build, expected = CASES[case]
    net = Net()
    assert axis_of(net.model(build(net, net.input(rows, 4))), tmp_path, verify=False) == expected


def test_a_network_with_its_stored_inputs(compiled):
    with Model(compiled.artifact) as model:
        assert find_row_axis(model, compiled.artifact) == RowAxis(None)


def test_attention_over_token_ids(tmp_path):
    assert axis_of(transformer(), tmp_path) == RowAxis(None)
