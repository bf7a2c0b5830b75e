"""One ONNX node, as a converter sees it."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
import tvm
from tvm import relax

from compiler.errors import InvalidAttributeError, MissingAttributeError, UnsupportedAttributeError
from compiler.importer.constants import to_relax
from compiler.importer.data_sizes import as_sizes, holds_sizes
from compiler.importer.folding import size_array, type_of
from compiler.importer.prim_sizes import SizeTable
from compiler.ir.narrow import NarrowWeights
from compiler.ir.sizes import Shape, Size, Symbolic, product
from compiler.onnx_tools.graphs import layer_name

Expr: TypeAlias = Any
Tensor: TypeAlias = Any  # a Relax expression, a known array (see `folding.py`), or NarrowWeights
Result: TypeAlias = tuple[Shape, str]  # a tensor's shape and type
REQUIRED = object()


class TensorList(tuple[Tensor, ...]):
    """An ONNX sequence. It exists only while importing."""


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence that a loop has filled, held as one tensor. Its length may be known only at run time."""

    tensor: Tensor


@dataclass
class Context:
    builder: relax.BlockBuilder
    sizes: SizeTable
    convert: Callable[[OnnxNode], list[Tensor]]
    convert_graph: Callable[[onnx.GraphProto, Sequence[Tensor], int], list[Tensor]]  # on these inputs, in this opset

    def __post_init__(self) -> None:
        self._constants: dict[int, tuple[np.ndarray, Expr]] = {}
        self._widened: dict[NarrowWeights, np.ndarray] = {}
        self.broadcasts_free = False
        self.taken_as_one: str | None = None  # a free size that `squeeze` is to drop
        self.left_by_squeeze: dict[str, None] = {}  # free sizes that the source drops in the runs where they are 1
        self.ties: dict[tuple[str, str | int], None] = {}  # free dimensions that were taken to equal another, in order
        self.origins: dict[Expr, tuple[OnnxNode, int]] = {}  # of short tensors: the node, and which of its outputs
        self.sizes_read: ChainMap[Expr | Size, np.ndarray] = ChainMap()  # in this block, and those around it

    @contextmanager
    def aside(self) -> Iterator[list[Any]]:
        """Collects what is emitted, in place of adding it to the function. `keep` adds it."""
        bindings: list[Any] = []
        self.builder._begin_dataflow_block()
        self.sizes_read = self.sizes_read.new_child()
        try:
            yield bindings
        finally:
            self.sizes_read = self.sizes_read.parents
            bindings.extend(self.builder._end_block().bindings)

    def squeezes(self, extent: Size) -> bool:
        """Of an axis that the source drops if it is 1. A rank cannot change inside a program, so a free one stays."""
        if isinstance(extent, int):
            return extent == 1
        self.left_by_squeeze[str(extent)] = None
        return str(extent) == self.taken_as_one

    def keep(self, bindings: Sequence[Any]) -> None:
        for binding in bindings:
            self.builder.emit_normalized(binding)

    def expr(self, tensor: Tensor) -> Expr:
        if isinstance(tensor, TensorList | Stacked):
            raise UnsupportedAttributeError(
                "A list of tensors is returned by the model or a branch, or changed in a loop, which is not supported."
            )
        if isinstance(tensor, NarrowWeights):
            return self._narrow_weights(tensor)
        if not isinstance(tensor, np.ndarray):
            return self.builder.normalize(tensor)
        if tensor.dtype == object:
            return self._size_tensor(tensor)
        if id(tensor) not in self._constants:  # tied weights stay one constant
            self._constants[id(tensor)] = tensor, to_relax(tensor)
        return self.builder.normalize(self._constants[id(tensor)][1])

    def marker(
        self, name: str, setting: str | Sequence[Size], operands: Sequence[Tensor], results: Sequence[Result]
    ) -> list[Expr]:
        """Emits a call that stands for something that Relax has no operator for. `markers.py` reads it."""
        to_tvm = self.sizes.shape_to_tvm
        first = tvm.ir.StringImm(setting) if isinstance(setting, str) else relax.ShapeExpr(to_tvm(tuple(setting)))
        types = relax.TupleType([relax.TensorType(to_tvm(shape), dtype) for shape, dtype in results])
        whole = self.builder.emit(relax.op.call_pure_packed(name, first, *map(self.expr, operands), ty_args=types))
        return [self.builder.emit(whole[i]) for i in range(len(results))]

    def _size_tensor(self, array: np.ndarray) -> Expr:
        return self.marker("neo.sizes", tuple(array.flat), [], [(array.shape, type_of(array))])[0]

    def _narrow_weights(self, weights: NarrowWeights) -> Expr:
        arrays = {name: getattr(weights, name) for name in ("stored", "scale", "zero")}
        types = {name: array.dtype.name for name, array in arrays.items() if array is not None}
        setting = json.dumps([types, weights.bits, weights.group_axis, weights.group])
        # A graph's tensors are never bfloat16, so those travel as their bits.
        operands = [
            arrays[name].view("uint16") if dtype == "bfloat16" else arrays[name] for name, dtype in types.items()
        ]
        return self.marker("neo.narrow", setting, operands, [(weights.shape, weights.dtype)])[0]

    def widened(self, tensor: Tensor) -> Tensor:
        """The same tensor, with narrow weights as an array. Their readers share one."""
        if not isinstance(tensor, NarrowWeights):
            return tensor
        if tensor not in self._widened:
            self._widened[tensor] = tensor.widened()
        return self._widened[tensor]

    def dtype(self, tensor: Tensor) -> str:
        if isinstance(tensor, NarrowWeights):
            return tensor.dtype
        return type_of(tensor) if isinstance(tensor, np.ndarray) else str(self.expr(tensor).ty.dtype)

    def shape(self, tensor: Tensor) -> Shape:
        known = isinstance(tensor, np.ndarray | NarrowWeights)
        return tensor.shape if known else self.sizes.shape_of(self.expr(tensor))


@dataclass
class OnnxNode:
    proto: onnx.NodeProto
    inputs: list[Tensor | None]
    context: Context
    opset: int
    subgraph: Callable[[onnx.GraphProto, Sequence[Tensor]], list[Tensor]] | None = None  # converts one, on these inputs

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {layer_name(self.proto)!r}"

    @property
    def ops(self) -> Operators:
        return Operators(self)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.proto.attribute}

    def attribute(self, name: str, default: Any = REQUIRED) -> Any:
        value = self.attributes.get(name, default)
        if value is REQUIRED:
            raise MissingAttributeError(f"{self} has no {name!r}.")
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def unsupported(self, what: str) -> UnsupportedAttributeError:
        return UnsupportedAttributeError(f"{self}: {what} is not supported.")

    def invalid(self, what: str) -> InvalidAttributeError:
        return InvalidAttributeError(f"{self}: {what}.")

    def has(self, i: int) -> bool:
        return i < len(self.inputs) and self.inputs[i] is not None

    def optional(self, i: int) -> Tensor | None:
        return self.inputs[i] if self.has(i) else None

    def wants(self, i: int) -> bool:
        return i < len(self.proto.output) and self.proto.output[i] != ""

    def input(self, i: int = 0) -> Expr:
        if not self.has(i):
            raise MissingAttributeError(f"{self} lacks input {i}.")
        return self.context.expr(self.inputs[i])

    def shape(self, i: int = 0) -> Shape:
        return self.context.shape(self.inputs[i])

    def dtype(self, i: int = 0) -> str:
        return self.context.dtype(self.inputs[i] if self.has(i) else self.input(i))

    def scalar(self, value: float) -> Expr:
        return relax.const(value, self.dtype())

    def axis(self, axis: int, rank: int | None = None) -> int:
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise self.invalid(f"axis {axis} does not exist in a tensor of rank {rank}")
        return axis % rank

    def setting(self, name: str, i: int, default: Any = REQUIRED, fixed: bool = True) -> Any:
        """A list that old opsets give as an attribute, and new ones as input `i`. Unless `fixed`, it holds sizes."""
        if not self.has(i):
            value = self.attribute(name, default)
            return [value] if isinstance(value, int | float) else value
        known = self.inputs[i]
        if not fixed and not isinstance(known, np.ndarray) and holds_sizes(self, known):
            known = as_sizes(self, known)
        if product(self.shape(i)) == 0:
            return []
        if not isinstance(known, np.ndarray) or (fixed and known.dtype == object):
            advice = " (if it comes from a free dimension, fix that dimension in the input shapes)"
            raise self.unsupported(f"a value for {name!r} that is computed at run time{advice}")
        return known.ravel().tolist()

    def sizes(self, name: str, i: int, default: Any = REQUIRED) -> list[Size]:
        """Like `setting`, for whole numbers of any type that may be known only at run time."""
        if self.has(i) and self.dtype(i).startswith("float"):
            self.inputs[i] = self.ops.cast(self.inputs[i], "int64")
        return list(self.setting(name, i, default, fixed=False))

    def per_channel(self, x: Expr) -> Expr:
        return self.reshape(x, [*self.context.shape(x), *[1] * (len(self.shape()) - 2)])

    def tvm_shape(self, shape: Sequence[Size]) -> list[Expr]:
        return self.context.sizes.shape_to_tvm(shape)

    def reshape(self, x: Expr, shape: Sequence[Size]) -> Expr:
        if 0 in shape and 0 in self.context.shape(x):  # Relax would take the 0 for a code
            return self.broadcast(relax.const(0, self.context.dtype(x)), shape)
        return self.context.expr(relax.op.reshape(x, relax.ShapeExpr(self.tvm_shape(shape))))

    def take_range(self, x: Expr, axis: int, start: Size, count: Size, step: int = 1) -> Expr:
        """A view. The bounds are already in range, so TVM does not clamp them again in a form that we cannot read."""
        if step < 0:
            x, start, step = relax.op.flip(x, axis), self.context.shape(x)[axis] - 1 - start, -step
        begin, end = (relax.prim_value(at) for at in self.tvm_shape([start, start + count * step]))
        return self.context.expr(relax.op.strided_slice(x, [axis], [begin], [end], [step], assume_inbound=True))

    def broadcast(self, x: Expr, shape: Sequence[Size]) -> Expr:
        """Also restates a free dimension as another; the driver checks that the two agree."""
        return self.context.expr(relax.op.broadcast_to(x, relax.ShapeExpr(self.tvm_shape(shape))))


class Operators:
    """Lets a converter be written in simpler ONNX operators, which fold where their inputs are known.

    In `ops.Mul(x, 2.0)`, a float takes the type of the tensor beside it. Integers, sizes and lists of them are int64.
    """

    OPSET = 21

    def __init__(self, node: OnnxNode, opset: int = OPSET) -> None:
        self._node, self._opset = node, opset

    def _tensor(self, operand: Any, others: Sequence[Any]) -> Tensor:
        if isinstance(operand, float):
            beside = [other for other in others if not isinstance(other, float | int | list | Symbolic | None)]
            return np.array(operand, self._node.context.dtype(beside[-1]))
        return size_array(operand) if isinstance(operand, int | list | Symbolic) else operand

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        def apply(*operands: Any, outputs: int = 1, **attributes: Any) -> Any:
            names = [
                ["" if x is None else f"in{i}" for i, x in enumerate(operands)],
                [f"out{i}" for i in range(outputs)],
            ]
            proto = onnx.helper.make_node(kind, names[0], names[1], layer_name(self._node.proto), **attributes)
            inputs = [self._tensor(operand, operands) for operand in operands]
            results = self._node.context.convert(OnnxNode(proto, inputs, self._node.context, self._opset))
            return results[0] if outputs == 1 else results

        return apply

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if self._node.context.dtype(x) == dtype:
            return x
        return self.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def count(self, extent: Size, axis: int = 0, rank: int = 1) -> Tensor:
        """0, 1, 2, ..., shaped to broadcast along one axis."""
        return self.along(self.Range(0, extent, 1), axis, rank)

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """Here a 0 is an extent, and not a code."""
        return x if self._node.context.shape(x) == tuple(shape) else self.Reshape(x, list(shape), allowzero=1)

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = list(range(len(self._node.context.shape(x))))
        order.insert(destination % len(order), order.pop(source))
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def first(self, x: Tensor, count: Size) -> Tensor:
        """So many rows. The driver checks that they exist."""
        return self._node.take_range(self._node.context.expr(x), 0, 0, count)

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return self.Slice(x, [-1], [-(2**63)], [axis], [-1])

    def along(self, x: Tensor, axis: int, rank: int) -> Tensor:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(x, [product(self._node.context.shape(x)), *[1] * (rank - axis - 1)])
