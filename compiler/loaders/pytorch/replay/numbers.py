"""Arithmetic on sizes. A trace does it in tensors of no dimensions, and a script in plain numbers and lists."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@contextmanager
def for_real() -> Iterator[None]:
    """Computes on actual tensors, unseen by the export."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@dataclass(frozen=True)
class Number:
    """A tensor of no dimensions that does not depend on the data."""

    value: Any
    dtype: Any

    @staticmethod
    def of(value: Any) -> Number:
        kinds = ((bool, torch.SymBool), (int, torch.SymInt), object)
        types = zip(kinds, (torch.bool, torch.int64, torch.float64), strict=True)
        return Number(value, next(dtype for kind, dtype in types if isinstance(value, kind)))  # type: ignore[arg-type]

    def tensor(self) -> Any:
        return torch.scalar_tensor(self.value, dtype=self.dtype)


def stored(value: Any) -> Any:
    """A constant or an attribute, as the interpreter holds it."""
    if not isinstance(value, torch.Tensor):
        return value
    with for_real():
        return value.detach() if value.dim() else Number(value.item(), value.dtype)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _set_item(items: Any, key: Any, item: Any) -> Any:
    items[key] = item
    return items


_SAME_NAME = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "neg", "pow", "floordiv")
# For operands that are not tensors. Lists must change in place, and a free size must stay a symbol.
PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _SAME_NAME},
    "div": operator.truediv,
    "remainder": operator.mod,
    "Int": torch.sym_int,
    "Float": torch.sym_float,
    "Bool": bool,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "len": len,
    "list": list,
    "append": _append,
    "add_": operator.iadd,
    "extend": lambda items, more: items.extend(more),
    "insert": lambda items, at, item: items.insert(at, item),
    "pop": lambda items, *key: items.pop(*key),
    "_set_item": _set_item,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "dict": dict,
    "keys": list,
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
    "format": lambda text, *values: text.format(*values),
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__not__": torch.sym_not,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__range_length": lambda start, stop, step: torch.sym_max(
        (stop - start + step - (1 if step > 0 else -1)) // step, 0
    ),
    "__derive_index": lambda turn, start, step: start + turn * step,
}
# For operands of any kind.
IDENTITY: dict[str, Callable[[Any, Any], bool]] = {"__is__": operator.is_, "__isnot__": operator.is_not}

_INTEGER: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, factor=1: a + b * factor,
    "sub": lambda a, b, factor=1: a - b * factor,
    "rsub": lambda a, b, factor=1: b - a * factor,
    "mul": operator.mul,
    "neg": operator.neg,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "detach": lambda a: a,
}
_READS = {
    "Int": torch.sym_int,
    "Float": torch.sym_float,
    "Bool": bool,
    "ScalarImplicit": None,
    "IntImplicit": None,
    "item": None,
}


def _quotient(a: Any, b: Any, rounding: str) -> Any:
    """Comparing a free size records a condition, which the artifact checks."""
    return a // b if rounding == "floor" or (a >= 0 and b > 0) else torch.sym_int(a / b)


def on_numbers(name: str, call: Callable[[Sequence[Any]], Any], operands: Sequence[Any]) -> Any:
    """For an operator whose tensors are all Numbers. NotImplemented where it has to be done on real tensors."""
    values = [x.value if isinstance(x, Number) else x for x in operands]
    if name in _READS:
        return (_READS[name] or (lambda value: value))(values[0])
    if not any(isinstance(value, SYMBOLIC) for value in values):
        with for_real():
            return stored(call([x.tensor() if isinstance(x, Number) else x for x in operands]))
    if not all(isinstance(value, int | torch.SymInt | str) for value in values):
        return NotImplemented
    if name == "div" and len(values) == 3:
        return Number(_quotient(*values), torch.int64)
    return Number(_INTEGER[name](*values), torch.int64) if name in _INTEGER else NotImplemented


def with_tensors(value: Any) -> Any:
    """The same value, with a tensor for each Number in it."""
    if isinstance(value, Mapping):
        return {key: with_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(with_tensors, value))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value.tensor() if isinstance(value, Number) else value
