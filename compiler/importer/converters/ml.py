"""The `ai.onnx.ml` operators, apart from trees. Where the standard is silent, they do as ONNX Runtime does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from compiler.importer.converters.own import couple
from compiler.importer.markers import write_require
from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.onnx_tools import svm_graph


def numbers(node: OnnxNode, *names: str, dtype: Any = None) -> np.ndarray:
    """The first of these attributes that it has, whether a list or a tensor; otherwise an empty array."""
    for name in names:
        if (value := node.attribute(name, None)) is not None:
            value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            if (array := np.asarray(value)).dtype.kind in "OSU":
                raise node.unsupported(f"text, in {name!r},")
            return array.astype(dtype or array.dtype).ravel()
    return np.zeros(0, dtype)


def rows_of(node: OnnxNode, dtype: str = "float32") -> Tensor:
    x = node.ops.cast(node.inputs[0], dtype)
    return node.ops.Unsqueeze(x, [0]) if len(node.shape()) == 1 else x


def class_labels(node: OnnxNode) -> np.ndarray:
    return numbers(node, "classlabels_strings", "classlabels_ints", "classlabels_int64s", dtype=np.int64)


def post_transform(node: OnnxNode, scores: Tensor) -> Tensor:
    o, kind = node.ops, node.attribute("post_transform", 0)
    if kind in ("NONE", 0):
        return scores
    if kind in ("SOFTMAX", 1):
        return o.Softmax(scores, axis=1)
    if kind in ("LOGISTIC", 2):
        return o.Sigmoid(scores)
    if kind in ("SOFTMAX_ZERO", 3):
        return o.Softmax(o.Where(o.Greater(o.Abs(scores), 1e-7), scores, -np.inf), axis=1)
    raise node.unsupported(f"the post_transform {kind}")


def best_label(node: OnnxNode, scores: Tensor) -> Tensor:
    return node.ops.Gather(class_labels(node), node.ops.ArgMax(scores, axis=1, keepdims=0))


def _linear(node: OnnxNode, outputs: int) -> Tensor:
    weights, bias = (numbers(node, name, dtype="f4") for name in ("coefficients", "intercepts"))
    y = node.ops.MatMul(rows_of(node), weights.reshape(outputs, -1).T.copy())
    return node.ops.Add(y, bias) if bias.size else y


def linear_classifier(node: OnnxNode) -> list[Tensor]:
    if len(numbers(node, "intercepts")) != (classes := len(class_labels(node))):
        raise node.unsupported("fewer rows of coefficients than classes")
    scores = _linear(node, classes)
    return [best_label(node, scores), post_transform(node, scores)]


def _svm(node: OnnxNode, weights: np.ndarray) -> Tensor:
    settings = [*numbers(node, "kernel_params", dtype=float).tolist(), 0.0, 0.0, 0.0]
    kernel = svm_graph.SvmKernel(node.attribute("kernel_type", "LINEAR").lower(), *settings[:3])
    vectors, bias = numbers(node, "support_vectors", dtype="f8").reshape(len(weights), -1), numbers(node, "rho")
    scores = svm_graph.decisions(node.ops, rows_of(node, "float64"), kernel, vectors, weights, bias.astype("f8"))
    return node.ops.cast(scores, "float32")


def svm_regressor(node: OnnxNode) -> Tensor:
    o, weights = node.ops, numbers(node, "coefficients", dtype="f8")[:, None]
    if node.attribute("n_supports", 0):
        y = _svm(node, weights)
    else:
        y = o.Add(o.MatMul(rows_of(node), weights.astype("f4")), numbers(node, "rho", dtype="f4"))
    return o.Sub(o.Mul(o.cast(o.Greater(y, 0.0), "float32"), 2.0), 1.0) if node.attribute("one_class", 0) else y


def svm_classifier(node: OnnxNode) -> list[Tensor]:
    o, counts = node.ops, numbers(node, "vectors_per_class", dtype=int).tolist()
    if len(counts) < 2 or node.attribute("post_transform", "NONE") != "NONE":
        raise node.unsupported("a post_transform, or having no support vectors,")
    weights = svm_graph.pair_weights(numbers(node, "coefficients", dtype="f8").reshape(len(counts) - 1, -1), counts)
    scores = _svm(node, weights)
    label = best_label(node, svm_graph.votes(o, o.Greater(scores, 0.0), len(counts), "float32"))
    if (slope := numbers(node, "prob_a", dtype="f4")).size:
        offset = numbers(node, "prob_b", dtype="f4")
        return [label, couple(node, svm_graph.coupling_matrix(o, scores, slope, offset, len(counts)))]
    return [label, o.Concat(o.Neg(scores), scores, axis=1) if len(counts) == 2 else scores]


def _matches(node: OnnxNode, x: Tensor, keys: np.ndarray) -> Tensor:
    """With a new last axis. NaN matches NaN."""
    o, x = node.ops, node.ops.Unsqueeze(x, [-1])
    found = o.Equal(x, keys)
    return o.Or(found, o.And(o.IsNaN(x), np.isnan(keys))) if np.isnan(keys).any() else found


def label_encoder(node: OnnxNode) -> Tensor:
    def table(name: str) -> np.ndarray:
        floats = f"{name}_floats" in node.attributes
        kinds = (f"{name}_{kind}" for kind in ("strings", "int64s", "floats", "tensor"))
        return numbers(node, "classes_strings", *kinds, dtype="f4" if floats else None)

    o, keys, values = node.ops, table("keys"), table("values")
    default = numbers(node, "default_tensor", "default_float" if values.dtype.kind == "f" else "default_int64")
    values = np.append(values, default if default.size else -0.0 if values.dtype.kind == "f" else -1).astype(
        values.dtype
    )
    positions = o.Where(_matches(node, node.inputs[0], keys), np.arange(len(keys)), len(keys))
    return o.Gather(values, o.ReduceMin(positions, [-1], keepdims=0))


def one_hot_encoder(node: OnnxNode) -> Tensor:
    o, categories = node.ops, numbers(node, "cats_strings", "cats_int64s", dtype=np.int64)
    y = o.cast(_matches(node, o.cast(node.inputs[0], "int64"), categories), "float32")
    return y if node.attribute("zeros", 1) else write_require(node, y, o.Greater(o.ReduceMax(y, [-1]), 0.0))


def imputer(node: OnnxNode) -> Tensor:
    o, x, kind = node.ops, node.inputs[0], "float" if "float" in node.dtype() else "int64"
    mark = np.array(node.attribute(f"replaced_value_{kind}", 0), node.dtype())
    fill = numbers(node, f"imputed_value_{kind}s", dtype=node.dtype())
    return o.Where(o.IsNaN(x) if np.isnan(mark) else o.Equal(x, mark), fill, x)


def normalizer(node: OnnxNode) -> Tensor:
    o, x = node.ops, node.ops.cast(node.inputs[0], "float32")
    size = {"MAX": o.ReduceMax, "L1": o.ReduceL1, "L2": o.ReduceL2}[node.attribute("norm", "MAX")](x, [-1])
    return o.Div(x, o.Where(o.Equal(size, 0.0), 1.0, size))


def scaler(node: OnnxNode) -> Tensor:
    o, dtype = node.ops, "float64" if node.dtype() == "float64" else "float32"
    offset, scale = (numbers(node, name, dtype=dtype) for name in ("offset", "scale"))
    return o.cast(o.Mul(o.Sub(o.cast(node.inputs[0], dtype), offset), scale), "float32")


def binarizer(node: OnnxNode) -> Tensor:
    return node.ops.cast(node.ops.Greater(node.inputs[0], float(node.attribute("threshold", 0.0))), node.dtype())


def feature_vectorizer(node: OnnxNode) -> Tensor:
    o, parts = node.ops, []
    for i, width in enumerate(node.attribute("inputdimensions")):
        x = o.cast(node.inputs[i], "float32")
        x = o.Slice(o.Flatten(x, axis=int(len(node.shape(i)) > 1)), [0], [width], [1])
        parts.append(o.Pad(x, [0, 0, 0, width - node.context.shape(x)[1]]))
    return o.Concat(*parts, axis=1)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "ArrayFeatureExtractor": lambda node: node.ops.Gather(
        rows_of(node, node.dtype()), node.ops.Reshape(node.inputs[1], [-1]), axis=-1
    ),
    "Binarizer": binarizer,
    "FeatureVectorizer": feature_vectorizer,
    "Imputer": imputer,
    "LabelEncoder": label_encoder,
    "LinearClassifier": linear_classifier,
    "LinearRegressor": lambda node: post_transform(node, _linear(node, node.attribute("targets", 1))),
    "Normalizer": normalizer,
    "OneHotEncoder": one_hot_encoder,
    "Scaler": scaler,
    "SVMClassifier": svm_classifier,
    "SVMRegressor": svm_regressor,
}
