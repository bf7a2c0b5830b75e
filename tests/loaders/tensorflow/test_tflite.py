"""TFLite files made by TensorFlow's converter. Compiling checks each against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import InputError, UnsupportedOperatorError
from compiler.loaders.tensorflow.startup import tf
from compiler.loaders.tflite import graph, operators
from damage import assert_loads_or_is_refused, damaged
from graphs import Net, assert_same, compile_file

pytestmark = pytest.mark.filterwarnings("ignore")
NET = Net()
KERNEL, DEPTHWISE, DENSE, SMALL = (
    NET.normal(3, 3, 4, 32) / 6,
    NET.normal(3, 3, 32, 1) / 3,
    NET.normal(32, 40) / 5,
    NET.normal(3, 2, 4, 4),
)


def convert(function, shape=(1, 8, 6, 4), form="float32"):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, name="x"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    if form != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if form == "float16" else []
    if form in ("int8", "uint8"):
        converter.representative_dataset = lambda: ([Net(seed=i).normal(*shape)] for i in range(20))
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(form)
    return converter.convert()


def network(x):
    y = tf.nn.relu6(tf.nn.conv2d(x, KERNEL, 2, "SAME") + 0.1)
    y = y + tf.nn.depthwise_conv2d(y, DEPTHWISE, [1] * 4, "SAME")
    return tf.matmul(tf.reduce_mean(y, [1, 2]), DENSE)


def litert(content, x):
    interpreter = Interpreter(model_content=content)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]


def compiled(content, folder, **options):
    (folder / "model.tflite").write_bytes(content)
    return compile_file(folder, **options)[0]


@pytest.mark.parametrize("form", ["float32", "float16", "dynamic", "int8", "uint8"])
def test_each_precision(tmp_path, form):
    model, x = compiled(convert(network, form=form), tmp_path), Net(seed=99).normal(1, 8, 6, 4)
    (source,), (result,) = model.metadata["Model"]["Inputs"], model.metadata["Model"]["Outputs"]
    if "int" in form:
        assert source["dtype"] == result["dtype"] == form
        steps = np.clip(np.round(x / source["scale"]) + source["zero_point"], np.iinfo(form).min, np.iinfo(form).max)
        y = (model.run(steps)[0].astype("f4") - result["zero_point"]) * result["scale"]
    else:
        (y,) = model.run(x)
    np.testing.assert_allclose(y, network(x), atol={"float32": 1e-5, "float16": 3e-3}.get(form, 0.08))


def many_operators(x):
    rows, ids = tf.reshape(x, [2, 24, 4]), tf.argmax(x, 3, tf.int32)
    unary = (tf.abs, tf.negative, tf.exp, tf.sin, tf.cos, tf.tanh, tf.floor, tf.round, tf.sign, tf.square, tf.sigmoid)
    unary += (tf.nn.elu, tf.nn.leaky_relu, tf.nn.gelu, tf.nn.softmax, tf.nn.log_softmax, tf.nn.lrn, tf.math.ceil)
    resizes = (tf.compat.v1.image.resize_bilinear, tf.compat.v1.image.resize_nearest_neighbor)
    pads = [[0, 0], [1, 2], [2, 0], [0, 0]]
    return [
        *(function(x) for function in unary),
        *(
            resize(x, [13, 4], **form)
            for resize in resizes
            for form in ({}, {"align_corners": True}, {"half_pixel_centers": True})
        ),
        *(tf.pad(x, pads, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
        *(
            tf.nn.conv2d_transpose(x, SMALL, [1, *size, 4], 2, mode)
            for size, mode in (([16, 12], "SAME"), ([17, 12], "VALID"))
        ),
        *(reduce(x, [1, -1], keepdims=True) for reduce in (tf.reduce_sum, tf.reduce_max, tf.reduce_min)),
        *tf.split(x, [1, -1], 1),
        *tf.split(x, 2, 2),
        *tf.unstack(rows),
        *tf.math.top_k(rows, 2),
        tf.nn.conv2d(x, SMALL, 1, "SAME", dilations=2),
        tf.nn.conv2d(x, SMALL[:, :, :2], 1, "VALID"),
        tf.nn.max_pool2d(x, 3, 2, "SAME"),
        tf.nn.avg_pool2d(x, 3, 2, "SAME"),
        tf.batch_to_space(
            tf.tanh(tf.space_to_batch(x, [2, 3], [[1, 1], [0, 0]])) * SMALL[0, 0, 0], [2, 3], [[0, 2], [1, 0]]
        ),
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.nn.l2_normalize(x, -1),
        tf.matmul(rows, rows, transpose_b=True),
        tf.where(x > 0, tf.sqrt(tf.abs(x)), tf.math.rsqrt(tf.abs(x) + 1)),
        tf.math.squared_difference(x, tf.reverse(x, [2])),
        tf.stack([rows, rows * 2], 1),
        tf.tile(tf.transpose(rows, [2, 0, 1]), [1, 2, 1]),
        tf.gather(SMALL[0, 0], ids),
        ids // 3 + ids % 2,
        x[0, 6:1:-2, ..., None, 1:],
        tf.slice(x, [0, 1, 2, 0], [1, 3, -1, 2]),
        x * tf.nn.relu6(x + 3) / 6,
    ]


def test_operators(tmp_path):
    content, x = convert(many_operators), Net(seed=5).normal(1, 8, 6, 4)
    model = compiled(content, tmp_path)
    assert_same(model.output_names, model.run(x), litert(content, x))


def test_a_batch_that_may_be_resized(tmp_path):
    content = convert(lambda x: tf.reshape(network(x), [tf.shape(x)[0], 5, -1]), (None, 8, 6, 4))
    model, x = compiled(content, tmp_path, input_shape={"x:0": [-1, 8, 6, 4]}), NET.normal(5, 8, 6, 4)
    assert_same(["y"], model.run(x), litert(content, x))


def test_the_fused_lstm(tmp_path, monkeypatch):
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    source = keras.Sequential([keras.Input((40, 3), batch_size=2), keras.layers.LSTM(5, return_sequences=True)])
    source.set_weights([*source.get_weights()[:2], np.full(20, 4, "f4")])  # the cell grows until it is clipped
    source.save(tmp_path / "saved")
    content, x = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert(), NET.normal(2, 40, 3)
    assert_same(["y"], compiled(content, tmp_path, framework="tflite").run(x), litert(content, x))
    monkeypatch.setattr(graph, "ACCEPTED", graph.ACCEPTED - {"UNIDIRECTIONAL_SEQUENCE_LSTM"})
    with pytest.raises(UnsupportedOperatorError, match="UNIDIRECTIONAL_SEQUENCE_LSTM"):
        compiled(content, tmp_path, framework="tflite")


def test_a_wrong_conversion_of_a_quantised_model_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(operators.CONVERTERS, "ADD", lambda w, options, a, b: w.Sub(a, b))
    with pytest.raises(RuntimeError, match="differs from LiteRT"):
        compiled(convert(network, form="int8"), tmp_path)


@pytest.fixture(scope="module")
def small_file():
    return convert(
        lambda x: tf.nn.softmax(tf.nn.max_pool2d(tf.nn.conv2d(x, SMALL, 1, "SAME"), 2, 2, "VALID")), form="int8"
    )


@settings(max_examples=300)
@given(st.data())
def test_damaged_files(tmp_path_factory, small_file, data):
    assert_loads_or_is_refused(tmp_path_factory, "tflite", {"m.tflite": data.draw(damaged(small_file))})


def test_a_truncated_file(tmp_path, small_file):
    with pytest.raises(InputError, match="Framework cannot load the TFLite model"):
        compiled(small_file[:900], tmp_path)
