"""Puts our conversions into the TorchScript exporter, in place of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter import registration, utils

from compiler.loaders.pytorch.operators import CONVERSIONS, SCRIPT_CONVERSIONS, SCRIPT_FAULTS
from compiler.loaders.pytorch.operators.arguments import refusal
from compiler.loaders.pytorch.saved_graphs import all_nodes
from compiler.loaders.pytorch.terms import Term, UnknownError, Writer

_SUFFIXES = {int: "i", bool: "i", list: "i", float: "f", str: "s", torch.Tensor: "t"}
_NUMBER_TYPES = (torch.float64, torch.int64, torch.bool)


class _ScriptWriter(Writer):
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def write(self, kind: str, values: Sequence[Any], attributes: dict[str, Any], outputs: int) -> Sequence[Any]:
        if any(isinstance(value, Term) for value in attributes.values()):
            raise UnknownError("axis")
        typed = {f"{name}_{_SUFFIXES[type(value)]}": value for name, value in attributes.items()}
        results = self.graph.op(kind, *values, outputs=outputs, **typed)
        return results if outputs > 1 else [results]

    def argument(self, value: Any, source: Any) -> Any:
        """By now the exporter has made every number and list a tensor. `source` is the value before it did."""
        if value is None or value.node().mustBeNone():
            return None
        node = value.node()
        if node.kind() == "prim::ListConstruct":
            return [self.argument(item, None) for item in node.inputs()]
        if node.kind() == "onnx::Constant":
            if node.kindOf("value") == "s":
                return node.s("value")
            data = node.t("value")
            is_list = source is not None and isinstance(source.type(), torch.ListType)
            if is_list or (not data.dim() and data.dtype in _NUMBER_TYPES):
                return data.tolist()
        if not isinstance(value.type(), torch.TensorType):
            return Term(self, value, None)
        sizes = value.type().varyingSizes()
        return Term(self, value, value.type().dtype(), None if sizes is None else tuple(sizes))


def _convert(name: str, theirs: Callable[..., Any] | None, graph: Any, *values: Any) -> Any:
    writer = _ScriptWriter(graph)
    arguments = list(map(writer.argument, values, graph.original_node.inputs()))
    try:
        result = (CONVERSIONS.get(name) or SCRIPT_CONVERSIONS[name])(writer, *arguments)
    except UnknownError as error:
        if name in CONVERSIONS:
            raise refusal(name, f", where its operand's {error} is not known") from error
        result = NotImplemented
    except TypeError as error:  # a script can call overloads that a trace never records, such as those with `out`
        raise refusal(name, ", with these arguments") from error
    if result is not NotImplemented:
        return result.value if isinstance(result, Term) else [term.value for term in result]
    if theirs is None:
        raise refusal(name)
    return theirs(graph, *values)


def refuse_lost_writes(module: Any) -> None:
    for node in all_nodes(module.inlined_graph):
        name = node.kind().removeprefix("aten::")
        if name in SCRIPT_FAULTS:
            raise refusal(name)


@contextmanager
def our_conversions(opset: int) -> Iterator[None]:
    """The exporter's table is global, so it is put back for a program that exports models of its own."""
    utils._trigger_symbolic_function_registration()
    registry = registration.registry
    # The exporter takes a last underscore for the mark of an operator that works in place.
    keys = {
        name: name if "::" in name else f"aten::{name.removesuffix('_')}"
        for name in (*CONVERSIONS, *SCRIPT_CONVERSIONS)
    }
    for name, key in keys.items():
        group = registry.get_function_group(key)
        registry.register(key, opset, partial(_convert, name, group and group.get(opset)), custom=True)
    try:
        yield
    finally:
        for key in keys.values():
            registry.unregister(key, opset)
