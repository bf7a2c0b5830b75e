"""Walks the graph's nodes."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

from compiler.errors import InputError, UnsupportedOperatorError
from compiler.loaders.pytorch.decompositions import DECOMPOSITIONS
from compiler.loaders.pytorch.layer_names import in_module_of
from compiler.loaders.pytorch.replay import packed_weights, quantised_cells, sequences
from compiler.loaders.pytorch.replay.numbers import IDENTITY, PLAIN, SYMBOLIC, Number, on_numbers, stored, with_tensors
from compiler.loaders.pytorch.saved_graphs import all_nodes

_TYPES = [kind.dtype() for kind in JitScalarType if kind is not JitScalarType.UNDEFINED]
_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]
_ENUMS = {"ScalarType": _TYPES, "MemoryFormat": _FORMATS, "Layout": [torch.strided]}
_MOST_TURNS = 512  # a loop is written out turn by turn
_OWN = sequences.OPERATORS | packed_weights.OPERATORS | quantised_cells.OPERATORS

# What a script may ask of a tensor, or of PyTorch's state.
_QUESTIONS: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.size()),
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::is_floating_point": lambda x: x.is_floating_point(),
    "prim::dtype": lambda x: _TYPES.index(x.dtype),
    "prim::device": lambda x: torch.device("cpu"),
    "prim::type": lambda device: device.type,
    "prim::layout": lambda x: 0,
    "prim::data": lambda x: x,
    "prim::is_cpu": lambda x: True,
    **dict.fromkeys(
        ("prim::is_cuda", "prim::is_nested", "prim::is_xpu", "prim::is_quantized", "prim::requires_grad"),
        lambda x: False,
    ),
    **dict.fromkeys(
        ("aten::is_grad_enabled", "aten::is_autocast_enabled", "aten::warn", "prim::Print"), lambda *_: False
    ),
}
_STRUCTURE: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": lambda items, at: items[at],
    "prim::NumToTensor": Number.of,
    "prim::Uninitialized": lambda: None,
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::_unwrap_optional"), lambda x: x),
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), tuple),
}


def needs_replay(module: Any) -> bool:
    """Whether it has an operator that the other routes lack, or get wrong."""
    graph = module.inlined_graph  # its nodes live only as long as it does
    return any(node.kind() in _OWN for node in all_nodes(graph))


def _argument(parameter: Any, value: Any) -> Any:
    """TorchScript gives types and layouts as numbers."""
    kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
    return _ENUMS[kind][value] if kind in _ENUMS and value is not None else value


def _call(schema: Any, operands: Sequence[Any]) -> Any:
    space, _, name = schema.name.partition("::")
    overload = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    given = [(it, _argument(it, value)) for it, value in zip(schema.arguments, operands, strict=True)]
    if overload in DECOMPOSITIONS:
        return DECOMPOSITIONS[overload](*(value for _, value in given))
    keywords = {it.name: value for it, value in given if it.kwarg_only}
    return overload(*(value for it, value in given if not it.kwarg_only), **keywords)


def _holds_tensors(value: Any) -> bool:
    return (
        any(map(_holds_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, torch.Tensor | Number)
    )


class _Interpreter:
    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.assigned: dict[tuple[int, str], Any] = {}
        self.asked_to_nest = False

    def block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip((slot.unique() for slot in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            outputs = list(node.outputs())
            with in_module_of(node):
                result = self.node(node, [self.values[value.unique()] for value in node.inputs()])
            is_several = len(outputs) > 1 or node.kind().endswith(("Unpack", "::If", "::Loop"))
            self.values.update(zip((it.unique() for it in outputs), result if is_several else [result], strict=False))
        return [self.values[value.unique()] for value in block.outputs()]

    def loop(self, body: Any, most: Any, going: Any, *state: Any) -> Sequence[Any]:
        turn = 0
        while going and turn < (int(most) if isinstance(most, SYMBOLIC) else most):
            if turn == _MOST_TURNS:
                raise InputError(
                    f"The model has a loop of over {_MOST_TURNS} turns, beside operators that need it unrolled."
                )
            going, *following = self.block(body, [turn, *state])
            state, turn = tuple(following), turn + 1
        return state

    def node(self, node: Any, operands: list[Any]) -> Any:
        match node.kind():
            case "prim::Constant":
                return stored(node.output().toIValue())
            case "prim::GetAttr":
                key = (id(operands[0]), node.s("name"))
                return self.assigned[key] if key in self.assigned else stored(getattr(operands[0], node.s("name")))
            case "prim::SetAttr":
                return self.assigned.update({(id(operands[0]), node.s("name")): operands[1]})
            case "prim::If":
                then, otherwise = node.blocks()
                return self.block(then if operands[0] else otherwise, [])
            case "prim::Loop":
                return self.loop(next(node.blocks()), *operands)
            case "prim::TupleConstruct":
                fields = node.output().type().field_names() if hasattr(node.output().type(), "field_names") else None
                return namedtuple("Fields", fields)(*operands) if fields else tuple(operands)
            case "prim::RaiseException":
                raise InputError(f"The model raises an exception: {operands[0]}")
            case "aten::Bool" if "causal_comparison" in node.sourceRange():
                return False  # nn.Transformer asks whether its mask is causal, only to find a quicker kernel
            case "aten::_nested_tensor_from_mask_left_aligned":
                self.asked_to_nest = True
                return True
            case "aten::_nested_tensor_from_mask":
                was_asked, self.asked_to_nest = self.asked_to_nest, False
                return sequences.nest(operands[0], operands[1], was_asked)
        return self.operator(node, operands)

    def operator(self, node: Any, operands: list[Any]) -> Any:
        kind = node.kind()
        name = kind.partition("::")[2]
        if kind in _STRUCTURE:
            return _STRUCTURE[kind](*operands)
        if name in IDENTITY:
            return IDENTITY[name](*operands)
        if kind in _OWN or any(isinstance(x, sequences.STAND_INS) for x in operands):
            result = (_OWN.get(kind) or partial(sequences.on_stand_in, kind))(*with_tensors(operands))
            if result is not NotImplemented:
                return result
        if kind in _QUESTIONS:
            return _QUESTIONS[kind](*(getattr(x, "padded", x) for x in with_tensors(operands)))
        if kind in ("prim::min", "prim::max"):
            first, *rest = operands[0] if len(operands) == 1 else operands
            return reduce(torch.sym_min if name == "min" else torch.sym_max, rest, first)
        is_plain = not operands or isinstance(operands[0], list | dict) or not _holds_tensors(operands)
        if name in PLAIN and is_plain:
            return PLAIN[name](*operands)
        if node.schema() == "(no schema)":
            raise UnsupportedOperatorError(
                f"The model uses operators that are not supported: {kind.replace('::', '.')}."
            )
        call = partial(_call, torch._C.parse_schema(node.schema()))
        tensors = [x for x in operands if _holds_tensors(x)]
        if tensors and all(isinstance(x, Number) for x in tensors) and not name.endswith("_"):
            result = on_numbers(name, call, operands)
            if result is not NotImplemented:
                return result
        if name in ("Int", "Float", "Bool", "ScalarImplicit", "IntImplicit"):
            return operands[0].item()
        return operands[0].size(0) if name == "len" else call(with_tensors(operands))


def replayed(module: Any) -> Callable[..., Any]:
    """The module's `forward`, as a Python function."""
    graph = module.inlined_graph
    parameters = module.forward.schema.arguments[1:]

    def forward(*inputs: Any) -> Any:
        defaults = [stored(parameter.default_value) for parameter in parameters[len(inputs) :]]
        with torch.fx.traceback.preserve_node_meta():  # which keeps the layers' names
            (result,) = _Interpreter().block(graph, [module, *inputs, *defaults])
        return with_tensors(result)

    return forward
