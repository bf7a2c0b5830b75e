"""Selection, sampling and scatters, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.runtime import Model, ModelError
from graphs import Net, assert_matches, compile_here, load


def boxes_and_scores(net, batch, classes, count):
    """Coarse values, so that scores tie and boxes coincide, have no area, or are inside out."""
    boxes = net.random.integers(0, 9, (batch, count, 4)).astype("f4")
    return {"boxes": boxes, "scores": net.random.integers(0, 20, (batch, classes, count)).astype("f4") / 20}


def test_non_max_suppression(seed):
    net = Net(seed=seed)
    boxes, scores = net.input("b", "n", 4, name="boxes"), net.input("b", "c", "n", name="scores")
    most, least = net.input(name="most", value=[0]), net.input(name="least", value=np.float32([0]))
    outputs = [
        net.NonMaxSuppression(boxes, scores, most, 0.5, least),
        net.NonMaxSuppression(boxes, scores, 2**63 - 1, 0.25, center_point_box=1),
    ]
    settings = [(1, 1, 1, 5, 0), (2, 3, 400, 999, 0.1), (1, 2, 30, 4, 0.5), (2, 2, 9, 3, 2), (1, 1, 9, 0, 0)]
    feeds = [
        boxes_and_scores(net, *shape) | {"most": np.array([most]), "least": np.float32([least])}
        for *shape, most, least in settings
    ]
    assert_matches(net, outputs, *feeds)


def test_results_of_any_size_feed_other_operators(seed):
    net = Net(seed=seed)
    x = net.input("n", 3, name="x")
    rows = net.Compress(x, net.Greater(net.ReduceSum(x, [1], keepdims=0), 0.0), axis=0)
    outputs = [net.NonZero(x), net.Softmax(net.MatMul(rows, net.normal(3, 20))), net.ReduceSum(rows, [0])]
    outputs += [net.Slice(rows, [-1], [-(2**62)], [0], [-1]), net.MatMul(net.Transpose(rows), rows)]
    outputs += [*net.Unique(rows, outputs=4), *net.Unique(x, axis=0, sorted=0, outputs=4)]
    tables = [net.random.integers(-1, 2, (n, 3)) for n in (1, 300)] + [np.zeros((4, 3)), np.ones((2, 3))]
    assert_matches(net, outputs, *({"x": table.astype("f4")} for table in tables))


def test_roi_align(seed):
    net = Net(seed=seed)
    x, regions = net.input(2, 19, 9, 11, name="x"), net.input("r", 4, name="regions")
    operands, size = (x, regions, net.input("r", name="images", dtype="int64")), {"output_height": 3, "output_width": 2}
    old = {"coordinate_transformation_mode": "output_half_pixel", "spatial_scale": 0.5}
    outputs = [net.RoiAlign(*operands, **size), net.RoiAlign(*operands, **size, **old, sampling_ratio=2, mode="max")]

    def feed(count):
        corners = np.sort(net.random.uniform(-4, 20, (count, 2, 2)), axis=1).reshape(-1, 4).astype("f4")
        return net.feeds | {"regions": corners, "images": net.random.integers(0, 2, count)}

    assert_matches(net, outputs, feed(1), feed(25))


def test_sampling_a_free_image(seed):
    net = Net(opset=20, seed=seed)
    x, grid = net.input("n", 4, "h", "w", name="x"), net.input("n", 3, 5, 2, name="grid")
    modes = [("linear", "zeros", 0), ("nearest", "border", 1), ("linear", "reflection", 0)]
    outputs = [net.GridSample(x, grid, mode=m, padding_mode=p, align_corners=a) for m, p, a in modes]
    outputs += net.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 1, 1], storage_order=1, outputs=2)
    outputs.append(net.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER"))
    outputs.append(net.Resize(x, "", np.float32([1, 1, 1.3, 0.7]), mode="linear"))
    shapes = [(1, 2, 2), (2, 7, 10)]
    assert_matches(net, outputs, *({"x": net.normal(n, 4, *s), "grid": net.normal(n, 3, 5, 2)} for n, *s in shapes))


def test_scatters_with_repeated_indices(seed):
    net = Net(seed=seed)
    x, rows = net.input(30, 700), net.input(value=net.random.integers(-30, 30, (400, 1)))
    updates, columns = net.input(400, 700), net.input(value=net.random.integers(-9, 9, (20, 6)))
    outputs = [net.ScatterND(x, rows, updates, reduction=how) for how in ("add", "max")]
    outputs += [net.ScatterElements(x, columns, net.input(20, 6), axis=1, reduction=how) for how in ("mul", "none")]
    assert_matches(net, outputs)


def test_bad_indices_fail_one_run_and_name_the_operator():
    net = Net()
    x, names = net.input(2, 3, 4, 4, name="x"), ["write", "read", "pick", "region", "none"]
    write, read, pick, image, keep = (net.input(value=[1], name=name) for name in names)
    corners = net.input(value=np.float32([[0, 0, 2, 2]]), name="corners")
    outputs = [
        net.ScatterND(x, write, net.normal(3, 4, 4)),
        net.GatherND(x, net.Concat([0], read, axis=0)),
        net.GatherElements(net.Reshape(x, [-1]), pick),
        net.RoiAlign(x, corners, image),
        net.Gather(net.Compress(x, net.Equal(keep, 1), axis=0), net.Sub(write, write)),
    ]
    kinds = ["ScatterND", "GatherND", "GatherElements", "RoiAlign", "table is empty"]
    with load(net.model(*outputs)) as model:
        expected = model.run(net.feeds)
        bad = [({name: [i]}, kind) for name, kind in zip(names, kinds, strict=True) for i in (96, -97, 2**62, -(2**63))]
        for change, kind in [*bad, ({"corners": [[0, 0, np.inf, 1e9]]}, "RoiAlign")]:
            with pytest.raises(ModelError, match=kind):
                model.run(net.feeds | change)
        for ours, before in zip(model.run(net.feeds), expected, strict=True):
            np.testing.assert_array_equal(ours, before)


def test_a_yolo_head_verifies_with_its_post_processing(tmp_path):
    net = Net()
    image = net.input("batch", 3, "height", "width", name="image")
    head = net.Sigmoid(net.Conv(image, net.normal(7, 3, 4, 4) / 5, strides=[4, 4]))
    boxes, scores = net.Split(net.Reshape(head, [0, 7, -1]), [4, 3], axis=1, outputs=2)
    boxes = net.Transpose(boxes, perm=[0, 2, 1])
    chosen = net.NonMaxSuppression(boxes, scores, 20, 0.45, 0.8, center_point_box=1)
    found = net.GatherND(boxes, net.Gather(chosen, [0, 2], axis=1))
    folder, result = compile_here(net.model(found, net.GatherND(scores, chosen)), tmp_path)
    assert result.metadata["Verification"]["Samples"] == 4
    assert [output["shape"] for output in result.metadata["Model"]["Outputs"]] == [[-1, 4], [-1]]
    assert [y.shape for y in Model(folder).run(np.zeros((2, 3, 16, 16), "f4"))] == [(0, 4), (0,)]
