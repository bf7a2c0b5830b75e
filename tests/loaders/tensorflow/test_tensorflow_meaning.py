"""Compiled TensorFlow operators on hard values, against TensorFlow itself, for each kind of file."""

import importlib
import itertools

import numpy as np
import pytest

from compiler.loaders.tensorflow.startup import tf
from graphs import Net, assert_same, compile_file, computing_steps, watching_builds

pytestmark = pytest.mark.filterwarnings("ignore")
FORMS = ["frozen graph", "SavedModel", "Keras", "TFLite"]


def save(function, specs, form, folder):
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    if form == "frozen graph":
        with tf.Graph().as_default() as graph:
            results = function(*(tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs))
            for name, y in results.items():
                tf.identity(y, name)
        tf.io.write_graph(graph, str(folder), "graph.pb", as_text=False)
    elif form == "SavedModel":
        tf.saved_model.save(tf.Module(), folder, traced)
    elif form == "Keras":
        import tf_keras as keras

        inputs = [keras.Input(type_spec=spec, name=spec.name) for spec in specs]
        keras.Model(inputs, function(*inputs)).save(folder / "model.h5")
    else:
        (folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert())


def assert_exact(function, form, folder, **inputs):
    """The function's outputs are in the order of their names. The compile verifies on hard values of its own."""
    save(function, [tf.TensorSpec([None], x.dtype, name) for name, x in inputs.items()], form, folder)
    model, _ = compile_file(folder, input_shape={name: [-1] for name in inputs})
    expected = function(*map(tf.constant, inputs.values()))
    for (name, theirs), ours in zip(expected.items(), model.run(inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), err_msg=name, strict=True)


def every_pair(first, second, dtype):
    return [np.array(column, dtype) for column in zip(*itertools.product(first, second), strict=True)]


def integers(a, b):
    divisor = tf.where(tf.equal(b, 0), tf.ones_like(b), b)
    return {
        "after": a > b,
        "before": a < b,
        "days": a // 24,
        "hours": a % 24,
        "quotient": a // divisor,
        "remainder": a % divisor,
        "same": tf.equal(a, b),
        "until": a <= b,
    }


@pytest.mark.parametrize(("form", "dtype"), list(zip(FORMS, ["int32", "int64", "int64", "int32"], strict=True)))
def test_negative_and_large_integers(tmp_path, form, dtype):
    values = [0, 1, -1, 7, -7, 24, -24, -25, 2**24 + 1, 1_700_000_001, 1_700_000_002, -1_700_000_001]
    a, b = every_pair(values, values, dtype)
    assert_exact(integers, form, tmp_path, a=a, b=b)


def guarded(clicks, views):
    return {"rate": tf.where(views > 0, clicks / views, tf.zeros_like(clicks))}


@pytest.mark.parametrize("form", FORMS)
def test_where_beside_a_division_by_zero(tmp_path, form):
    clicks, views = every_pair([0, 3, -2], [0, 4, -1], "float32")
    assert_exact(guarded, form, tmp_path, clicks=clicks, views=views)


@pytest.mark.parametrize("form", FORMS[:3])
def test_one_hot_outside_its_range_is_zero(tmp_path, form):
    code = np.int32([0, 3, -1, -4, 4, 2])
    assert_exact(lambda code: {"flags": tf.one_hot(code, 4)}, form, tmp_path, code=code)


def timestamps(seconds, period):
    """TensorFlow's optimiser turns a division by a constant into a product, which rounds another way."""
    now = tf.cast(seconds, tf.float32)
    days = now / 86400.0
    return {
        "days": days,
        "phase": tf.sin(now / 3600.0),
        "ratio": now / (tf.abs(tf.cast(period, tf.float32)) + 1),
        "share": days - tf.floor(days),
        "true": seconds / 7,
        "week": tf.cast(days / 7.0, tf.int32),
        "wrapped": tf.math.floormod(now / 60.0, 60.0),
    }


@pytest.mark.parametrize("form", FORMS[:3])
def test_verification_passes_large_integers_that_are_divided_as_floats(tmp_path, form):
    save(timestamps, [tf.TensorSpec([None], tf.int32, name) for name in ("seconds", "period")], form, tmp_path)
    model, _ = compile_file(tmp_path)
    assert model.metadata["Verification"]["HardCases"] > 0
    inputs = {"seconds": np.int32([1000, -5000, 90_001]), "period": np.int32([3, 0, -9])}
    expected = [y.numpy() for y in timestamps(*map(tf.constant, inputs.values())).values()]
    assert_same(model.output_names, model.run(inputs), expected)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_dense_layer_on_sequences_keeps_its_rows_apart(tmp_path, package):
    """It multiplies the batch by the number of steps, and must do that while compiling."""
    keras = importlib.import_module(package)
    source = keras.Sequential([keras.Input((6, 4)), keras.layers.Dense(3)])
    source.save(tmp_path / "model.keras")
    model, _ = compile_file(tmp_path)
    x = Net().normal(3, 6, 4)
    assert_same(["y"], model.run(x), [source(x).numpy()])
    assert model.metadata["Rows"] == {"Independent": True}


def test_an_ordinary_network_stays_fused_and_keeps_its_rows_apart(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    k = keras.layers
    image = keras.Input((16, 16, 3))
    first = k.ReLU()(k.BatchNormalization()(k.Conv2D(16, 3, 2)(k.ZeroPadding2D()(k.Rescaling(1 / 255)(image)))))
    y = k.Conv2D(16, 1)(k.ReLU(6)(k.DepthwiseConv2D(3, padding="same")(first)))
    y = k.Flatten()(k.MaxPooling2D()(k.ReLU()(y + first)))
    source = keras.Model(image, k.Dense(3, activation="softmax")(k.Dense(8, activation="relu")(y)))
    source.set_weights([each + Net().random.uniform(0, 0.1, each.shape) for each in source.get_weights()])
    source.save(tmp_path / "model.keras")
    with watching_builds() as builds:
        model, _ = compile_file(tmp_path / "model.keras")
    x = Net().normal(3, 16, 16, 3)
    assert_same(["y"], model.run(x), [source(x).numpy()])
    assert model.metadata["Rows"] == {"Independent": True}
    computing = [kind for kind, _ in computing_steps(builds[0])]
    assert computing == ["Map", "Conv", "Conv", "Conv", "Pool", "MatMul", "MatMul", "Softmax"]
