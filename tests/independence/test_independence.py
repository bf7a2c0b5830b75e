"""The proof that rows are independent: what it must reach, and what it must never claim."""

import pickle
from collections import Counter

import numpy as np
import onnx
import pytest
import torch

import estimators
import random_rows
from compiler.independence import find_obstacle
from graphs import Net, compile_file, transformer
from row_proofs import imported

FIRST, SECOND = np.array([0]), np.array([1])
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def row_numbers(net, x):
    return net.Unsqueeze(net.Range(0, net.Gather(net.Shape(x), 0), 1), SECOND)


def flat_index(net, x, columns):
    return net.Gather(net.Reshape(x, [-1]), net.Add(net.Mul(row_numbers(net, x), 4), columns))


def from_data(net, x):
    return net.Cast(net.Slice(x, [0], [1], [1]), to=INT64)


def two_towers(net, x):
    left, right = net.Split(net.MatMul(net.Concat(x, net.Abs(x), axis=0), net.normal(4, 4)), num_outputs=2, outputs=2)
    return net.Mul(left, right)


def recurrent(net, x):
    steps = net.Unsqueeze(net.Transpose(x), [2])
    _, last = net.LSTM(steps, net.normal(1, 12, 1), net.normal(1, 12, 3), hidden_size=3, outputs=2)
    return net.Squeeze(last, FIRST)


def recurrent_over_rows(net, x):
    return net.Squeeze(net.RNN(net.Unsqueeze(x, SECOND), net.normal(1, 3, 4), net.normal(1, 3, 3), hidden_size=3), [1])


def branch(net, x, condition):
    arms = {
        name: onnx.parser.parse_graph(f"arm () => (y) {{ y = {kind}({x}) }}")
        for name, kind in (("then_branch", "Abs"), ("else_branch", "Neg"))
    }
    return net.If(condition, **arms)


def dynamically_quantised(net, x):
    return net.DequantizeLinear(*net.DynamicQuantizeLinear(x, outputs=3))


# Each takes [rows, 4], with a free number of rows and with 4.
INDEPENDENT = {
    "softmax within a row": lambda net, x: net.Softmax(x, axis=1),
    "a label": lambda net, x: net.ArgMax(x, axis=1),
    "weights on the left": lambda net, x: net.Transpose(net.MatMul(net.normal(3, 4), net.Transpose(x))),
    "rows folded with features": lambda net, x: net.Reshape(net.Softmax(net.Reshape(x, [-1, 2])), [-1, 4]),
    "two towers in one batch": two_towers,
    "a recurrent layer": recurrent,
    "zeros like the input": lambda net, x: net.Concat(x, net.ConstantOfShape(net.Shape(x)), axis=1),
    "a flat index": lambda net, x: flat_index(net, x, np.array([0, 3])),
    "a checked index from data": lambda net, x: net.GatherND(x, from_data(net, x), batch_dims=1),
    "a scatter within a row": lambda net, x: net.ScatterElements(x, from_data(net, x), net.ReduceMax(x, [1]), axis=1),
}
DEPENDENT = {
    "softmax over the batch": lambda net, x: net.Softmax(x, axis=0),
    "NaN filled from the batch": lambda net, x: net.Where(net.IsNaN(x), net.ReduceMean(x, FIRST), x),
    "dynamic quantisation": dynamically_quantised,
    "a row's position": lambda net, x: net.Add(x, net.Cast(row_numbers(net, x), to=FLOAT)),
    "a running total": lambda net, x: net.CumSum(x, 0),
    "pairs of rows": lambda net, x: net.MatMul(net.MatMul(x, net.Transpose(x)), x),
    "the first row": lambda net, x: net.Add(x, net.Gather(x, 0)),
    "reversed rows": lambda net, x: net.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "sorted rows": lambda net, x: net.TopK(x, net.Shape(x, end=1), axis=0, outputs=2)[0],
    "a transpose undone by a reshape": lambda net, x: net.Reshape(net.Transpose(x), [-1, 4]),
    "rows as time": recurrent_over_rows,
    "a flat index one too far": lambda net, x: flat_index(net, x, np.array([0, -1])),
    "a flat index from data": lambda net, x: flat_index(net, x, from_data(net, x)),
    "a row chosen by data": lambda net, x: net.Gather(x, from_data(net, x)),
    "a scatter across rows": lambda net, x: net.ScatterElements(x, from_data(net, x), net.ReduceMax(x, [1]), axis=0),
    "a branch on the batch": lambda net, x: branch(net, x, net.Greater(net.ReduceMax(x, keepdims=0), 9e9)),
    "a length from the batch": lambda net, x: net.ReduceSum(
        net.Slice(x, [0], net.Reshape(net.ReduceMax(from_data(net, x)), [1]), [1]), SECOND
    ),
    "a count that the data decides": lambda net, x: net.Transpose(net.NonZero(x)),
    "a scalar input": lambda net, x: net.Mul(x, net.input(value=np.float32(2))),
}


def obstacle(rows, build):
    net = Net()
    return find_obstacle(imported(net.model(build(net, net.input(rows, 4)))))


@pytest.mark.parametrize("rows", ["batch", 4])
@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_proved(case, rows):
    assert obstacle(rows, INDEPENDENT[case]) is None


@pytest.mark.parametrize("rows", ["batch", 4])
@pytest.mark.parametrize("case", DEPENDENT)
def test_dependent_rows_are_not(case, rows):
    assert obstacle(rows, DEPENDENT[case])


def test_the_size_of_the_batch_counts_only_where_it_is_free():
    def divided(net, x):
        return net.Div(x, net.Cast(net.Shape(x, end=1), to=FLOAT))

    def branched(net, x):
        return branch(net, x, net.Greater(net.Gather(net.Shape(x), 0), 100))

    for build in (divided, branched):
        assert obstacle("batch", build) and obstacle(4, build) is None
    assert obstacle(1, DEPENDENT["softmax over the batch"]) is None


def test_a_constant_with_a_part_for_each_row():
    same = np.tile(np.float32([1, np.nan, 0, 3]), (4, 1))
    assert obstacle(4, lambda net, x: net.Add(x, same)) is None
    same[3, 2] = -0.0
    assert obstacle(4, lambda net, x: net.Div(x, same))


def test_inputs_may_name_their_rows_differently():
    net = Net()
    assert find_obstacle(imported(net.model(net.Add(net.input("n", 4), net.input("m", 1))))) is None
    assert find_obstacle(imported(transformer())) is None


@pytest.mark.parametrize("lengths_meet", [True, False])
def test_an_index_is_bounded_by_another_inputs_length_only_if_the_two_must_be_equal(lengths_meet):
    net = Net()
    x, y = net.input("rows", "width"), net.input("rows", "length")
    starts = net.Mul(row_numbers(net, x), net.Gather(net.Shape(x), 1))
    picked = net.Gather(net.Reshape(x, [-1]), net.Add(starts, net.Range(0, net.Gather(net.Shape(y), 1), 1)))
    graph = imported(net.model(net.Add(picked, x if lengths_meet else y)))
    assert (find_obstacle(graph) is None) == lengths_meet


def test_random_graphs(seed):
    counts = sum(map(random_rows.check, range(12 * seed, 12 * seed + 12)), Counter())
    assert counts["proved"] > counts["missed"] and counts["dependent"]


class Encoder(torch.nn.Module):
    """A sentence embedding, with the mask made as transformers makes it."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = torch.nn.Embedding(50, 8), torch.nn.Embedding(32, 8)
        self.project, self.norm = torch.nn.Linear(8, 24), torch.nn.LayerNorm(8)

    def forward(self, ids, mask):
        rows, length = ids.shape
        steps = torch.arange(length)
        x = self.words(ids) + self.positions(steps)
        visible = mask.bool()[torch.arange(rows)[:, None, None, None], steps[None, None, None, :]]
        q, k, v = (part.view(rows, length, 2, 4).transpose(1, 2) for part in self.project(x).chunk(3, -1))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible.expand(rows, 1, length, length))
        y = self.norm(x + mixed.transpose(1, 2).reshape(rows, length, 8))
        return (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 7, 2, 3), torch.nn.MaxPool2d(3, 2, 1))
        self.block = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.BatchNorm2d(4))
        self.head = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(4, 4))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [-1, 4])
def test_pytorch_networks(rows, tmp_path):
    ids = torch.ones(4, 6, dtype=torch.int64)
    for module, examples, shapes in (
        (Encoder(), (ids, ids.clone()), {"ids": [rows, -1], "mask": [rows, -1]}),
        (Residual(), (torch.ones(4, 3, 16, 16),), {"x": [rows, 3, 16, 16]}),
    ):
        torch.jit.trace(module.eval(), examples).save(tmp_path / "model.pt")
        assert find_obstacle(imported(tmp_path / "model.pt", input_shape=shapes)) is None


def saved_estimator(name, folder):
    (folder / "model.pkl").write_bytes(pickle.dumps(estimators.fit(name)))
    return folder / "model.pkl"


@pytest.mark.parametrize("name", list(filter(estimators.is_available, estimators.MODELS)))
def test_every_scikit_learn_model(name, tmp_path):
    assert find_obstacle(imported(saved_estimator(name, tmp_path))) is None


def test_an_svms_rows_do_not_change_while_they_wait_for_others_to_converge(tmp_path):
    model, _ = compile_file(saved_estimator("svc text", tmp_path), verify=False)
    rows = estimators.unseen_rows()
    alone = np.concatenate([model.run([row[None]])[1] for row in rows])
    np.testing.assert_allclose(model.run([rows])[1], alone, rtol=1e-6)  # one more turn would move them by about 1e-3
