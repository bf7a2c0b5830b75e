"""Products of a few rows with large weights, which read those in several streams."""

import numpy as np
import pytest

from compiler.kernels.gemm.streamed import StreamedProduct
from graphs import Net, assert_matches, shaped_like, watching_builds


def streamed(builds):
    return [call.kernel for call in builds[0].program.calls() if isinstance(call.kernel, StreamedProduct)]


@pytest.mark.parametrize("target", ["ml_c4", "ml_c5", "rasp4b_64", "LINUX_X86"])
def test_any_depth_width_and_type_of_weights(target, seed):
    net = Net(opset=21, seed=seed)
    outputs = []
    for rows, kind in ((1, "float32"), (2, "float16"), (5, "int8"), (6, "uint8")):
        depth, columns = (int(extent) for extent in net.random.integers(520, 560, 2))
        if kind.endswith("int8"):
            steps = net.random.integers(np.iinfo(kind).min, np.iinfo(kind).max + 1, (depth, columns)).astype(kind)
            weights = net.DequantizeLinear(steps, np.abs(net.normal(columns)) / 100, axis=1)
        else:
            weights = net.Cast(net.normal(depth, columns).astype(kind), to=1)
        product = net.MatMul(net.input(1, rows, depth), weights)
        outputs.append(net.Relu(net.Add(product, net.input(1, rows, columns))))
    with watching_builds() as builds:
        assert_matches(net, outputs, target=shaped_like(target))
    assert [kernel.streams.dtype for kernel in streamed(builds)] == ["float32", "float16", "int8", "uint8"]


def test_a_free_batch_takes_any_number_of_rows():
    net = Net()
    y = net.Gemm(net.input("batch", 1024, name="x"), net.normal(1000, 1024), net.normal(1000), transB=1)
    with watching_builds() as builds:
        assert_matches(net, [y], *({"x": net.normal(rows, 1024)} for rows in (1, 0, 7, 250)))
    assert streamed(builds)
