"""TFLite files with loops, branches, lists, sparse weights and MediaPipe's operators. LiteRT checks each compile."""

import struct

import flatbuffers
import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from compiler.errors import InputError
from compiler.loaders.tensorflow.startup import tf
from graphs import Net, assert_same, compile_file
from sweeps.tflite_files import _File

pytestmark = pytest.mark.filterwarnings("ignore")


def compiled(converter, folder, **options):
    (folder / "model.tflite").write_bytes(content := converter.convert())
    model = schema.ModelT.InitFromPackedBuf(content)
    return compile_file(folder / "model.tflite", **options)[0], model


def converter_of(function, shape):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, name="x"))
    return tf.lite.TFLiteConverter.from_concrete_functions([traced])


def test_a_branch_inside_a_loop_that_the_data_ends(tmp_path):
    def halved(x):
        def turn(y, count):
            return tf.cond(y[0] > 0, lambda: y / 2, lambda: y[::-1] / -3), count + 1

        y, count = tf.while_loop(lambda y, count: (tf.reduce_max(tf.abs(y)) > 0.3) & (count < 40), turn, [x, 0])
        return y + tf.cast(count, tf.float32)

    model, file = compiled(converter_of(halved, [3]), tmp_path)
    assert len(file.subgraphs) == 5
    for x in np.float32([[0.1, 0, 0], [-5, 70, 2]]):
        assert_same(["y"], model.run(x), [halved(tf.constant(x)).numpy()])


@pytest.mark.parametrize("rows", [1, None])
def test_recurrent_layers_with_and_without_tensorflows_lists(rows, tmp_path):
    layers = [keras.layers.GRU(3, return_sequences=True, go_backwards=True), keras.layers.LSTM(4)]
    source = keras.Sequential([keras.Input((5, 2), rows), *layers])
    converter = tf.lite.TFLiteConverter.from_keras_model(source)
    if rows is None:
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        converter._experimental_lower_tensor_list_ops = False
    model, _ = compiled(converter, tmp_path)
    if rows is None:
        model, _ = compile_file(tmp_path / "model.tflite", input_shape={model.input_names[0]: [-1, 5, 2]})
    x = Net().normal(rows or 3, 5, 2)
    assert_same(["y"], model.run(x), [np.asarray(source(x))], 1e-3)


def test_a_stateful_layer_is_refused(tmp_path):
    source = keras.Sequential([keras.Input((5, 2), 1), keras.layers.LSTM(4, stateful=True)])
    source.export(tmp_path / "saved", verbose=False, input_signature=[tf.TensorSpec([1, 5, 2])])
    with pytest.raises(InputError, match=r"keeps state between calls.*return_state=True"):
        compiled(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")), tmp_path)


def test_sparse_weights_singly_and_in_blocks(tmp_path):
    net = Net()
    scattered = net.normal(3, 3, 8, 16) * (net.random.random((3, 3, 8, 16)) < 0.1)
    blocks = net.normal(16, 32) * (net.random.random((4, 32)) < 0.1).repeat(4, 0)

    def network(x):
        return tf.reduce_mean(tf.nn.conv2d(x, scattered, 1, "SAME"), [1, 2]) @ blocks

    converter = converter_of(network, [1, 4, 4, 8])
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    model, file = compiled(converter, tmp_path)
    assert {len(it.sparsity.traversalOrder) for it in file.subgraphs[0].tensors if it.sparsity} == {3, 4}
    assert_same(["y"], model.run(x := net.normal(1, 4, 4, 8)), [network(x).numpy()])


def test_a_spectrum(tmp_path):
    def spectrum(x):
        y = tf.signal.rfft(x)
        return tf.abs(y) + tf.math.real(y) * tf.math.imag(y)

    model, _ = compiled(converter_of(spectrum, [2, 16]), tmp_path)
    assert_same(["y"], model.run(x := Net().normal(2, 16)), [spectrum(x).numpy()])


def test_mediapipes_pooling_and_unpooling(tmp_path):
    file = _File()
    x, pooled, places, y = (file.tensor([1, *sides, 4], "float32") for sides in [(4, 6), (2, 3), (2, 3), (4, 6)])
    file.graph.inputs, file.graph.outputs, file.graph.operators, file.model.operatorCodes = [x], [y], [], []
    steps = [("MaxPoolingWithArgmax2D", [x], [pooled, places]), ("MaxUnpooling2D", [pooled, places], [y])]
    for number, (name, inputs, outputs) in enumerate(steps):
        node, code = schema.OperatorT(), schema.OperatorCodeT()
        node.inputs, node.outputs, node.opcodeIndex = inputs, outputs, number
        node.customOptions = list(struct.pack("<10i", 2, 2, 2, 2, 2, 0, 0, 0, 0, 0))
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = name
        file.graph.operators.append(node)
        file.model.operatorCodes.append(code)
    builder = flatbuffers.Builder()
    builder.Finish(file.model.Pack(builder), b"TFL3")
    (tmp_path / "model.tflite").write_bytes(builder.Output())
    model, _ = compile_file(tmp_path / "model.tflite")
    image = Net().normal(1, 4, 6, 4)
    highest = image.reshape(1, 2, 2, 3, 2, 4).max((2, 4)).repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(model.run(image)[0], np.where(image == highest, image, 0))
