"""Lists of tensors, as TensorFlow's own operators or as LiteRT's. A list is held as a tensor with a row for each item.

One that is reserved empty has no shape until a loop fills it, so until then it is only described.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire


@dataclass(frozen=True)
class Reserved:
    size: Wire


@dataclass(frozen=True)
class Written:
    """A reserved list, with one item set."""

    index: Wire
    item: Wire


def _filled(items: Wire | Reserved | Written) -> Wire:
    if not isinstance(items, Wire):
        raise UnsupportedAttributeError("a list that is read before a loop has filled it is not supported.")
    return items


def _set_item(w: OnnxWriter, _: Any, items: Wire | Reserved | Written, index: Wire, item: Wire) -> Wire | Written:
    if isinstance(items, Reserved):
        return Written(w.item(index, 0), item)
    return w.ScatterND(_filled(items), w.Reshape(w.integers(index), [1, 1]), w.Unsqueeze(item, [0]))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "TensorListFromTensor": lambda w, o, x, shape: x,
    "TensorListGetItem": lambda w, o, items, index, shape: w.Gather(_filled(items), w.item(index, 0)),
    "TensorListLength": lambda w, o, items: items.size if isinstance(items, Reserved) else w.length(_filled(items), 0),
    "TensorListReserve": lambda w, o, shape, size: Reserved(w.item(size, 0)),
    "TensorListSetItem": _set_item,
    "TensorListStack": lambda w, o, items, shape: _filled(items),
}
CONVERTERS = {prefix + name: convert for name, convert in _OPERATORS.items() for prefix in ("", "Flex")}
