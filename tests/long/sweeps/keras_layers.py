"""Every built-in Keras 3 layer that takes numbers, as a .keras file, a SavedModel and a TFLite file, beside Keras."""

import contextlib
import importlib
import inspect
import io
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from compiler.errors import CompileError, InputError, first_line
from compiler.importer.tvm_startup import load_tvm
from compiler.loaders.tensorflow.startup import tf
from graphs import compile_file
from sweeps.ledger import Outcome, known_refusals, run_sweep

keras = importlib.import_module("keras")  # after TensorFlow, whose start is quietened
layers = keras.layers
REFUSALS = known_refusals(Path(__file__).with_name("keras_refusals.txt"))
FORMS = ("keras", "saved", "tflite")
SHAPES = {1: (6, 4), 2: (8, 6, 3), 3: (4, 6, 4, 2)}
IMAGE, STEPS, IDS = SHAPES[2], SHAPES[1], ("int64", 3)
AUGMENTING = "Rand.*|AugMix|CutMix|MixUp|Mosaic|Solarization"
# These take text or code, are parts of other layers, or only describe one.
NOT_LAYERS_OF_NUMBERS = {
    *("StringLookup", "TextVectorization", "Lambda", "TFSMLayer", "FlaxLayer", "JaxLayer", "TorchModuleWrapper"),
    *("Layer", "Wrapper", "InputLayer", "InputSpec", "GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells"),
}


def _cells():
    return [layers.LSTMCell(5), layers.GRUCell(4), layers.SimpleRNNCell(3)]


# The first pattern that matches a layer's name gives its arguments, and then its inputs where they are not the usual.
RECIPES = {
    "Activation": lambda: ({"activation": "gelu"},),
    "(Additive)?Attention": lambda: ({}, [STEPS, STEPS]),
    "GroupedQueryAttention": lambda: ({"head_dim": 3, "num_query_heads": 4, "num_key_value_heads": 2}, STEPS, STEPS),
    "MultiHeadAttention": lambda: ({"num_heads": 2, "key_dim": 3, "dropout": 0.1}, STEPS, STEPS),
    "ConvLSTM.D": lambda: ({"filters": 2, "kernel_size": 2},),
    "Depthwise.*": lambda: ({"kernel_size": 3, "depth_multiplier": 2},),
    ".*Conv.D.*": lambda: ({"filters": 5, "kernel_size": 3, "strides": 2, "padding": "same"},),
    "(Ternary)?Dense": lambda: ({"units": 5},),
    "EinsumDense": lambda: ({"equation": "abc,cd->abd", "output_shape": (6, 5), "bias_axes": "d"},),
    ".*Embedding": lambda: ({"input_dim": 10, "output_dim": 4}, IDS),
    "Add|Average|Concatenate|Maximum|Minimum|Multiply|Subtract": lambda: ({}, [STEPS, STEPS]),
    "Dot": lambda: ({"axes": 2, "normalize": True}, [STEPS, STEPS]),
    "GroupNormalization": lambda: ({"groups": 2},),
    "SpectralNormalization|TimeDistributed": lambda: ({"layer": layers.Dense(3)},),
    "Normalization": lambda: ({"mean": [1, 2, 3, 4], "variance": [4, 3, 2, 1]},),
    "Adaptive.*": lambda: ({"output_size": 3},),
    "(Max|Average)Pooling.D": lambda: ({"pool_size": 2},),
    "CategoryEncoding": lambda: ({"num_tokens": 10, "output_mode": "count"}, IDS),
    "Discretization": lambda: ({"bin_boundaries": [0.1, 0.5, 0.7]},),
    "HashedCrossing": lambda: ({"num_bins": 5}, [("int64", 1), ("int64", 1)]),
    "Hashing": lambda: ({"num_bins": 5}, IDS),
    "IntegerLookup": lambda: ({"vocabulary": [7, 2, 5, 100]}, IDS),
    "CenterCrop|RandomCrop|Resizing": lambda: ({"height": 5, "width": 4}, IMAGE),
    "MaxNumBoundingBoxes": lambda: ({"max_number": 3}, IMAGE),
    "RandomPosterization": lambda: ({"factor": 4}, IMAGE),
    "RandomTranslation|RandomZoom": lambda: ({"height_factor": 0.2, "width_factor": 0.2}, IMAGE),
    "Random(Brightness|Contrast|Hue|Rotation|Saturation|Sharpness|ColorDegeneration)": lambda: ({"factor": 0.3}, IMAGE),
    "ContrastLimited.*": lambda: ({"tile_grid_size": (2, 2)}, IMAGE),
    "Rand.*|AugMix|AutoContrast|CutMix|Equalization|MixUp|Mosaic|Solarization": lambda: ({}, IMAGE),
    "MelSpectrogram": lambda: ({"fft_length": 32, "sequence_stride": 16, "num_mel_bins": 6}, (128,)),
    "STFTSpectrogram": lambda: ({"frame_length": 16, "frame_step": 8, "fft_length": 16}, (64, 1)),
    "Pipeline": lambda: ({"layers": [layers.Rescaling(2.0), layers.CenterCrop(4, 4)]}, IMAGE),
    "Rescaling": lambda: ({"scale": 0.5, "offset": 1},),
    "GaussianNoise": lambda: ({"stddev": 0.2},),
    ".*Dropout.*": lambda: ({"rate": 0.2},),
    "Cropping.D": lambda: ({"cropping": 1},),
    "Permute": lambda: ({"dims": (2, 1)},),
    "RepeatVector": lambda: ({"n": 3}, (4,)),
    "Reshape": lambda: ({"target_shape": (-1, 3)},),
    "Bidirectional": lambda: ({"layer": layers.LSTM(3, return_sequences=True)},),
    "GRU|LSTM|SimpleRNN": lambda: ({"units": 5, "dropout": 0.1, "return_sequences": True},),
    "RNN": lambda: ({"cell": _cells()},),
    ".*": lambda: ({},),
}
KINDS = {kind.__name__: kind for kind in vars(layers).values() if inspect.isclass(kind)}
CASES = [f"{name} {form}" for name in sorted(KINDS.keys() - NOT_LAYERS_OF_NUMBERS) for form in FORMS]


def _input(shape, rows):
    if isinstance(shape, list):
        return [_input(each, rows) for each in shape]
    return keras.Input(shape[1:], rows, shape[0]) if isinstance(shape[0], str) else keras.Input(shape, rows)


def model_of(name, form):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    settings, *shapes = next(recipe for pattern, recipe in RECIPES.items() if re.fullmatch(pattern, name))()
    rank = re.search(r"(\d)D", name)
    usual = (*[3] * name.startswith("ConvLSTM"), *SHAPES[int(rank[1]) if rank else 1])
    # The converter's defaults take a recurrent layer only with a fixed batch, and without dropout.
    is_recurrent = form == "tflite" and re.search("LSTM|GRU|RNN|Bidirectional", name)
    settings = {key: value for key, value in settings.items() if not (is_recurrent and key == "dropout")}
    arguments = _input(shapes or [usual], 1 if is_recurrent else None)
    inputs = keras.tree.flatten(arguments)
    model = keras.Model(inputs if inputs[1:] else inputs[0], KINDS[name](**settings)(*arguments))
    for weights in model.trainable_weights:
        weights.assign_add(np.random.default_rng(1).normal(0, 0.1, weights.shape).astype("f4"))
    return model


def save(model, form, folder):
    with contextlib.redirect_stdout(io.StringIO()):
        if form == "keras":
            model.save(path := folder / "model.keras")
            keras.models.load_model(path)
        elif form == "saved" and re.fullmatch(AUGMENTING, type(model.layers[-1]).__name__):
            archive = keras.export.ExportArchive()  # since model.export() would leave the layer random
            archive.track(model)
            archive.add_endpoint("serve", lambda x: model(x, training=False), [tf.TensorSpec(model.input_shape)])
            archive.write_out(path := folder / "saved")
        elif form == "saved":
            model.export(path := folder / "saved")
        else:
            (path := folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return path


def judge(case):
    name, form = case.split()
    random = np.random.default_rng(0)
    rows = 1 if form == "tflite" else 3
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        try:
            model = model_of(name, form)
            path = save(model, form, Path(folder))
        except Exception as error:  # Keras cannot save every layer, nor the converter's defaults take it
            return Outcome("left out", first_line(error))
        shapes = [(x.dtype, (rows, *x.shape[1:])) for x in model.inputs]
        inputs = [random.integers(0, 10, n) if "int" in dtype else random.random(n, "f4") for dtype, n in shapes]
        expected = np.asarray(model(inputs if inputs[1:] else inputs[0], training=False))
        try:
            artifact, _ = compile_file(path)
        except CompileError as error:
            return Outcome("refused" if isinstance(error, InputError) else "wrong", error.message)
    (actual,) = artifact.run(dict(zip(sorted(artifact.input_names, key=_input_number), inputs, strict=True)))
    if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-3, 1e-4):
        return Outcome("wrong", "it differs from Keras")
    return Outcome("right")


def _input_number(name):
    return re.sub(r":\d+$", "", name)


def main():
    load_tvm()
    logging.disable(logging.WARNING)
    return run_sweep(CASES, judge, REFUSALS)


if __name__ == "__main__":
    sys.exit(main())
