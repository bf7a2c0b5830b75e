"""The forest kernels against a plain walk of the source trees, and `ai.onnx.ml` against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx

import estimators
from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.ir.trees import Trees, make_forest
from compiler.loaders.onnx_writer import OnnxWriter
from graphs import (
    Net,
    assert_close,
    assert_matches,
    assert_same,
    compile_file,
    load,
    reference,
    shaped_like,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 1e300, 0.1]
COLUMNS = 3


def random_tree(random, depth, width, outputs, sets):
    left, levels = [], [0]
    for level in levels:
        splits = level < depth and random.random() < (0.95 if level < 6 else 0.5)
        left.append(len(levels) if splits else -1)
        levels += [level + 1] * 2 * splits
    left, count = np.array(left), len(left)
    threshold = np.where(random.random(count) < 0.1 * sets, random.choice(SPECIAL, count), random.normal(size=count))
    chosen = np.flatnonzero((left >= 0) & (random.random(count) < 0.1 * sets))
    return Trees(
        left,
        left + 1,
        random.integers(0, COLUMNS, count),
        threshold,
        random.random(count) < 0.5,
        random.integers(-99, 99, (count, width)) / 8,
        strict=random.random(count) < 0.5,
        first_output=random.integers(0, outputs - width + 1),
        ranges={int(i): np.sort(random.choice(threshold, (random.integers(4), 2))) for i in chosen},
    )


def walk(trees, row, outputs):
    total = np.zeros(outputs)
    for tree in trees:
        node = 0
        while tree.left[node] >= 0:
            x, bound = row[tree.feature[node]], tree.threshold[node]
            if node in tree.ranges:
                left = any(low <= x <= high for low, high in tree.ranges[node])
            else:
                left = x < bound if tree.strict[node] else x <= bound
            node = (tree.left if (tree.missing_left[node] if x != x else left) else tree.right)[node]
        total[tree.first_output : tree.first_output + tree.values.shape[1]] += tree.values[node]
    return total


def forest_model(trees, outputs, dtype, result):
    writer = OnnxWriter([TensorSpec("x", dtype, ("rows", COLUMNS))])
    forest = make_forest(trees, np.zeros(outputs, result), dtype, COLUMNS)
    return writer.finish([("y", writer.forest(writer.inputs["x"], forest))])


@pytest.mark.parametrize(
    ("depth", "width", "outputs", "dtype", "result", "target"),
    [
        (0, 1, 2, "float32", "float32", "host"),
        (2, 1, 1, "float64", "float64", "host"),
        (6, 1, 3, "float32", "float32", "host"),
        (6, 1, 1, "float32", "float64", "ml_c5"),
        (5, 1, 2, "float32", "float32", "LINUX_X86_64"),
        (6, 11, 11, "float32", "float64", "ml_c6g"),
        (9, 2, 2, "float32", "float32", "host"),
        (30, 1, 1, "float64", "float32", "host"),
        (30, 3, 3, "float32", "float64", "ml_c5"),
    ],
)
def test_every_row_takes_its_branch(seed, depth, width, outputs, dtype, result, target):
    random = np.random.default_rng([seed, depth])
    trees = [random_tree(random, depth, width, outputs, sets=depth > 9) for _ in range(27)]
    rows = random.choice(np.concatenate([tree.threshold for tree in trees]), (300, COLUMNS)).astype(dtype)
    rows = np.nextafter(rows, rows + random.integers(-1, 2, rows.shape).astype(dtype))
    rows = np.where(random.random(rows.shape) < 0.1, random.choice(SPECIAL, rows.shape), rows).astype(dtype)
    expected = np.array([walk(trees, row, outputs) for row in rows.astype("f8")], result)
    target = target if target.startswith("LINUX") else shaped_like(target)
    with load(forest_model(trees, outputs, dtype, result), target) as ours:
        for count in (1, 15, 16, 64, 129, 300, 9001):
            picked = random.integers(0, len(rows), count)
            np.testing.assert_array_equal(ours.run(rows[picked])[0], expected[picked], strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": [0, -1, -1]}, "cycle"),
        ({"right": [7, 0, 0]}, "does not exist"),
        ({"feature": [5, 0, 0]}, "6 columns.* 3"),
    ],
)
def test_damaged_trees(change, message):
    tables = {"left": [1, -1, -1], "right": [2, 0, 0], "feature": [0, 0, 0], **change}
    tree = Trees(*map(np.array, tables.values()), np.zeros(3), True, np.zeros((3, 1)))
    with pytest.raises(InputError, match=message):
        make_forest([tree], np.zeros(1), "float32", COLUMNS)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_every_mode_of_the_onnx_operator(seed, aggregate):
    random, net, trees = np.random.default_rng(seed), Net(), 12
    modes = random.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"], (trees, 3))
    y = net.TreeEnsembleRegressor(
        net.input(value=random.choice([-1, 0, -0.0, 1, 2, np.nan, np.inf], (200, 2)).astype("f4")),
        domain="ai.onnx.ml",
        aggregate_function=aggregate,
        n_targets=2,
        base_values=[0.5, -1.0],
        nodes_treeids=np.repeat(np.arange(trees), 7),
        nodes_nodeids=list(range(7)) * trees,
        nodes_modes=[mode for splits in modes for mode in [*(f"BRANCH_{m}" for m in splits), *["LEAF"] * 4]],
        nodes_truenodeids=[1, 3, 5, 0, 0, 0, 0] * trees,
        nodes_falsenodeids=[2, 4, 6, 0, 0, 0, 0] * trees,
        nodes_featureids=random.integers(0, 2, 7 * trees),
        nodes_values=random.integers(-1, 3, 7 * trees).astype("f4").tolist(),
        nodes_missing_value_tracks_true=random.integers(0, 2, 7 * trees),
        target_treeids=np.repeat(np.arange(trees), 4),
        target_nodeids=[3, 4, 5, 6] * trees,
        target_ids=random.integers(0, 2, 4 * trees) if aggregate != "SUM" else np.repeat(np.arange(trees) % 2, 4),
        target_weights=random.normal(size=4 * trees).tolist(),
    )
    assert_matches(net, [y])


def test_set_membership():
    net, tensor = Net(opset=21), onnx.numpy_helper.from_array
    y = net.TreeEnsemble(
        net.input(value=np.array([[1.2], [3.4], [-0.12], [np.nan], [12], [7]] * 20, "f4")),
        domain="ai.onnx.ml",
        n_targets=2,
        tree_roots=[0],
        nodes_modes=tensor(np.array([0, 6, 6], "u1")),
        nodes_featureids=[0, 0, 0],
        nodes_splits=tensor(np.array([11, 0, 0], "f4")),
        nodes_truenodeids=[1, 0, 1],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 2, 3],
        nodes_falseleafs=[0, 1, 1],
        membership_values=tensor(np.array([1.2, 3.7, 7, np.nan, 12, np.nan], "f4")),
        leaf_targetids=[0, 1, 1, 0],
        leaf_weights=tensor(np.array([1, 10, 1000, 100], "f4")),
    )
    model = net.model(y)
    model.opset_import[1].version = 5
    assert_close(load(model).run(net.feeds), reference(model, net.feeds))


@pytest.mark.parametrize(
    "name",
    [
        *("tree text", "extra two", "boosting two", "boosting text", "histogram positive nan 0.23", "isolation"),
        *("logistic text", "linear pair", "svc text", "svc-scores two", "one-class", "svr", "mlp text"),
        *("one-hot three", "ordinal", "scalers", "binarizer"),
    ],
)
def test_exports_of_skl2onnx(name, tmp_path):
    rows = estimators.rows(150, 1, name.split()).astype("f4") + np.array([0.01, 0.01, 0.01, 0, 0], "f4")
    model = to_onnx(estimators.fit(name), rows[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    expected = reference(model, {"X": rows})
    onnx.save(model, tmp_path / "model.onnx")
    ours, result = compile_file(tmp_path)
    outputs = result.metadata["Model"]["Outputs"]
    if isinstance(expected[-1], list):
        expected[-1] = np.array([[row[label] for label in outputs[-1]["classes"]] for row in expected[-1]])
    if expected[0].dtype == object:
        expected[0] = np.array(list(map(outputs[0]["classes"].index, expected[0])))
    assert_same(ours.output_names, ours.run(rows), [y.astype("f4") if y.dtype == "f8" else y for y in expected])
