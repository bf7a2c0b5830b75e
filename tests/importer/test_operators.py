"""The importer, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

from compiler.errors import InputError, UnsupportedAttributeError, UnsupportedOperatorError
from compiler.runtime import ModelError
from graphs import Net, assert_matches, load


def test_activations():
    net = Net(opset=20)
    x = net.input(3, 19)
    kinds = "Elu Selu Gelu Mish Softsign HardSigmoid ThresholdedRelu Floor Ceil Round Sign Sin Cos Atan Reciprocal"
    outputs = [getattr(net, kind)(x) for kind in kinds.split()]
    outputs += [net.Gelu(x, approximate="tanh"), net.Clip(x, -0.5, 0.25), net.PRelu(x, net.normal(19)), net.Pow(x, 3.0)]
    assert_matches(net, outputs)


def test_sine_and_cosine_at_every_magnitude():
    net = Net()
    x = np.float32([*net.normal(4000) * np.logspace(-9, 9, 4000), *np.arange(999) * np.pi / 2, np.nan, np.inf])
    with load(net.model(net.Sin(net.input(value=x)), net.Cos("x0"))) as model, np.errstate(invalid="ignore"):
        for ours, exact in zip(model.run(x), (np.sin, np.cos), strict=True):
            np.testing.assert_allclose(ours, exact(x.astype("f8")), rtol=5e-7, atol=1e-11)


def test_nan_and_infinity_pass_through_activations():
    net = Net(opset=20)
    x = net.input(value=np.float32([np.nan, -1, 2, np.inf, -np.inf]))
    kinds = "Relu LeakyRelu Elu Selu Sigmoid Tanh Erf HardSigmoid Softplus Softsign ThresholdedRelu Shrink Sign Exp"
    outputs = [getattr(net, kind)(x) for kind in f"{kinds} Softmax LogSoftmax IsNaN IsInf".split()]
    finite_or_nan = net.Slice(x, [0], [3])
    outputs += [getattr(net, kind)(finite_or_nan) for kind in ("Gelu", "Mish", "HardSwish", "Celu")]
    assert_matches(net, [*outputs, net.Clip(x, 0.0, 1.0), net.Max(x, 0.5), net.Min(0.5, x), net.PRelu(x, 0.5)])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_integers_and_flags(dtype):
    net = Net()
    a = net.input(value=net.random.integers(-50, 50, (3, 11)).astype(dtype))
    b = net.input(value=net.random.choice([-7, -1, 1, 3, 9], 11).astype(dtype))
    less, equal = net.Less(a, b), net.Greater(a, np.array(5, dtype))
    outputs = [getattr(net, kind)(a, b) for kind in ("Add", "Sub", "Mul", "Div", "Mod", "BitwiseXor")]
    outputs += [net.Xor(less, equal), net.Equal(less, equal), net.Not(less), net.Where(less, a, b)]
    assert_matches(net, [*outputs, net.Cast(a, to=TensorProto.FLOAT), net.Cast(a, to=TensorProto.BOOL)])


def test_a_large_table_is_combined_with_a_free_size():
    net = Net()
    size = net.Shape(net.input("n"))
    outputs = [net.Mul(np.arange(5000), size), net.Concat(np.arange(700), size, axis=0), net.Expand(size, [3000])]
    assert_matches(net, outputs, {"x0": np.ones(3, "f4")}, {"x0": np.ones(8, "f4")})


def test_an_empty_tensor_is_padded_from_its_edge():
    net = Net()
    empty = net.Slice(net.input(2, 7, 8, 2), [3], [3], [1])
    assert_matches(net, [net.Pad(empty, [0, 0, 2, 0, 0, 0, 0, 0], mode="edge"), net.Relu("x0")])


@pytest.mark.parametrize("values", [[0], [200], [0, 1, 255] * 7])
def test_an_unsigned_number_is_never_below_zero(values):
    net, zero = Net(), np.uint8(0)
    x = net.input(value=np.uint8(values))
    tests = [net.Less(x, zero), net.LessOrEqual(zero, x), net.Greater(zero, x), net.GreaterOrEqual(x, zero)]
    choices = [net.Where(test, x, np.uint8(7)) for test in tests]
    assert_matches(net, [*choices, net.Abs(x), net.Sign(x), net.Mod(x, np.uint8(3))])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_integers_wrap(dtype):
    net, most = Net(), np.iinfo(dtype).max
    a, b = (net.input(value=net.random.integers(most // 2, most, 19, dtype)) for _ in range(2))
    outputs = [
        net.Mul(a, b),
        net.Less(net.Add(a, np.array(most, dtype)), a),
        net.Mod(net.Mul(a, a), np.array(7, dtype)),
    ]
    assert_matches(net, [*outputs, net.Greater(net.Sub(a, b), a)])


def test_an_index_that_overflows_is_still_checked():
    net = Net()
    root = net.input(value=[2] * 32)
    with load(net.model(net.Gather(net.normal(5), net.Mul(root, root)))) as model:
        with pytest.raises(ModelError, match="out of range"):
            model.run(np.full(32, 3_037_000_500))


def test_reducing_flags():
    net = Net(opset=20)
    x = net.input(value=net.random.random((2, 3, 37)) < 0.7)
    assert_matches(net, [kind(x, [axis]) for kind in (net.ReduceMin, net.ReduceMax) for axis in range(3)])


def test_moving_data():
    net = Net()
    x, picks = net.input(2, 6, 4, 5), net.input(value=[[0, -1], [3, 2]])
    outputs = [
        net.Slice(x, [-1, 1], [-100, 2**62], [1, 3], [-2, 3]),
        *net.Split(x, [1, 5], axis=1, outputs=2),
        net.Concat(x, net.Relu(x), net.normal(2, 6, 1, 5), axis=2),
        net.Reshape(net.Transpose(x, perm=[3, 1, 0, 2]), [0, -1]),
        net.Gather(x, picks, axis=2),
        net.Tile(x, [1, 2, 1, 3]),
        net.Expand(net.Unsqueeze(x, [1]), [3, 1, 1, 1]),
        net.Pad(x, [0, 0, 1, 2, 0, 1, 2, 0], 1.5),
        net.Pad(x, [0, 0, 1, 2, 0, 1, 2, 0], mode="reflect"),
        net.Pad(x, [0, -1, -5, 2, 0, 1, 3, -1]),
        net.Pad(x, [0, -1, 0, 2, 0, 1, 3, -1], mode="edge"),
        net.Resize(x, "", np.float32([1, 1, 2, 2])),
        net.Resize(x, "", "", [2, 6, 7, 3], mode="linear"),
        net.SpaceToDepth(net.input(1, 2, 4, 6), blocksize=2),
        net.Identity(x),
        net.Shape(x),
    ]
    assert_matches(net, outputs)


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12])
def test_old_opsets(opset):
    net = Net(opset)
    x = net.input(2, 4, 3, 5)
    sliced = net.Slice(x, starts=[1], ends=[9], axes=[1]) if opset < 10 else net.Slice(x, [1], [9], [1])
    clipped = net.Clip(x, min=0.0, max=1.0) if opset < 11 else net.Clip(x, 0.0, 1.0)
    outputs = [sliced, clipped, net.Softmax(x), net.ReduceSum(x, axes=[2]), net.Unsqueeze(x, axes=[0]), net.Dropout(x)]
    outputs.append(net.Conv(x, net.normal(3, 4, 2, 2), auto_pad="SAME_LOWER", strides=[2, 2]))
    if opset < 10:
        scales = [1.0, 1.0, 2.0, 2.0]
        outputs.append(net.Upsample(x, scales=scales) if opset < 9 else net.Upsample(x, np.float32(scales)))
    assert_matches(net, outputs)


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 2e-2), ("float64", 1e-12)])
def test_other_float_types(dtype, rtol):
    net = Net()
    y = net.MatMul(net.input(5, 9, dtype=dtype), net.normal(9, 11, dtype=dtype))
    assert_matches(net, [net.Softmax(y), net.Tanh(y), net.ReduceMean(y, [0])], rtol=rtol)


def test_layer_norm_written_out_by_an_old_exporter():
    net = Net(opset=11)
    x = net.input(3, 37)
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    variance = net.ReduceMean(net.Pow(centred, 2.0), axes=[-1])
    assert_matches(net, [net.Div(centred, net.Sqrt(net.Add(variance, 0.01))), variance])


def test_shape_arithmetic_on_a_free_dimension():
    net = Net()
    x = net.input("n", 6, name="x")
    rows = net.Gather(net.Shape(x), 0)
    pairs = net.Reshape(x, net.Concat(net.Unsqueeze(net.Mul(rows, 3), [0]), [2], axis=0))
    outputs = [pairs, net.Range(0, rows, 2), net.Slice(x, [1], [4], [0]), rows]
    assert_matches(net, outputs, *({"x": net.normal(n, 6)} for n in (1, 2, 9)))


def test_indexing():
    net = Net()
    x, pairs = net.input(2, 3, 4, 5), net.input(value=[[[0, -1]], [[2, 1]]])
    outputs = [
        net.GatherND(x, pairs, batch_dims=1),
        net.GatherElements(x, net.input(value=net.random.integers(-3, 3, (2, 2, 4, 5))), axis=1),
        net.ScatterND(x, [[1, 2], [0, 0]], net.input(2, 4, 5)),
        net.ScatterElements(x, [[[[4, 0]]]], net.input(1, 1, 1, 2), axis=3),
        net.CumSum(x, 2),
        net.CumSum(x, -1, exclusive=1, reverse=1),
        net.ConcatFromSequence(net.SplitToSequence(x, 2, axis=2), axis=0, new_axis=1),
    ]
    assert_matches(net, outputs)


def test_same_padding_on_a_free_image():
    net = Net()
    x, same = net.input(1, 2, "h", "w", name="x"), {"auto_pad": "SAME_UPPER", "strides": [2, 3]}
    y = net.MaxPool(net.Conv(x, net.normal(3, 2, 3, 4), **same), kernel_shape=[3, 3], **same)
    assert_matches(net, [y], *({"x": net.normal(1, 2, *size)} for size in ((1, 1), (8, 19), (13, 30))))


def test_linear_algebra_and_spectra():
    net = Net(opset=20)
    x, signal = net.input("n", 3, 4, 4, name="x"), net.input("n", 40, 1, name="signal")
    equations = {"nijj->in": [x], "...ij,...jk,lk": [x, x, net.normal(2, 4)], "nabc,nabc,a->n": [x, x, net.normal(3)]}
    outputs = [net.Einsum(*operands, equation=equation) for equation, operands in equations.items()]
    spectrum = net.DFT(signal, 32, 1, onesided=1)
    outputs += [net.Det(x), spectrum, net.DFT(spectrum, "", 1, inverse=1), net.STFT(signal, 8, net.normal(16))]
    outputs.append(net.DFT(spectrum, "", 1, inverse=1, onesided=1))
    assert_matches(net, outputs, *({"x": net.normal(n, 3, 4, 4), "signal": net.normal(n, 40, 1)} for n in (1, 3)))


def test_every_unsupported_operator_is_named_at_once():
    net = Net()
    y = net.Frobnicate(net.input(4), name="first", domain="acme")
    y = net.MaxRoiPool(net.Frobnicate(net.Relu(y), name="second", domain="acme"), name="third")
    with pytest.raises(UnsupportedOperatorError) as caught:
        load(net.model(y))
    assert "acme.Frobnicate (nodes 'first', 'second'); MaxRoiPool (node 'third')" in str(caught.value)


def test_training_mode_is_refused():
    net = Net()
    with pytest.raises(UnsupportedAttributeError, match=r"'drop'.*training mode"):
        load(net.model(net.Dropout(net.input(4), 0.5, np.array(True), name="drop")))


def test_opset_before_7_is_refused():
    net = Net(opset=6)
    with pytest.raises(InputError, match="opset 6"):
        load(net.model(net.Add(net.input(4), 1.0, broadcast=1)))


def test_a_config_that_does_not_suit_the_weights_names_the_layer():
    net = Net()
    model = net.model(net.MatMul(net.input("n", "k"), net.normal(4, 2), name="dense"))
    with pytest.raises(InputError, match=r"dense.*5.*4"):
        load(model, input_shape={"x0": [1, 5]})


def test_bad_data_fails_one_run_and_names_the_layer():
    net = Net()
    ids, table = net.input(value=[1, 2], name="ids"), net.normal(5, 3)
    with load(net.model(net.Gather(table, ids, name="embed"), net.Div([6, 6], ids, name="share"))) as model:
        with pytest.raises(ModelError, match=r"index is out of range in layer 'embed' \(Gather\)"):
            model.run([1, 5])
        with pytest.raises(ModelError, match="divided by zero in layer 'share'"):
            model.run([1, 0])
        np.testing.assert_array_equal(model.run([-1, 3])[0], table[[-1, 3]])
