"""Reads what an export assumed of the inputs' sizes. Its graph may be wrong for others, which are refused."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from torch.utils import _pytree as pytree

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.ir import sizes
from compiler.ir.sizes import Size, SizeRule, Symbol

_ARITHMETIC: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_EXTREMES = {"min": sizes.minimum, "sym_min": sizes.minimum, "max": sizes.maximum, "sym_max": sizes.maximum}
_ROUNDINGS = {"floor": operator.floordiv, "trunc": operator.floordiv, "ceil": sizes.ceildiv}
_REASON = "the sizes for which PyTorch exported it"
_NO_LIMIT = 2**31 - 1


class _UnreadableError(Exception):
    """A condition is not arithmetic on sizes."""


def _is_true(difference: Size) -> Size:
    """1 where the difference is at least 0, and otherwise 0."""
    return sizes.minimum(sizes.maximum(difference + 1, 0), 1)


class _Reader:
    def __init__(self, shapes: Mapping[str, Sequence[Size]]) -> None:
        self.shapes = shapes  # by the text with which a condition names the input

    def size(self, node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.size(operand)
            case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))) if 0 <= power <= 8:
                return sizes.product([self.size(left)] * power)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self.size(left), self.size(right))
            case ast.Subscript(
                value=ast.Call(func=ast.Attribute(value=tensor, attr="size")), slice=ast.Constant(value=int(axis))
            ):
                if (shape := self.shapes.get(ast.unparse(tensor))) is not None:
                    return shape[axis]
            case ast.Call(func=function, args=arguments):
                return self.call(ast.unparse(function).rpartition(".")[2], arguments)
        raise _UnreadableError

    def call(self, name: str, arguments: list[ast.expr]) -> Size:
        if name in _EXTREMES:
            return reduce(_EXTREMES[name], map(self.size, arguments))
        match arguments:
            case [ast.BinOp(left=left, op=ast.Div(), right=right)] if name in _ROUNDINGS:
                return _ROUNDINGS[name](self.size(left), self.size(right))
        raise _UnreadableError

    def rules(self, node: ast.expr) -> Iterator[SizeRule]:
        match node:
            case ast.BoolOp(op=ast.And(), values=parts):
                for part in parts:
                    yield from self.rules(part)
            case ast.BoolOp(op=ast.Or(), values=parts):
                truths = (sizes.product(map(_truth, self.rules(part))) for part in parts)
                yield SizeRule(sum(truths), 1, False, _REASON)
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                yield from _compared(self.size(left), op, self.size(right))
            case _:
                raise _UnreadableError


def _truth(rule: SizeRule) -> Size:
    difference = rule.left - rule.right
    return _is_true(difference) * (_is_true(-difference) if rule.equal else 1)


def _over_one(size: Size) -> float:
    """The least that it can be while no free dimension is under 2."""
    return sizes.lower_bound(sizes.substitute(size, lambda symbol: symbol.size + 1))


def _compared(left: Size, op: ast.cmpop, right: Size) -> Iterator[SizeRule]:
    """PyTorch supposes that no size is 0 or 1, for the sake of its strides. The check tries those sizes instead."""
    if isinstance(op, ast.Lt | ast.LtE) or (isinstance(op, ast.NotEq) and isinstance(left, int)):
        left, right = right, left
    only_grows = math.isfinite(sizes.lower_bound(left))  # unlike a remainder, which is 0 or 1 again and again
    if isinstance(op, ast.Eq):
        yield SizeRule(left, right, True, _REASON)
    elif isinstance(op, ast.NotEq):
        if not (right in (0, 1) and only_grows) and max(_over_one(left - right), _over_one(right - left)) < 1:
            yield SizeRule(sizes.maximum(left - right, right - left), 1, False, _REASON)
    else:
        least = right + isinstance(op, ast.Lt | ast.Gt)
        is_unlimited = isinstance(left, int) and left >= _NO_LIMIT
        if not ((least in (0, 1, 2) and only_grows) or is_unlimited or _over_one(left - least) >= 0):
            yield SizeRule(left, least, False, _REASON)


def _paths(program: Any) -> list[str]:
    """How its conditions name each input."""
    count = len(program.graph_signature.user_inputs)
    arguments, keywords = pytree.tree_unflatten(range(count), program.call_spec.in_spec)
    named = dict(zip(program.module_call_graph[0].signature.forward_arg_names or (), arguments, strict=False))
    return ["L" + pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(named | keywords)[0]]


def _ranges(program: Any, shapes: Sequence[Sequence[Size]]) -> Iterator[SizeRule]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    for name, shape in zip(program.graph_signature.user_inputs, shapes, strict=True):
        for exported, extent in zip(values[name].shape, shape, strict=True):
            allowed = None if isinstance(exported, int) else program.range_constraints.get(exported.node.expr)
            if allowed is not None:
                yield from _compared(extent, ast.GtE(), int(allowed.lower))
                if math.isfinite(allowed.upper):
                    yield from _compared(extent, ast.LtE(), int(allowed.upper))


def size_rules(program: Any, inputs: Sequence[TensorSpec]) -> list[SizeRule]:
    shapes = [[n if isinstance(n, int) else Symbol(0, n).size for n in spec.shape] for spec in inputs]
    names = dict(zip(_paths(program), shapes, strict=False))
    for number, shape in enumerate(shapes):  # the names of a function that takes *args
        names |= {f"L['{name}'][{number}]": shape for name in ("flat_args", "args", "inputs")}
    reader = _Reader(names)
    rules = list(_ranges(program, shapes))
    for condition in program._guards_code:
        if re.search(r"\.(stride|storage_offset)\(\)", condition):
            continue
        try:
            rules += reader.rules(ast.parse(condition, mode="eval").body)
        except (_UnreadableError, SyntaxError, ZeroDivisionError):
            raise InputError(
                f"PyTorch exported the model only for sizes where {condition!r:.200}, which the artifact cannot check. "
                "Fix those sizes with --input-shape."
            ) from None
    return [rule for rule in dict.fromkeys(rules) if not rule.always_holds]
