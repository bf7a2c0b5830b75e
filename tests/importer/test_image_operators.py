"""Transposed convolution, resizing and quantisation, against ONNX Runtime."""

import numpy as np
import pytest

from graphs import Net, assert_matches, compile_here


def test_transposed_convolutions(seed):
    net, outputs = Net(seed=seed), []
    for rank, groups in ((2, 1), (2, 1), (2, 3), (1, 2), (3, 1)):
        kernel, strides, dilations = (net.random.integers(1, most, rank).tolist() for most in (5, 4, 3))
        geometry = {"strides": strides, "dilations": dilations, "output_padding": [step // 2 for step in strides]}
        x = net.input(2, 3 * groups, *net.random.integers(4, 7, rank).tolist())
        pads = net.random.integers(0, 2, 2 * rank).tolist()
        weights, bias = net.normal(3 * groups, 5, *kernel), net.normal(5 * groups)
        outputs.append(net.ConvTranspose(x, weights, bias, group=groups, pads=pads, **geometry))
    x, weights = net.input(1, 2, 4, 5), net.normal(2, 3, 3, 3)
    outputs += [net.ConvTranspose(x, weights, strides=[2, 2], auto_pad=mode) for mode in ("SAME_UPPER", "SAME_LOWER")]
    assert_matches(net, [*outputs, net.ConvTranspose(x, net.input(2, 3, 3, 3), strides=[3, 2], output_shape=[13, 12])])


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resizing(coordinates, seed):
    net = Net(seed=seed)
    x, mode = net.input(1, 3, 7, 9), {"coordinate_transformation_mode": coordinates}
    forms = [{"nearest_mode": rule} for rule in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
    forms += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]
    outputs = [net.Resize(x, "", "", [1, 3, *net.random.integers(2, 20, 2)], **form, **mode) for form in forms]
    assert_matches(net, [*outputs, net.Resize(x, "", np.float32([1, 1, 1.7, 0.6]), mode="linear", **mode)])


def test_upsampling_a_free_image():
    net = Net()
    x, double = net.input("n", 4, "h", "w", name="x"), np.float32([1, 1, 2, 2])
    up = net.ConvTranspose(x, net.normal(4, 4, 4, 4), strides=[2, 2], pads=[1] * 4)
    outputs = [net.Add(up, net.Resize(x, "", double)), net.Resize(up, "", "", net.Shape(x), mode="linear")]
    assert_matches(net, outputs, {"x": net.normal(1, 4, 1, 2)}, {"x": net.normal(2, 4, 9, 5)})


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantising(dtype):
    net = Net()
    x = net.input(value=np.arange(-90, 90, dtype="f4").reshape(4, 3, 15) * 0.75)
    whole, by_axis = (0.5, np.array(3, dtype)), (np.float32([0.5, 0.3, 2]), np.array([0, 9, 100], dtype))
    outputs = [*net.DynamicQuantizeLinear(x, outputs=3)]
    for parameters in (whole, by_axis):
        outputs += [steps := net.QuantizeLinear(x, *parameters), net.DequantizeLinear(steps, *parameters)]
    assert_matches(net, outputs)


def test_a_quantised_network_passes_verification(tmp_path):
    net = Net()
    y = net.input(1, 16, 40, 40)
    for _ in range(5):
        steps = net.QuantizeLinear(net.Conv(y, net.normal(16, 16, 3, 3) / 12), 0.03, np.int8(0))
        y = net.DequantizeLinear(steps, 0.03, np.int8(0))
    _, result = compile_here(net.model(steps, y), tmp_path)
    steps, _ = result.metadata["Verification"]["Quantisation"]
    assert steps["Difference"] <= steps["Allowed"] < 10


def test_operators_defined_as_functions():
    net = Net(opset=21)
    x = net.input(2, 6, 5)
    assert_matches(net, [net.Celu(x, alpha=0.5), net.GroupNormalization(x, net.normal(6), net.normal(6), num_groups=3)])
