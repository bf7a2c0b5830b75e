"""What conversions share in reading their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

from compiler.errors import UnsupportedOperatorError
from compiler.loaders.pytorch.terms import Term, Writer, result_type, working_type

Conversion = Callable[..., Any]


def read_dtype(argument: Any) -> Any:
    """TorchScript gives a type as a number."""
    return JitScalarType(argument).dtype() if isinstance(argument, int) else argument


def is_fixed(*arguments: Any) -> bool:
    return not any(isinstance(x, Term) or (isinstance(x, list) and not is_fixed(*x)) for x in arguments)


def refusal(name: str, case: str = "") -> UnsupportedOperatorError:
    return UnsupportedOperatorError(f"The model uses operators that are not supported: aten.{name}{case}.")


def promoted(function: Conversion, floating: bool = False) -> Conversion:
    """Gives an element-wise function its operands in one type, and gives its result the type that PyTorch would."""

    def convert(o: Writer, *operands: Any) -> Term:
        dtype = result_type(*operands, floating=floating)
        return function(o, *(o.term(x, dtype).to(working_type(dtype)) for x in operands)).to(dtype)

    return convert


def on_floats(function: Conversion) -> Conversion:
    return promoted(function, floating=True)


def sum_over(o: Writer, x: Term, axes: list[int] | None = None, keep: bool = False) -> Term:
    return o.ReduceSum(x, axes, keepdims=int(keep)) if axes else o.ReduceSum(x, keepdims=int(keep))


def any_over(o: Writer, flags: Term, axes: list[int] | None, keep: bool) -> Term:
    """None is every axis. A sum, unlike a maximum, has a value for an axis of no elements."""
    return sum_over(o, flags.to(torch.int32), axes, keep) > 0
