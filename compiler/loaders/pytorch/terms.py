"""Writes ONNX nodes as Python expressions, so that one conversion of an operator serves both of PyTorch's exporters."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as Promotion
from torch._prims_common import elementwise_dtypes

from compiler.loaders.onnx_writer import element_code

_GIVE_FLAGS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_GIVE_INDICES = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero"}
_INDEX_OPERANDS = {"Gather", "GatherElements", "CumSum", "Trilu"}  # a number that these take is not data

Shape = tuple[int | None, ...]  # None is a free dimension


class UnknownError(Exception):
    """The exporter does not know a tensor's type or rank, or an axis."""


def _operator(kind: str, reflected: bool = False) -> Callable[[Term, Any], Term]:
    return lambda x, other: x.writer.node(kind, *((other, x) if reflected else (x, other)))


class Term:
    """A tensor in the graph. `value` is the exporter's own object for it."""

    def __init__(self, writer: Writer, value: Any, dtype: Any, shape: Shape | None = None) -> None:
        self.writer = writer
        self.value = value
        self.known_dtype = dtype
        self.known_shape = shape

    @property
    def dtype(self) -> Any:
        if self.known_dtype is None:
            raise UnknownError("type")
        return self.known_dtype

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise UnknownError("rank")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, dtype: Any) -> Term:
        if dtype is None or dtype == self.known_dtype:
            return self
        code = onnx.TensorProto.BFLOAT16 if dtype == torch.bfloat16 else element_code(str(dtype).removeprefix("torch."))
        (value,) = self.writer.write("Cast", [self.value], {"to": code}, 1)
        return Term(self.writer, value, dtype, self.known_shape)

    def equals(self, other: Any) -> Term:
        return self.writer.Equal(self, other)

    def extent(self, axis: int) -> Term:
        return self.writer.Gather(self.writer.Shape(self), axis)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)  # integers round towards zero
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __neg__(self) -> Term:
        return self.writer.Neg(self)

    def __invert__(self) -> Term:
        return self.writer.Not(self)

    def __abs__(self) -> Term:
        return self.writer.Abs(self)


@dataclass(frozen=True)
class Branch:
    """An attribute of `If`: one node that reads a tensor, and perhaps a list of integers."""

    kind: str
    operand: Term
    integers: list[int] | None = None


class Writer(ABC):
    """`writer.Where(x < 0, 0, x)` adds nodes. A number takes the type of the data beside it, and a list is int64."""

    @abstractmethod
    def write(self, kind: str, values: Sequence[Any], attributes: dict[str, Any], outputs: int) -> Sequence[Any]:
        """Adds a node to the exporter's graph."""

    def constant(self, data: Any, dtype: Any) -> Term:
        tensor = torch.as_tensor(data, dtype=torch.float64 if isinstance(data, float) else None).to(dtype)
        (value,) = self.write("Constant", [], {"value": tensor}, 1)
        return Term(self, value, dtype, tuple(tensor.shape))

    def term(self, operand: Any, dtype: Any) -> Term:
        """A tensor or a number, as a tensor of this type."""
        return operand.to(dtype) if isinstance(operand, Term) else self.constant(operand, dtype)

    def _operand(self, operand: Any, like: Term | None) -> Any:
        if operand is None:
            return None
        if isinstance(operand, Term):
            return operand.value
        if isinstance(operand, list) or like is None:
            return self.constant(operand, torch.int64).value
        if like.known_dtype is None:
            return self.CastLike(self.constant(operand, torch.float64), like).value
        return self.constant(operand, like.dtype).value

    def node(self, kind: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        data = operands[1:] if kind in ("Where", "CastLike") else operands
        first = next(operand for operand in data if isinstance(operand, Term))
        values = [self._operand(operand, None if kind in _INDEX_OPERANDS else first) for operand in operands]
        dtype = torch.bool if kind in _GIVE_FLAGS else torch.int64 if kind in _GIVE_INDICES else first.known_dtype
        result, *indices = self.write(kind, values, attributes, outputs)
        if indices:
            return Term(self, result, dtype), Term(self, indices[0], torch.int64)
        return Term(self, result, dtype)

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            raise AttributeError(kind)
        return partial(self.node, kind)


def result_type(*operands: Any, floating: bool = False) -> Any:
    """PyTorch's promotion of tensors and numbers. With `floating`, integers become float32."""
    stand_ins = [
        torch.empty(() if x.known_shape == () else 1, dtype=x.dtype) if isinstance(x, Term) else x for x in operands
    ]
    kind = Promotion.INT_TO_FLOAT if floating else Promotion.DEFAULT
    return elementwise_dtypes(*stand_ins, type_promotion_kind=kind)[1]


def working_type(dtype: Any) -> Any:
    """The type to compute in: ONNX has no arithmetic on flags, and float16 would round at every step."""
    return {torch.bool: torch.int32, torch.float16: torch.float32, torch.bfloat16: torch.float32}.get(dtype, dtype)
