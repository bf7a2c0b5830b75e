"""A free dimension may be 0 wherever the model allows it."""

import numpy as np
import pytest

from compiler.runtime import Model, ModelError, Status
from graphs import Net, assert_matches, assert_same, classifier, compile_here, load, reference, transformer

HEADS, WIDTH = 2, 8


def decoder():
    """One layer of causal attention, with past and present keys and values, as exporters write it."""
    net = Net()
    x = net.Gather(net.normal(10, HEADS * WIDTH), net.input("batch", "length", name="ids", dtype="int64"))

    def heads():
        projected = net.MatMul(x, net.normal(HEADS * WIDTH, HEADS * WIDTH) / 4)
        return net.Transpose(net.Reshape(projected, [0, 0, HEADS, WIDTH]), perm=[0, 2, 1, 3])

    past = [net.input("batch", HEADS, "past", WIDTH, name=name) for name in ("past_key", "past_value")]
    keys, values = (net.Concat(earlier, heads(), axis=2) for earlier in past)
    first, total = (net.Gather(net.Shape(tensor), np.int64(2)) for tensor in (past[0], keys))
    positions = net.Unsqueeze(net.Range(first, total, np.int64(1)), [1])
    visible = net.LessOrEqual(net.Range(np.int64(0), total, np.int64(1)), positions)
    scores = net.Where(visible, net.MatMul(heads(), net.Transpose(keys, perm=[0, 1, 3, 2])), -1e9)
    return net.model(net.MatMul(net.Softmax(scores), values), keys, values)


def test_a_decoder_starts_from_an_empty_cache(tmp_path):
    model = decoder()
    folder, _ = compile_here(model, tmp_path)
    assert any(0 in array.shape for array in np.load(folder / "check.npz").values())
    ours = Model(folder)
    keys = values = np.zeros((2, HEADS, 0, WIDTH), "f4")
    for ids in ([[1, 2, 3], [4, 5, 6]], [[7], [8]], [[9], [0]]):
        feeds = {"ids": np.array(ids), "past_key": keys, "past_value": values}
        outputs = ours.run(feeds)
        assert_same(ours.output_names, outputs, reference(model, feeds))
        _, keys, values = outputs
    with pytest.raises(ModelError, match="disagree on 'past'"):
        ours.run(feeds | {"past_key": keys[:, :, :0]})


def test_an_empty_batch_gives_empty_outputs():
    model = load(classifier())
    for rows in (0, 2, 0):
        assert [y.shape for y in model.run(np.zeros((rows, 3, 12, 12), "f4"))] == [(rows, 5), (rows, 16)]
    assert load(transformer()).run(np.zeros((3, 0), int))[0].shape == (3, 0, 24)


def test_sums_and_products_over_nothing_are_zero():
    net = Net()
    x = net.input("rows", 4, name="x")
    outputs = [net.ReduceSum(x, [0]), net.MatMul(net.Transpose(x), net.Relu(x)), net.Exp(x)]
    assert_matches(net, outputs, *({"x": net.normal(rows, 4)} for rows in (3, 0, 1)))


@pytest.mark.parametrize("kind", ["ReduceMean", "ReduceMax"])
def test_a_dimension_that_needs_an_element_is_refused(kind):
    net = Net()
    model = load(net.model(getattr(net, kind)(net.input("rows", 4, name="x"), [0])))
    with pytest.raises(ModelError, match=r"has shape \[0, 4\]") as refusal:
        model.run(np.zeros((0, 4), "f4"))
    assert refusal.value.status is Status.BAD_INPUT
