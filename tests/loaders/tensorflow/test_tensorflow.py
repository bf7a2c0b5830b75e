"""Frozen graphs and SavedModels."""

import numpy as np
import pytest

from compiler.errors import InputError, UnsupportedOperatorError
from compiler.loaders.tensorflow.startup import tf
from graphs import Net, assert_same, compile_file

pytestmark = pytest.mark.filterwarnings("ignore")
v1 = tf.compat.v1
KERNEL, X = Net().normal(3, 3, 2, 4), Net(seed=1).normal(3, 6, 6, 2)
FEATURES = tf.nn.relu(tf.nn.conv2d(X, KERNEL, 2, "SAME")).numpy()
SCORES = tf.nn.softmax(FEATURES.reshape(3, -1)).numpy()


def layers(x, kernel):
    features = tf.nn.relu(tf.nn.conv2d(x, kernel, 2, "SAME"), name="features")
    return features, tf.nn.softmax(tf.reshape(features, [tf.shape(x)[0], -1]), name="scores")


def frozen(path, build=lambda x: layers(x, KERNEL)):
    with tf.Graph().as_default() as graph:
        build(v1.placeholder(tf.float32, [None, 6, 6, 2], name="image"))
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return path


@pytest.mark.parametrize(
    ("name", "framework"), [("graph.pb", None), ("graph.pbtxt", "tensorflow2"), ("saved_model.pb", None)]
)
def test_a_frozen_graph_unaided(tmp_path, name, framework):
    model, _ = compile_file(frozen(tmp_path / name), framework=framework)
    assert (model.input_names, model.output_names) == (["image"], ["scores"])
    assert_same(["scores"], model.run(X), [SCORES])


def test_chosen_outputs_and_names_with_a_suffix(tmp_path):
    options = {"input_shape": {"image:0": [3, 6, 6, 2]}, "compiler_options": {"output_names": ["scores:0", "features"]}}
    model, _ = compile_file(frozen(tmp_path / "graph.pb"), **options)
    assert_same(model.output_names, model.run({"image:0": X}), [SCORES, FEATURES])
    with pytest.raises(InputError, match=r"outputs \['nope'\].*\['scores'\]"):
        compile_file(tmp_path, compiler_options={"output_names": ["nope"]})
    with pytest.raises(InputError, match="Its inputs are: 'image'"):
        compile_file(tmp_path, input_shape={"input": [1, 6, 6, 2]})


def test_a_training_switch_with_a_default(tmp_path):
    def build(x):
        training = v1.placeholder_with_default(False, [], name="training")
        return tf.identity(tf.cond(training, lambda: x * 0, lambda: x + 1), name="y")

    assert_same(["y"], compile_file(frozen(tmp_path / "graph.pb", build))[0].run(X), [X + 1])


@pytest.mark.parametrize("resource", [False, True])
def test_a_saved_model_from_version_1(tmp_path, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 6, 6, 2], name="Placeholder")
        features, scores = layers(x, v1.Variable(KERNEL, use_resource=resource))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(tmp_path / "export/Servo/1"), {"image": x}, {"s": scores, "f": features}
        )
    model, _ = compile_file(tmp_path, input_shape={"Placeholder:0": [-1, 6, 6, 2]})
    assert model.output_names == ["f", "s"]
    assert_same(model.output_names, model.run({"image": X}), [FEATURES, SCORES])


def test_a_saved_model_from_version_2(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None, 6, 6, 2], name="image")
    module.kernel = tf.Variable(KERNEL)
    both = tf.function(lambda x: dict(zip(("features", "scores"), layers(x, module.kernel), strict=True)))
    difference = tf.function(lambda z, a: {"y": z - a}).get_concrete_function(tf.TensorSpec([2]), tf.TensorSpec([2]))
    signatures = {"serving_default": both.get_concrete_function(spec), "difference": difference}
    tf.saved_model.save(module, tmp_path / "1", signatures)

    model, _ = compile_file(tmp_path, framework="tensorflow", compiler_options={"output_names": ["scores"]})
    assert_same(["scores"], model.run(X), [SCORES])
    model, _ = compile_file(tmp_path, compiler_options={"signature_def_key": "difference"})
    assert model.run({"z": [5, 5], "a": [1, 2]})[0].tolist() == [4, 3]
    with pytest.raises(InputError, match=r"it has \['difference', 'serving_default'\]"):
        compile_file(tmp_path, compiler_options={"signature_def_key": "other"})


@pytest.mark.parametrize("framework", [None, "tensorflow"])
def test_a_checkpoint_gets_advice(tmp_path, framework):
    tf.train.Checkpoint(v=tf.Variable(1.0)).save(tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="export a SavedModel"):
        compile_file(tmp_path, framework=framework)


def test_python_and_file_operators_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"PyFunc.*--trust-model"):
        compile_file(frozen(tmp_path / "a.pb", lambda x: v1.py_func(np.sin, [x], tf.float32)))

    @tf.function(input_signature=[tf.TensorSpec([1])])
    def leave_a_file(x):
        tf.io.write_file(str(tmp_path / "ran"), "x")
        return x + 1

    tf.saved_model.save(tf.Module(), tmp_path / "saved", leave_a_file)
    with pytest.raises(InputError, match=r"WriteFile.*--trust-model"):
        compile_file(tmp_path / "saved")
    assert not (tmp_path / "ran").exists()


def test_unsupported_operators_have_their_tensorflow_names(tmp_path):
    with pytest.raises(UnsupportedOperatorError, match=r"Lgamma \(node 'first'\); Digamma"):
        compile_file(frozen(tmp_path / "a.pb", lambda x: tf.math.digamma(tf.math.lgamma(x, name="first"))))


def test_a_truncated_graph(tmp_path):
    path = frozen(tmp_path / "a.pb")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="Framework cannot load the TensorFlow model"):
        compile_file(path)
