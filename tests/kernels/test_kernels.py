"""Seeded property tests: each kernel over awkward shapes, at each target's vector width, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.targets import find_target
from graphs import Net, assert_matches, gpu_like, shaped_like

ROWS = ["ml_c5", "ml_c4", "ml_c6g", "rk3399", "ml_p5"]
CHANNELS = [1, 2, 3, 5, 8, 15, 16, 17, 24, 33, 70]


@pytest.fixture(params=ROWS)
def target(request):
    return (gpu_like if find_target(request.param).gpu else shaped_like)(request.param)


@pytest.fixture
def net(seed, target):
    return Net(seed=[seed, target.cpu.vector_bytes])


def pick(net, choices):
    return choices[net.random.integers(len(choices))]


def window(net, rank):
    kernel, strides, dilations = (
        [pick(net, c) for _ in range(rank)] for c in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    pads = [pick(net, range(size)) for size in kernel * 2]
    space = [(k - 1) * d + 1 + pick(net, range(24 // rank)) for k, d in zip(kernel, dilations, strict=True)]
    return space, {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def convolve(net, channels, filters, groups, rank=2):
    space, geometry = window(net, rank)
    x = net.input(pick(net, [1, 2]), channels * groups, *space)
    weights = net.normal(filters * groups, channels, *geometry["kernel_shape"])
    y = net.Conv(x, weights, net.normal(filters * groups), group=groups, **geometry)
    return pick(net, [lambda y: y, net.Relu, net.Sigmoid])(y)


def test_dense_convolutions(net, target):
    outputs = [convolve(net, pick(net, CHANNELS), pick(net, CHANNELS), 1, rank) for rank in (1, 2, 2, 2, 3)]
    assert_matches(net, outputs, target=target)


def test_grouped_and_depthwise_convolutions(net, target):
    grouped = [convolve(net, pick(net, CHANNELS[:8]), pick(net, CHANNELS[:8]), pick(net, [2, 3, 8])) for _ in range(2)]
    depthwise = [convolve(net, 1, multiplier, pick(net, CHANNELS[1:])) for multiplier in (1, 1, 2)]
    assert_matches(net, grouped + depthwise, target=target)


def test_groups_that_share_a_vector(net, target):
    outputs = [convolve(net, group, group, pick(net, [4, 9, 17])) for group in (2, 4, 8, 16)]
    x = net.input(1, 32, "height", "width", name="free")
    outputs.append(net.Conv(x, net.normal(32, 4, 3, 3), group=8, pads=[1] * 4))
    images = [net.normal(1, 32, side, side + 1) for side in (1, 31)]
    images[1][0, 5, 7, 7] = np.nan  # which must stay in its own group
    assert_matches(net, outputs, *(net.feeds | {"free": image} for image in images), target=target)


def test_deep_convolution_with_a_residual(net, target):
    channels, side = pick(net, [130, 257]), pick(net, [7, 13])
    x = net.input(1, channels, side, side + 1)
    y = net.Relu(net.Add(net.Conv(x, net.normal(channels, channels, 3, 3) / 40, pads=[1] * 4), x))
    assert_matches(net, [net.Conv(y, net.normal(50, channels, 1, 1))], target=target)


def test_matrix_products(net, target):
    def size():
        return pick(net, [1, 2, 7, 16, 31, 65, 130])

    depth, long = size(), pick(net, [1100, 2500])
    outputs = [
        net.MatMul(net.input(size(), long), net.normal(long, size())),
        net.MatMul(net.input(2, 3, size(), depth), net.input(3, depth, size())),
        net.MatMul(net.input(3, size(), depth), net.Transpose(net.input(3, size(), depth), perm=[0, 2, 1])),
        net.MatMul(net.normal(size(), depth), net.input(depth)),
        net.Gemm(net.input(depth, 9), net.normal(21, depth), net.normal(21), transA=1, transB=1, alpha=0.5, beta=2.0),
    ]
    assert_matches(net, outputs, target=target)


def test_pooling(net, target):
    outputs = []
    for rank, pool in ((2, net.MaxPool), (2, net.AveragePool), (1, net.MaxPool), (3, net.AveragePool)):
        space, geometry = window(net, rank)
        del geometry["dilations"]
        if len(outputs) % 2:
            geometry["count_include_pad"] = pick(net, [0, 1])
        else:
            geometry["ceil_mode"] = pick(net, [0, 1])
        outputs.append(pool(net.input(2, pick(net, CHANNELS), *space), **geometry))
    image = net.input(2, pick(net, CHANNELS), 5, 7)
    assert_matches(net, [*outputs, net.GlobalAveragePool(image), net.GlobalMaxPool(image)], target=target)


def test_average_pooling_rounds_a_free_size_up(seed):
    net = Net(seed=seed)
    x = net.input(1, 3, "height", "width", name="x")
    settings = {"kernel_shape": [3, 4], "strides": [2, 3], "ceil_mode": 1, "count_include_pad": 1}
    outputs = [net.AveragePool(x, pads=pads, **settings) for pads in ([0, 0, 0, 0], [1, 1, 1, 1], [0, 2, 1, 0])]
    assert_matches(net, outputs, *({"x": net.normal(1, 3, side, side + 1)} for side in range(3, 9)))


def test_softmax_normalisation_and_reductions(net, target):
    shape = [pick(net, CHANNELS[2:]) for _ in range(3)]
    x, last, channels = net.input(*shape), shape[-1], shape[1]
    outputs = [
        net.Softmax(net.Mul(x, 30.0), axis=pick(net, range(3))),
        net.LogSoftmax(x, axis=pick(net, range(3))),
        net.Softmax(net.input(2, 5000)),
        net.LayerNormalization(net.Add(x, 10.0), net.normal(last), net.normal(last)),
        net.InstanceNormalization(x, net.normal(channels), net.normal(channels)),
        net.BatchNormalization(x, *net.normal(3, channels), np.abs(net.normal(channels))),
        net.ReduceSum(x, [pick(net, range(3))]),
        net.ReduceMax(x, [0, 2], keepdims=0),
        net.ArgMax(x, axis=pick(net, range(3))),
        *net.TopK(x, [3], axis=pick(net, range(3)), outputs=2),
    ]
    assert_matches(net, outputs, target=target)


def test_fused_chains(net, target):
    steps = [net.Tanh, net.Erf, net.Sigmoid, net.Relu, net.Neg, net.Abs, net.LeakyRelu, net.HardSwish, net.Softplus]
    shape = [pick(net, CHANNELS) for _ in range(3)]
    y = net.Exp(net.input(*shape))
    for _ in range(10):
        other = [pick(net, [1, extent]) for extent in shape][pick(net, range(3)) :]
        y = pick(net, [net.Add, net.Mul, net.Max])(pick(net, steps)(y), net.input(*other))
    assert_matches(net, [y, net.Transpose(y, perm=[2, 0, 1])], target=target)


def test_free_batch_and_image_size(net, target):
    x = net.input("batch", 3, "height", "width", name="x")
    y = net.Relu(net.Conv(x, net.normal(20, 3, 3, 3), strides=[2, 2], pads=[1] * 4))
    y = net.MaxPool(net.Conv(y, net.normal(20, 1, 3, 3), group=20, pads=[1] * 4), kernel_shape=[2, 2])
    y = net.Conv(y, net.normal(9, 20, 3, 3), pads=[1] * 4)
    scores = net.MatMul(net.Flatten(net.GlobalAveragePool(y)), net.normal(9, 33))
    shapes = [(1, 3, 3), (5, 17, 30), (2, 64, 9), (1, 3, 3)]
    assert_matches(net, [y, scores], *({"x": net.normal(n, 3, h, w)} for n, h, w in shapes), target=target)


def test_attention_over_a_free_length(net, target):
    x = net.input("batch", "length", 24, name="x")

    def heads(order):
        projected = net.MatMul(x, net.normal(24, 24) / 5)
        return net.Transpose(net.Reshape(projected, [0, 0, 2, 12]), perm=order)

    weights = net.Softmax(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])))
    y = net.Reshape(net.Transpose(net.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3]), net.Shape(x))
    y = net.LayerNormalization(net.Add(x, y), net.normal(24))
    shapes = [(1, 1), (3, 7), (2, 131), (1, 1200)]
    assert_matches(net, [y], *({"x": net.normal(*shape, 24)} for shape in shapes), target=target)
