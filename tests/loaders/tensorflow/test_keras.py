"""Files from Keras 2 and Keras 3, against the models that wrote them."""

import importlib

import numpy as np
import pytest

from compiler.errors import InputError
from compiler.loaders.tensorflow.startup import tf
from graphs import Net, assert_same, compile_file

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["tf_keras", "keras"])
def keras(request):
    module = importlib.import_module(request.param)
    module.utils.set_random_seed(0)
    return module


def image_model(keras):
    k = keras.layers
    image, extra = keras.Input((8, 10, 3), name="image"), keras.Input((4,), name="extra")
    y = k.Dropout(0.5)(k.BatchNormalization()(k.Conv2D(6, 3, strides=2, padding="same", activation="relu")(image)))
    y = k.Conv2DTranspose(4, 3, strides=2, padding="same")(k.UpSampling2D()(k.SeparableConv2D(5, 3)(y)))
    y = k.Concatenate()([k.Flatten()(k.MaxPooling2D()(y)), extra])
    return keras.Model([image, extra], [k.Dense(3, activation="softmax", name="z")(y), k.Dense(2, "gelu", name="a")(y)])


def agrees(model, source, inputs, ours=None):
    expected = tf.nest.flatten(source(inputs if len(inputs) > 1 else inputs[0]))
    assert_same(model.output_names, model.run(ours or inputs), list(map(np.asarray, expected)), rtol=1e-3)


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_its_own_layout_with_a_free_batch(keras, tmp_path, name):
    (source := image_model(keras)).save(tmp_path / name)
    model, _ = compile_file(tmp_path)
    assert (model.input_names, model.output_names) == (["image", "extra"], ["z", "a"])
    agrees(model, source, [Net().normal(3, 8, 10, 3), Net().normal(3, 4)])


def test_neos_channels_first_config(keras, tmp_path):
    (source := image_model(keras)).save(tmp_path / "model.hdf5")
    model, result = compile_file(tmp_path, input_shape={"image": [1, 3, 8, 10], "extra": [1, 4]})
    assert model.metadata["Model"]["Inputs"][0]["layout"] == "NCHW" and "NCHW" in result.notes[0]
    image, extra = Net().normal(1, 8, 10, 3), Net().normal(1, 4)
    agrees(model, source, [image, extra], [image.transpose(0, 3, 1, 2), extra])
    with pytest.raises(InputError, match=r"\[1, 3, 9, 9\].*\[batch, 8, 10, 3\]"):
        compile_file(tmp_path, input_shape={"image": [1, 3, 9, 9]})


@pytest.mark.parametrize("steps", [9, None])
def test_recurrent_layers(keras, tmp_path, steps):
    k = keras.layers
    stack = [k.Embedding(30, 6), k.Bidirectional(k.LSTM(5, return_sequences=True)), k.GRU(7, return_sequences=True)]
    stack += [k.GRU(4, reset_after=False, return_sequences=True), k.LSTM(3, recurrent_activation="hard_sigmoid")]
    (source := keras.Sequential([keras.Input((steps,), dtype="int32"), *stack])).save(tmp_path / "model.h5")
    agrees(compile_file(tmp_path)[0], source, [Net().random.integers(0, 30, (2, 9), np.int32)])


def test_lambda_code_needs_trust(keras, tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * 3, name="triple")]).save(tmp_path / "m.h5")
    with pytest.raises(InputError, match=r"Lambda layer, 'triple'.*--trust-model"):
        compile_file(tmp_path)
    assert compile_file(tmp_path, trust_model=True)[0].run([[1, 2]])[0].tolist() == [[3, 6]]


def test_weights_alone_and_truncated_files(keras, tmp_path):
    image_model(keras).save_weights(path := tmp_path / "m.weights.h5")
    with pytest.raises(InputError, match="holds only weights"):
        compile_file(tmp_path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="Framework cannot load the Keras model"):
        compile_file(tmp_path)


def save_as(source, form, folder):
    path = folder / {"keras": "model.keras", "saved": "saved"}[form]
    if form == "keras" or "tf_keras" in type(source).__module__:
        source.save(path)
    else:
        signature = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in source.inputs]
        source.export(path, input_signature=[signature] if signature[1:] else signature)
    return path


@pytest.mark.parametrize("form", ["keras", "saved"])
def test_lookups_buckets_and_recurrent_dropout(keras, form, tmp_path):
    k = keras.layers
    ids, amounts = keras.Input((4,), dtype="int64", name="a_ids"), keras.Input((4,), name="b_amounts")
    vocabulary = [2**40, -5, *range(300, 0, -7)]
    shops = k.Embedding(50, 3)(k.IntegerLookup(vocabulary=vocabulary)(ids))
    buckets = k.Embedding(4, 3)(k.Discretization([-1, 0, 0.5])(amounts))
    source = keras.Model([ids, amounts], k.LSTM(2, dropout=0.1, recurrent_dropout=0.2)(k.Add()([shops, buckets])))
    model, _ = compile_file(save_as(source, form, tmp_path))
    known_and_not = np.array([*vocabulary, 2**40 + 1, -6, 0]).reshape(-1, 4)
    agrees(model, source, [known_and_not, np.resize(np.float32([-1, 0, 0.5, np.nan, -3]), known_and_not.shape)])


@pytest.mark.parametrize("form", ["keras", "saved"])
def test_state_and_text_are_refused_with_the_way_out(keras, form, tmp_path):
    stateful = keras.Sequential([keras.Input((5, 2), 1), keras.layers.GRU(4, stateful=True)])
    with pytest.raises(InputError, match=r"keeps state between calls.*return_state=True"):
        compile_file(save_as(stateful, form, tmp_path))
    reading = keras.Sequential([keras.Input((1,), dtype="string"), keras.layers.StringLookup(vocabulary=["a"])])
    with pytest.raises(InputError, match=r"is text or bytes.*StringLookup"):
        compile_file(save_as(reading, form, tmp_path))


def test_an_export_that_left_augmentation_on_is_refused_with_the_way_out(tmp_path):
    keras = importlib.import_module("keras")
    source = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.RandomFlip(name="flip")])
    source.export(tmp_path / "saved")
    with pytest.raises(InputError, match=r"random numbers at each call, in 'flip(_1)?'.*training=False"):
        compile_file(tmp_path / "saved")


def test_a_custom_layer_is_refused_and_its_saved_model_compiles(keras, tmp_path):
    class Doubling(keras.layers.Layer):
        def call(self, x):
            return x * 2

    source = keras.Sequential([keras.Input((3,)), Doubling()])
    with pytest.raises(InputError, match=r"Doubling.*model\.export\(FOLDER\)"):
        compile_file(save_as(source, "keras", tmp_path))
    agrees(compile_file(save_as(source, "saved", tmp_path))[0], source, [Net().normal(2, 3)])
