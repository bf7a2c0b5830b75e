"""The operators that ONNX Runtime's optimiser and quantiser write, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from graphs import Net, assert_matches, compile_file

MS = {"domain": "com.microsoft"}


def sentences(net):
    def feed(batch, length):
        lengths = net.random.integers(1, length + 1, batch).astype("i4")
        mask = (np.arange(length) < lengths[:, None]).astype("i4")
        return {"x": net.normal(batch, length, 16), "mask": mask, "past": net.normal(2, batch, 2, 3, 8)}

    x, mask = net.input("batch", "length", 16, name="x"), net.input("batch", "length", name="mask", dtype="int32")
    return x, mask, net.input(2, "batch", 2, 3, 8, name="past"), [feed(1, 1), feed(3, 5)]


def test_attention():
    net = Net()
    x, mask, past, feeds = sentences(net)
    weights, bias, heads = net.normal(16, 48) / 4, net.normal(48), {"num_heads": 2, **MS}
    lengths, keys = net.ReduceSum(mask, [1], keepdims=0), [net.Gather(past, i) for i in (0, 1)]
    steps, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    outputs = [
        net.Attention(x, weights, bias, mask, **heads),
        net.Attention(x, weights, bias, lengths, qkv_hidden_sizes=[12, 12, 24], scale=0.5, **heads),
        *net.Attention(x, weights, bias, "", past, unidirectional=1, outputs=2, **heads),
        net.QAttention(steps, (weights * 99).astype("i1"), bias, scale, 0.01, mask, zero, **heads),
        net.MultiHeadAttention(x, net.Neg(x), x, bias, mask, **heads),
        net.MultiHeadAttention(x, *keys, **heads),
        *net.MultiHeadAttention(x, x, x, "", "", "", *keys, unidirectional=1, outputs=3, **heads),
    ]
    assert_matches(net, outputs, *feeds)


def test_group_query_attention_on_a_prompt_and_on_the_next_token():
    net = Net()
    q, k, v = (net.input(2, "new", width, name=name) for name, width in (("q", 64), ("k", 32), ("v", 32)))
    past = [net.input(2, 2, "old", 16, name=name) for name in ("keys", "values")]
    lengths, total = net.input(2, name="lengths", dtype="int32"), net.input(name="total", value=np.int32(0))
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **MS}
    rotary = {"do_rotary": 1, "local_window_size": 3, "softcap": 2.0}
    outputs = net.GroupQueryAttention(q, k, v, *past, lengths, total, **heads)
    packed = net.Concat(q, k, v, axis=2)
    outputs += net.GroupQueryAttention(packed, "", "", *past, lengths, total, *net.normal(2, 9, 8), **heads, **rotary)

    def feed(new, old, lengths):
        arrays = {"q": net.normal(2, new, 64), "k": net.normal(2, new, 32), "v": net.normal(2, new, 32)}
        arrays |= {"keys": net.normal(2, 2, old, 16), "values": net.normal(2, 2, old, 16)}
        return arrays | {"lengths": np.int32(lengths) - 1, "total": np.array(max(lengths), "i4")}

    assert_matches(net, outputs, feed(5, 8, [5, 5]), feed(1, 5, [6, 4]))


def test_normalisations_activations_and_products():
    net = Net()
    x, mask, past, feeds = sentences(net)
    gamma, beta, bias = net.normal(3, 16)
    layer, _, _, total = net.SkipLayerNormalization(x, net.Relu(x), gamma, beta, bias, outputs=4, **MS)
    net.nodes[-1].output[1:3] = ["", ""]
    tables = [net.normal(rows, 16) for rows in (2, 9, 2)]
    steps = [net.random.integers(0, 256, table.shape, np.uint8) for table in (*tables, gamma, beta)]
    image, turns = net.Gather(past, 0), net.normal(2, 12, 4)
    nibbles, scales = net.random.integers(0, 256, (5, 1, 8), np.uint8), net.normal(5)
    outputs = [
        *(layer, total, net.SkipSimplifiedLayerNormalization(x, x, gamma, **MS)),
        *net.EmbedLayerNormalization(mask, mask, *tables, gamma, beta, mask, outputs=2, **MS),
        *net.QEmbedLayerNormalization(mask, mask, *steps, mask, *[0.1] * 5, *[np.uint8(9)] * 5, outputs=2, **MS),
        *(net.BiasGelu(x, bias, **MS), net.FastGelu(x, bias, **MS), net.Gelu(x, **MS), net.QuickGelu(x, **MS)),
        net.FusedMatMul(x, x, transB=1, alpha=0.5, **MS),
        net.FusedGemm(net.Flatten(x, axis=2), net.normal(16, 3), activation="LeakyRelu", activation_alpha=0.2, **MS),
        net.FusedConv(image, net.normal(3, 2, 2, 2), activation="Clip", activation_params=[0.0, 1.0], **MS),
        net.RotaryEmbedding(x, [2], *turns, interleaved=1, **MS),
        net.MatMulNBits(x, nibbles, scales, K=16, N=5, bits=4, block_size=16, **MS),
        net.DynamicQuantizeMatMul(x, net.random.integers(-60, 60, (16, 5), np.int8), scales, "", scales, **MS),
    ]
    assert_matches(net, outputs, *feeds)


def test_integer_products_are_exact():
    net = Net()
    x = net.input(value=net.random.integers(0, 256, (2, 40, 5, 6), np.uint8))
    kernel, matrix = (net.random.integers(0, 256, shape, np.uint8) for shape in ((6, 20, 3, 3), (1200, 7)))
    convolved = net.ConvInteger(x, kernel, np.uint8(9), np.uint8(3), group=2, pads=[1, 0, 1, 2])
    assert_matches(net, [convolved, net.MatMulInteger(net.Flatten(x), matrix, np.uint8(1), matrix[0])])


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = ({"x": Net(seed=seed).normal(1, 4, 12, 12)} for seed in range(4))

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_what_the_quantiser_writes_verifies(tmp_path, form):
    net = Net()
    y = net.Conv(net.input(1, 4, 12, 12, name="x"), net.normal(8, 4, 3, 3) / 6, net.normal(8), pads=[1] * 4)
    y = net.Concat(net.Add(y, net.LeakyRelu(y)), net.Mul(y, net.Sigmoid(y)), axis=1)
    y = net.Flatten(net.GlobalAveragePool(net.AveragePool(y, kernel_shape=[2, 2])))
    y = net.MatMul(net.Gemm(y, net.normal(9, 16) / 4, net.normal(9), transB=1), net.normal(9, 5) / 3)
    model, path = onnx.shape_inference.infer_shapes(net.model(y, net.Softmax(y))), tmp_path / "model.onnx"
    settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(model, path, Samples(), per_channel=True, reduce_range=True, **settings)
    kinds = {node.op_type for node in onnx.load(path).graph.node}
    assert form == "QDQ" or {"QLinearConv", "QLinearAdd", "QGemm", "QLinearSoftmax", "QLinearConcat"} <= kinds
    spreads = compile_file(path)[1].metadata["Verification"]["Quantisation"]
    assert all(spread["Difference"] <= spread["Allowed"] < 0.1 for spread in spreads)
