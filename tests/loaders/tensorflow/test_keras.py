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
