"""The GPU's products and attention, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.gpu import lowering, tiling
from compiler.gpu.passes import specialised_for_gpu
from compiler.ir import ops
from compiler.ir.sizes import Symbol
from compiler.passes import optimise
from compiler.targets import find_target
from graphs import Net, assert_matches, gpu_like, imported, operators

FREE = Symbol(0, "rows").size


def eighths(net, *shape):
    """Their products and sums are exact in any order."""
    return (net.random.integers(-8, 9, shape) / 8).astype("f4")


def specialised(net, outputs):
    graph = imported(net.model(*outputs))
    optimise(graph)
    return specialised_for_gpu(graph, find_target("ml_p5").gpu)


@pytest.mark.parametrize("row", ["ml_p5", "rk3399"])
def test_any_tiling_gives_exact_results(row, seed, monkeypatch):
    net = Net(seed=[seed, len(row)])

    def at_random(problem, gpu):
        choices = tiling.candidates(problem.dtype, problem.depth, gpu)
        return [(choices[net.random.integers(len(choices))], 1)]

    monkeypatch.setattr(lowering, "choose_tilings", at_random)
    outputs = []
    for rows, depth, columns in ((150, 1096, 136), (33, 77, 41), (1, 24, 8)):
        residual = net.input(value=eighths(net, rows, columns))
        outputs.append(
            net.Add(net.MatMul(net.input(value=eighths(net, rows, depth)), eighths(net, depth, columns)), residual)
        )
    x = net.Relu(net.Conv(net.input(value=eighths(net, 2, 3, 19, 17)), eighths(net, 40, 3, 3, 3), strides=[2, 1]))
    outputs.append(net.Conv(x, eighths(net, 72, 40, 3, 3), eighths(net, 72), pads=[1] * 4))
    assert_matches(net, outputs, target=gpu_like(row), rtol=0)


def test_free_rows_get_a_small_tiling_and_a_large_one():
    target = gpu_like("ml_p5")
    (small, _), (large, _) = tiling.choose_tilings(tiling.Problem("float32", 1, FREE, 384, 384), target.gpu)
    assert small.tile.rows * small.tile.columns < large.tile.rows * large.tile.columns
    net = Net()
    y = net.MatMul(net.input("rows", 384, name="x"), eighths(net, 384, 384))
    feeds = [{"x": eighths(net, rows, 384)} for rows in (1, 0, 70, 4000, 3)]
    assert_matches(net, [y], *feeds, target=target, rtol=0)


def attention(net, heads, depth, columns, guarded=False, shared_keys=False):
    """Takes x [batch, queries, 24], memory [batch, keys, 24] and mask [batch, 1, queries, keys]."""
    x, memory = net.input("batch", "queries", 24, name="x"), net.input("batch", "keys", 24, name="memory")

    def projected(source, count, width, order):
        y = net.Add(net.MatMul(source, eighths(net, 24, count * width) / 2), eighths(net, count * width))
        return net.Transpose(net.Reshape(y, [0, 0, count, width]), perm=order)

    key_heads = 1 if shared_keys else heads
    scale = float(depth**-0.25)
    queries = net.Mul(projected(x, heads, depth, [0, 2, 1, 3]), scale)
    keys = net.Mul(projected(memory, key_heads, depth, [0, 2, 3, 1]), scale)
    scores = net.Add(net.MatMul(queries, keys), net.input("batch", 1, "queries", "keys", name="mask"))
    weights = net.Softmax(scores)
    weights = net.Where(net.IsNaN(weights), 0.0, weights) if guarded else weights
    return net.MatMul(weights, projected(memory, key_heads, columns, [0, 2, 1, 3]))


def attention_inputs(net, batch, queries, keys, masked):
    mask = np.where(net.random.random((batch, 1, queries, keys)) < 0.3, masked, 0).astype("f4")
    mask[0, 0, 0] = masked  # a query that may see no key
    mask[-1, 0, -1, :-1] = masked  # and one that sees only the last
    return {"x": eighths(net, batch, queries, 24), "memory": eighths(net, batch, keys, 24), "mask": mask}


@pytest.mark.parametrize(
    ("row", "depth", "columns", "guarded"),
    [
        ("ml_p5", 32, 32, False),
        ("ml_p5", 5, 128, True),
        ("ml_p5", 64, 64, True),
        ("ml_p5", 80, 6, False),
        ("rk3399", 12, 20, True),
    ],
)
def test_attention(row, depth, columns, guarded, seed):
    net = Net(seed=seed)
    y = attention(net, 3, depth, columns, guarded, shared_keys=depth == 5)
    assert operators(specialised(net, [y]), ops.Attention) == [ops.Attention(guarded)]
    shapes = [(1, 1, 1), (2, 37, 150), (1, 70, 16)]
    feeds = [attention_inputs(net, *shape, masked) for shape in shapes for masked in (-np.inf, np.finfo("f4").min)]
    feeds[2]["x"][1, 5, 0] = np.nan
    feeds[3]["mask"][1, 0, 2, 140] = np.inf
    assert_matches(net, [y], *feeds, target=gpu_like(row))


def test_scores_that_are_an_output_are_not_fused_away():
    net = Net()
    weights = net.Softmax(net.MatMul(net.input(2, 5, 8), net.input(2, 8, 7)))
    outputs = [weights, net.MatMul(weights, net.input(2, 7, 8))]
    assert not operators(specialised(net, outputs), ops.Attention)
    assert_matches(net, outputs, target=gpu_like("ml_p5"))


def test_products_of_the_same_data_are_merged():
    net = Net()
    x = net.input(3, 5, 24)
    plain, biased = net.MatMul(x, net.normal(24, 8)), net.Add(net.normal(16), net.MatMul(x, net.normal(24, 16)))
    by_rows = net.Add(net.MatMul(x, net.normal(24, 8)), net.normal(5, 8))
    outputs = [plain, biased, by_rows, net.Relu(net.MatMul(x, net.normal(24, 8)))]
    assert len(operators(specialised(net, outputs), ops.MatMul)) == 3
    assert_matches(net, outputs, target=gpu_like("ml_p5"))
