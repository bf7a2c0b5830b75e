"""Writes ONNX's random operators as arithmetic on a seed, so that the artifact and the reference draw the same noise.

Each element's draw is a hash of the seed, the node and the element's position. The seed is a weight of the graph, which
the importer replaces by the runtime's.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from compiler.ir.sizes import SEED
from compiler.onnx_tools.graphs import layer_name, live_nodes

RANDOM_KINDS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
OLDEST_OPSET = 11  # the first with Range
_PRIME = 2**31 - 1  # the product of two remainders fits in int64
_KEYS = (1_103_515_245, 1_664_525, 214_013_177)
_BITS = 23  # of a draw, which float32 holds with half a step added


class _Writer:
    def __init__(self, node: onnx.NodeProto, graph: onnx.GraphProto, streams: Any) -> None:
        self.node = node
        self.graph = graph
        self.streams = streams
        self.nodes: list[onnx.NodeProto] = []
        self._numbers = itertools.count()

    def _name(self) -> str:
        return f"{self.node.output[0]}/noise{next(self._numbers)}"

    def _operand(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        self.graph.initializer.append(numpy_helper.from_array(array, self._name()))
        return self.graph.initializer[-1].name

    def __call__(self, kind: str, *operands: Any, **attributes: Any) -> str:
        result = self._name()
        name = f"{layer_name(self.node)}#{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self._operand, operands)), [result], name, **attributes))
        return result

    def _mixed(self, x: str, key: Any) -> str:
        """(x + key) ** 5, which permutes the remainders."""
        x = self("Mod", self("Add", x, key), _PRIME)
        square = self("Mod", self("Mul", x, x), _PRIME)
        return self("Mod", self("Mul", self("Mod", self("Mul", square, square), _PRIME), x), _PRIME)

    def uniform(self, shape: str) -> str:
        """Strictly between 0 and 1."""
        key = self._mixed(self._mixed(SEED, _KEYS[0]), _KEYS[1] * (1 + next(self.streams)))
        places = self("Range", 0, self("ReduceProd", shape, keepdims=0), 1)
        hashed = self._mixed(self._mixed(places, key), self._mixed(key, _KEYS[2]))
        steps = self("Cast", self("Mod", hashed, 2**_BITS), to=TensorProto.FLOAT)
        return self("Reshape", self("Mul", self("Add", steps, 0.5), 2.0**-_BITS), shape)

    def normal(self, shape: str) -> str:
        """By the method of Box and Muller."""
        radius = self("Sqrt", self("Mul", self("Log", self.uniform(shape)), -2.0))
        return self("Mul", radius, self("Cos", self("Mul", self.uniform(shape), 2 * math.pi)))


def _classes(w: _Writer, logits: str, count: int) -> str:
    """Each draw is the class whose logit is highest once Gumbel noise is added."""
    shape = w("Shape", logits)
    rows, classes = (w("Gather", shape, [axis]) for axis in (0, 1))
    noise = w("Log", w("Neg", w("Log", w.uniform(w("Concat", rows, [count], classes, axis=0)))))
    spread = w("Reshape", w("Cast", logits, to=TensorProto.FLOAT), w("Concat", rows, [1], classes, axis=0))
    return w("ArgMax", w("Sub", spread, noise), axis=2, keepdims=0)


def _drawn(w: _Writer, settings: dict[str, Any]) -> str:
    kind, inputs = w.node.op_type, w.node.input
    if kind == "Multinomial":
        return _classes(w, inputs[0], settings.get("sample_size", 1))
    shape = w("Shape", inputs[0]) if inputs else w("Identity", list(settings["shape"]))
    if kind == "Bernoulli":
        return w("Less", w.uniform(shape), w("Cast", inputs[0], to=TensorProto.FLOAT))
    if kind.startswith("RandomNormal"):
        return w("Add", w("Mul", w.normal(shape), settings.get("scale", 1.0)), settings.get("mean", 0.0))
    low, high = settings.get("low", 0.0), settings.get("high", 1.0)
    return w("Add", w("Mul", w.uniform(shape), high - low), low)


def _element_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    declared = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)
    }
    return declared | {tensor.name: tensor.data_type for tensor in graph.initializer}


def use_seeded_noise(model: onnx.ModelProto) -> bool:
    """Changes the model, and returns whether it draws any noise. What lies in a loop or a branch is left as it is."""
    graph = model.graph
    if not any(node.op_type in RANDOM_KINDS for node in live_nodes(graph)):
        return False
    if next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < OLDEST_OPSET:
        return False
    types = _element_types(model)
    streams = itertools.count()
    nodes = []
    for node in graph.node:
        if node.op_type in RANDOM_KINDS:
            w = _Writer(node, graph, streams)
            settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            usual = TensorProto.INT32 if node.op_type == "Multinomial" else TensorProto.FLOAT
            dtype = settings.get("dtype") or types.get(node.output[0]) or usual
            last = helper.make_node("Cast", [_drawn(w, settings)], node.output, node.name, to=dtype)
            nodes += [*w.nodes, last]
        else:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.append(numpy_helper.from_array(np.array(0, np.int64), SEED))
    return True
