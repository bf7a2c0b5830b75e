"""Evaluates, while importing, the nodes whose inputs are all known.

A known tensor is a numpy array. One of `object` type holds sizes, some of which are symbolic: this is how
Shape -> Gather -> Concat -> Reshape chains survive a free dimension.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from compiler.ir import sizes
from compiler.ir.sizes import Size
from compiler.onnx_tools.session import open_session
from compiler.system.blame import raise_if_ours

Known = Sequence[np.ndarray | None]

MAX_EXPANSION = 1 << 20  # elements; a larger Expand stays a view, and is not stored in the artifact
MAX_SIZES = 64  # more than that is data, not a shape; folded, each element would get code of its own
_NEVER = ("Random", "Bernoulli", "Multinomial", "Sequence", "SplitToSequence", "Optional", "Loop", "Scan")
_MOVERS = {"Gather", "Slice", "Unsqueeze", "Squeeze", "Reshape", "Flatten", "Expand", "Tile", "Split", "Transpose"}


class _UndecidedError(Exception):
    """The answer depends on the value of a free dimension."""


def _equal(a: Size, b: Size) -> bool:
    if a != b and sizes.lower_bound(a - b) <= 0 and sizes.lower_bound(b - a) <= 0:
        raise _UndecidedError
    return a == b


def _less(a: Size, b: Size) -> bool:
    if sizes.lower_bound(b - a) <= 0 and sizes.lower_bound(a - b) < 0:
        raise _UndecidedError
    return sizes.lower_bound(b - a) > 0


def _truncated(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    if sizes.lower_bound(b) < 0:
        raise _UndecidedError
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b if sizes.lower_bound(a) < 0 else a // b


_ARITHMETIC: dict[str, Callable[[Size, Size], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Mod": operator.mod,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}
_COMPARISONS: dict[str, Callable[[Size, Size], bool]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: not _less(b, a),
    "GreaterOrEqual": lambda a, b: not _less(a, b),
}
_SIZE_TYPES: dict[int, str] = {TensorProto.INT64: "int64", TensorProto.INT32: "int32", TensorProto.FLOAT: "float32"}


def size_array(values: Any, dtype: str = "int64") -> np.ndarray:
    """An array of `dtype` where every size is fixed, and otherwise an array of objects that remembers `dtype`."""
    array = np.array(values, dtype=object)
    if not any(isinstance(item, sizes.Symbolic) for item in array.flat):
        return array.astype(dtype)
    typed = np.empty(array.shape, np.dtype(object, metadata={"dtype": dtype}))
    typed[...] = array
    return typed


def type_of(array: np.ndarray) -> str:
    return array.dtype.metadata["dtype"] if array.dtype.metadata else array.dtype.name


def _as_sizes(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f" and not np.all(np.isfinite(array) & (array == np.floor(array))):
        raise _UndecidedError
    return array.astype(np.int64).astype(object) if array.dtype.kind == "f" else array.astype(object)


def fold(node: onnx.NodeProto, inputs: Known, opsets: Sequence[onnx.OperatorSetIdProto]) -> list[np.ndarray] | None:
    """The node's outputs, or None where it has to be converted."""
    if node.op_type.startswith(_NEVER):
        return None
    if node.op_type == "Identity":
        return [np.asarray(inputs[0])]
    if node.op_type == "Transpose":  # a view, where ONNX Runtime would copy the weights
        order = next((list(attribute.ints) for attribute in node.attribute if attribute.name == "perm"), None)
        if order is None or sorted(order) == list(range(np.asarray(inputs[0]).ndim)):
            return [np.asarray(inputs[0]).transpose(order)]
    if any(array is not None and array.dtype == object for array in inputs):
        try:
            return _fold_sizes(node, inputs, opsets)
        except _UndecidedError:
            return None
    if node.op_type in ("Expand", "ConstantOfShape") and np.prod(np.asarray(inputs[-1]), dtype=float) > MAX_EXPANSION:
        return None
    return _evaluate(node, inputs, opsets)


def _evaluate(
    node: onnx.NodeProto, inputs: Known, opsets: Sequence[onnx.OperatorSetIdProto]
) -> list[np.ndarray] | None:
    feeds = {f"input{i}": array for i, array in enumerate(inputs) if array is not None}
    single = onnx.NodeProto()
    single.CopyFrom(node)
    single.input[:] = [f"input{i}" if array is not None else "" for i, array in enumerate(inputs)]
    single.output[:] = [f"output{i}" for i in range(len(node.output))]
    slots = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = onnx.helper.make_graph(
        [single], "fold", slots, list(map(onnx.helper.make_empty_tensor_value_info, single.output))
    )
    try:
        session = open_session(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
        outputs = session.run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise_if_ours(error)
        return None  # the converter will say what is wrong
    return outputs if all(isinstance(array, np.ndarray) and array.dtype != object for array in outputs) else None


def _fold_sizes(
    node: onnx.NodeProto, inputs: Known, opsets: Sequence[onnx.OperatorSetIdProto]
) -> list[np.ndarray] | None:
    given = [array for array in inputs if array is not None]
    kind, arrays, dtype = node.op_type, list(map(_as_sizes, given)), type_of(given[0])
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if (kind in _ARITHMETIC or kind in _COMPARISONS) and np.broadcast(*arrays).size > MAX_SIZES:
        return None
    if kind == "Cast":
        return [size_array(arrays[0], _SIZE_TYPES[attributes["to"]])] if attributes["to"] in _SIZE_TYPES else None
    if kind in ("Neg", "Floor", "Ceil"):
        return [size_array(-arrays[0] if kind == "Neg" else arrays[0], dtype)]
    if kind == "ReduceProd" and arrays[0].ndim == 1:
        if attributes.get("noop_with_empty_axes") and not any(axes.size for axes in arrays[1:]):
            return [given[0]]
        total = sizes.product(arrays[0])
        return [size_array([total] if attributes.get("keepdims", 1) else total, dtype)]
    if kind in _ARITHMETIC and not attributes.get("fmod") and (kind, dtype) != ("Div", "float32"):
        return [size_array(reduce(np.frompyfunc(_ARITHMETIC[kind], 2, 1), arrays), dtype)]
    if kind in _COMPARISONS:
        return [size_array(np.frompyfunc(_COMPARISONS[kind], 2, 1)(*arrays), "bool")]
    if kind in _MOVERS or kind in ("Concat", "Where"):
        moved = {"Concat": range(len(inputs)), "Where": (1, 2)}.get(kind, (0,))
        return _move(node, inputs, moved, opsets)
    return None


def _move(
    node: onnx.NodeProto, inputs: Known, moved: Sequence[int], opsets: Sequence[onnx.OperatorSetIdProto]
) -> list[np.ndarray] | None:
    """Runs an operator that only rearranges, on numbers that stand for the sizes."""
    items: list[Size] = []
    stand_ins = list(inputs)
    for i, array in enumerate(inputs):
        if array is not None and i in moved:
            stand_ins[i] = np.arange(len(items), len(items) + array.size).reshape(array.shape)
            items += _as_sizes(array).ravel().tolist()
            dtype = type_of(array)
        elif array is not None and array.dtype == object:
            return None
    outputs = _evaluate(node, stand_ins, opsets)
    return outputs and [size_array(np.array(items, dtype=object)[numbers], dtype) for numbers in outputs]
