"""Puts our conversions into the exporter of `torch.export` programs, in place of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.onnx._internal.exporter import _core, _registration, _tensors

from compiler.loaders.pytorch.operators import CONVERSIONS, PROGRAM_CONVERSIONS, PROGRAM_FAULTS, REFUSED
from compiler.loaders.pytorch.operators.arguments import Conversion, refusal
from compiler.loaders.pytorch.terms import Branch, Term, Writer
from compiler.loaders.pytorch.vision_operators import define_vision_operators

_TORCH_TYPES = {code: dtype for dtype, code in _core._TORCH_DTYPE_TO_ONNX.items()}
_DENSE = {"memory_format": torch.contiguous_format}


def _branch_graph(branch: Branch) -> ir.Graph:
    lists = [] if branch.integers is None else [ir.node("Constant", [], {"value_ints": branch.integers})]
    last = ir.node(branch.kind, [branch.operand.value, *(node.outputs[0] for node in lists)])
    return ir.Graph([], last.outputs, nodes=[*lists, last], name=branch.kind)


def _attribute(value: Any) -> Any:
    if isinstance(value, Branch):
        return _branch_graph(value)
    return _core.TorchTensor(value) if isinstance(value, torch.Tensor) else value


class _ProgramWriter(Writer):
    def write(self, kind: str, values: Sequence[Any], attributes: dict[str, Any], outputs: int) -> Sequence[Any]:
        recorder = _core.current_tracer
        settings = {name: _attribute(value) for name, value in attributes.items()}
        results = [_tensors.SymbolicTensor(recorder.opset) for _ in range(outputs)]
        recorder.nodes.append(ir.node(kind, values, settings, outputs=results, version=recorder.opset.version))
        return results

    def argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.argument, value))
        if isinstance(value, ir.DataType):
            return _TORCH_TYPES[value]
        if not isinstance(value, ir.Value):
            return value
        shape = None if value.shape is None else tuple(n if isinstance(n, int) else None for n in value.shape)
        return Term(self, value, _TORCH_TYPES.get(value.dtype), shape)


def _in_order(overload: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Iterator[Any]:
    """Every argument by position, as TorchScript gives them."""
    yield from arguments
    for parameter in overload._schema.arguments[len(arguments) :]:
        value = keywords.get(parameter.name, parameter.default_value)
        yield None if parameter.name == "dtype" and value == -1 else value


def _translation(conversion: Conversion, overload: Any, theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    def translate(*arguments: Any, **keywords: Any) -> Any:
        writer = _ProgramWriter()
        result = conversion(writer, *map(writer.argument, _in_order(overload, arguments, keywords)))
        if result is not NotImplemented:
            # The exporter renames a result, which may be an input as it stands.
            if isinstance(result, Term):
                return writer.Identity(result).value
            return [writer.Identity(term).value for term in result]
        if theirs is None:
            raise refusal(overload.__name__, ", with these arguments")
        return theirs(*arguments, **keywords)

    return translate


def _overloads(name: str) -> Iterator[Any]:
    """Those that PyTorch's dispatcher runs, and that write to no argument."""
    name, *chosen = name.split(".")
    space, _, name = name.rpartition("::")
    packet = getattr(getattr(torch.ops, space or "aten"), name)
    for overload in (getattr(packet, each) for each in chosen or packet.overloads()):
        if torch._C._dispatch_has_kernel(overload.name()) and not overload._schema.is_mutable:
            yield overload


@cache
def registry(opset: int) -> Any:
    """The exporter's table. An operator that it lacks goes through PyTorch's own decomposition, or is refused."""
    define_vision_operators()
    table = _registration.ONNXRegistry.from_torchlib(opset)
    for name in PROGRAM_FAULTS:
        for overload in _overloads(name):
            table.functions.pop(overload.name(), None)
    named = CONVERSIONS | PROGRAM_CONVERSIONS
    ours = {overload: conversion for name, conversion in named.items() for overload in _overloads(name)}
    for overload, conversion in ours.items():
        theirs = next((entry.onnx_function for entry in table.get_decomps(overload) if not entry.is_complex), None)
        function = _translation(conversion, overload, theirs)
        entry = _registration.OnnxDecompMeta(function, overload, None, is_custom=True, skip_signature_inference=True)
        table._register(overload, entry)
    return table


def refuse_mistranslated(program: Any) -> None:
    """A branch or a loop has a graph of its own."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload) and node.target._opname in REFUSED:
                raise refusal(node.target._opname)


def pin_attention_layout(program: Any) -> None:
    """Copies each result of attention into the order that it had in memory when the program was exported.

    PyTorch's passes each choose that order anew, and a view that one of them writes then fails in the next.
    """
    aten = torch.ops.aten
    graph = program.graph
    for attention in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        result = attention.meta["val"]
        readers = list(attention.users)
        is_turned = result.dim() == 4 and statically_known_true(result.stride(1) == result.size(3))
        steps: list[tuple[Any, ...]] = [(aten.clone.default, (), _DENSE)]
        if is_turned:
            steps = [(aten.transpose.int, (1, 2), {}), *steps, (aten.transpose.int, (1, 2), {})]
        last = attention
        for operator, arguments, keywords in steps:
            with graph.inserting_after(last), result.fake_mode:
                value = operator(last.meta["val"], *arguments, **keywords)
                last = graph.call_function(operator, (last, *arguments), keywords)
            last.meta = attention.meta | {"val": value}
        for reader in readers:
            if reader.op != "output":
                reader.replace_input_with(attention, last)
    program.graph_module.recompile()
