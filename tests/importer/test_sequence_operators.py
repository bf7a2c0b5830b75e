"""Recurrent layers and loops, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

from graphs import Net, assert_matches, compile_here

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(net, kind, x, *rest, hidden=7, direction="forward", **attributes):
    ways, width = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    weights = [net.normal(ways, width, 5) / 2, net.normal(ways, width, hidden) / 3, net.normal(ways, 2 * width)]
    add = getattr(net, kind)
    return add(x, *weights, *rest, outputs=2 + (kind == "LSTM"), hidden_size=hidden, direction=direction, **attributes)


@pytest.mark.parametrize("kind", GATES)
def test_free_length_and_batch_in_each_direction(kind, seed):
    net = Net(seed=seed)
    x, lengths = net.input("steps", "batch", 5, name="x"), net.input("batch", dtype="int32", name="lengths")
    start = net.input(2, "batch", 7, name="start")
    outputs = [*layer(net, kind, x, hidden=19), *layer(net, kind, x, direction="reverse")]
    outputs += layer(net, kind, x, lengths, start, direction="bidirectional")

    def feed(steps, batch):
        lengths = net.random.integers(1, steps + 1, batch, np.int32)
        return {"x": net.normal(steps, batch, 5), "lengths": lengths, "start": net.normal(2, batch, 7)}

    assert_matches(net, outputs, feed(1, 1), feed(9, 4), feed(30, 2))


def test_optional_parts():
    net = Net()
    x, state = net.input(6, 2, 5), net.normal(1, 2, 7)
    hard = {"activations": ["HardSigmoid", "Relu", "Tanh"], "activation_alpha": [0.3], "activation_beta": [0.4]}
    outputs = [
        *layer(net, "LSTM", x, "", state, state, net.normal(1, 21)),
        *layer(net, "LSTM", x, input_forget=1, clip=0.9),
        *layer(net, "LSTM", x, **hard),
        *layer(net, "GRU", x, linear_before_reset=1),
    ]
    assert_matches(net, outputs)


def test_a_long_sequence_is_not_unrolled(tmp_path):
    def code_bytes(steps):
        net = Net()
        model = net.model(*layer(net, "LSTM", net.input(steps, 1, 5)))
        return compile_here(model, tmp_path / str(steps), verify=False)[1].sizes["Code"]

    assert code_bytes(2000) < 1.1 * code_bytes(20)


FIBONACCI = """
    body (int64 turn, bool going, float[2] a, float[2] b) => (bool more, float[2] b2, float[2] sum, float[2] seen) {
        b2 = Identity(b)
        sum = Add(a, b)
        seen = Mul(a, scale)
        peak = ReduceMax<keepdims = 0>(sum)
        more = Less(peak, limit)
    }
"""


def fibonacci(net, turns, stack=True):
    body = onnx.parser.parse_graph(FIBONACCI)
    del body.output[4 if stack else 3 :]
    net.input(name="limit", value=np.float32(1e9))
    net.input(2, name="scale")
    return net.Loop(turns, np.array(True), net.input(2), np.float32([1, 2]), body=body, outputs=2 + stack)


def test_a_loop_swaps_state_reads_outer_values_and_stacks():
    net = Net()
    assert_matches(net, fibonacci(net, 9))


def test_a_while_loop_ends_on_its_condition():
    net = Net()
    outputs = fibonacci(net, "", stack=False)
    assert_matches(net, outputs, net.feeds, net.feeds | {"limit": np.array(20, "f4")})


def test_a_stacking_loop_ends_early():
    net = Net()
    outputs = fibonacci(net, 9)
    assert_matches(net, outputs, net.feeds | {"limit": np.array(5, "f4")})
