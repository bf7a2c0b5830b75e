"""Detectors with their post-processing inside, from TensorFlow and TFLite."""

import os

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from compiler.errors import InputError
from compiler.loaders.tensorflow.startup import tf
from graphs import Net, assert_same, compile_file

pytestmark = pytest.mark.filterwarnings("ignore")
NET = Net()
KERNEL, CLASSES, MOST = NET.normal(4, 4, 3, 7) / 4, 3, 10
ANCHORS = np.float32([[y / 6, x / 6, 0.4, 0.4] for y in range(6) for x in range(6)])


def ssd_head(images):
    """Corners [batch, 36, 4] and scores [batch, 36, 3]. A black image scores a half everywhere."""
    cells = tf.reshape(tf.nn.conv2d(images, KERNEL, 4, "VALID"), [-1, len(ANCHORS), 4 + CLASSES])
    centres, sides = cells[..., :2] * 0.04 + ANCHORS[:, :2], tf.exp(cells[..., 2:4] * 0.2) * ANCHORS[:, 2:]
    return tf.concat([centres - sides / 2, centres + sides / 2], -1), tf.sigmoid(cells[..., 4:])


def combined(images):
    boxes, scores = ssd_head(images)
    return list(tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 4, MOST, 0.3, 0.8))


def first_image(images):
    boxes, scores = (x[0] for x in ssd_head(images))
    likely = tf.reduce_max(scores, 1) > 0.7
    boxes, scores = tf.boolean_mask(boxes, likely), tf.boolean_mask(scores, likely)
    chosen, best = tf.image.non_max_suppression_with_scores(boxes, tf.reduce_max(scores, 1), MOST, 0.3)
    return [tf.gather(boxes, chosen), best, tf.gather(tf.argmax(scores, 1), chosen)]


def each_image(images):
    """As in TensorFlow's Object Detection API: a loop over the batch, whose results are padded by a branch."""

    def detect(pair):
        boxes, scores = pair
        rows = []
        for label in range(CLASSES):
            chosen = tf.image.non_max_suppression(boxes, scores[:, label], MOST, 0.3, 0.8)
            rows.append(tf.concat([tf.gather(boxes, chosen), tf.gather(scores[:, label : label + 1], chosen)], 1))
        rows = tf.concat(rows, 0)
        count = tf.shape(rows)[0]
        rows = tf.gather(rows, tf.math.top_k(rows[:, 4], count).indices)
        rows = tf.cond(count > MOST, lambda: rows[:MOST], lambda: tf.pad(rows, [[0, MOST - count], [0, 0]]))
        return tf.ensure_shape(rows, [MOST, 5]), tf.minimum(count, MOST)

    return list(tf.map_fn(detect, ssd_head(images), fn_output_signature=(tf.float32, tf.int32)))


def two_stages(images):
    """As in Faster R-CNN: the proposals, however many, are cropped and classified again."""
    boxes, scores = (x[0] for x in ssd_head(images))
    proposals = tf.gather(boxes, tf.image.non_max_suppression(boxes, tf.reduce_max(scores, 1), MOST, 0.5, 0.7))
    crops = tf.image.crop_and_resize(images, proposals, tf.zeros(tf.shape(proposals)[:1], tf.int32), [8, 8])
    features = tf.nn.max_pool2d(tf.nn.conv2d(crops, KERNEL, 2, "SAME"), 2, 2, "VALID")
    return [proposals, tf.nn.softmax(tf.reduce_mean(features, [1, 2]))]


@pytest.mark.parametrize(
    "detector", [two_stages, combined, each_image, *([first_image] if os.environ.get("NEO_TEST_LONG") else [])]
)
def test_a_tensorflow_detector(tmp_path, detector):
    module = tf.Module()
    module.detect = tf.function(detector, [tf.TensorSpec([None, 24, 24, 3], name="images")], autograph=False)
    tf.saved_model.save(module, str(tmp_path), signatures=module.detect.get_concrete_function())
    model, _ = compile_file(tmp_path)
    for images in (NET.normal(3, 24, 24, 3), NET.normal(1, 24, 24, 3) / 2, np.zeros((2, 24, 24, 3), "f4")):
        assert_same(model.output_names, model.run(images), [y.numpy() for y in detector(images)])


def post_processor(**settings):
    """A TFLite file of that one operator. TensorFlow's converter writes it only for its own detection library."""
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    limits = {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3, "max_detections": MOST}
    options = scales | limits | {"num_classes": CLASSES, "max_classes_per_detection": 1} | settings
    shapes = {"codes": [1, 36, 4], "scores": [1, 36, CLASSES + 1], "anchors": [36, 4]}
    shapes |= {name: [] for name in ("boxes", "classes", "best", "count")}
    tensors = [schema.TensorT(shape=shape, name=name, buffer=int(name == "anchors")) for name, shape in shapes.items()]
    operator = schema.OperatorT(inputs=[0, 1, 2], outputs=[3, 4, 5, 6], customOptions=list(flexbuffers.Dumps(options)))
    custom = schema.BuiltinOperator.CUSTOM
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(custom, "TFLite_Detection_PostProcess", builtinCode=custom)],
        subgraphs=[schema.SubGraphT(tensors, [0, 1], [3, 4, 5, 6], [operator])],
        buffers=[schema.BufferT(), schema.BufferT(data=ANCHORS.view("u1").ravel())],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize(
    "settings", [{}, {"max_classes_per_detection": 2}, {"use_regular_nms": True, "detections_per_class": 4}], ids=str
)
def test_tflite_detection_post_process(tmp_path, settings):
    (tmp_path / "model.tflite").write_bytes(content := post_processor(**settings))
    model, interpreter = compile_file(tmp_path)[0], Interpreter(model_content=content)
    interpreter.allocate_tensors()
    counts = set()
    for likely in (36, 4, 0):
        scores = np.round(NET.normal(1, 36, CLASSES + 1) * 64) / 64
        scores[:, likely:] -= 9
        inputs = [NET.normal(1, 36, 4), scores]
        for number, array in enumerate(inputs):
            interpreter.set_tensor(number, array)
        interpreter.invoke()
        *theirs, count = (interpreter.get_tensor(number) for number in (3, 4, 5, 6))
        for table in theirs:  # LiteRT leaves the other rows undefined
            table[:, int(count[0]) * settings.get("max_classes_per_detection", 1) :] = 0
        assert_same(model.output_names, model.run(inputs), [*theirs, count])
        counts.add(count[0])
    assert 0 in counts and len(counts) == 3


def test_tflite_post_processing_with_absurd_settings(tmp_path):
    (tmp_path / "model.tflite").write_bytes(post_processor(max_detections=2**30))
    with pytest.raises(InputError, match=r"PostProcess layer 'boxes'.*out of range"):
        compile_file(tmp_path)
