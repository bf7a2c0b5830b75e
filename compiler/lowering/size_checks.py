"""The checks of the inputs' sizes that open a program: those that the loader asks for, and their wording."""

from __future__ import annotations

from compiler.errors import InputError
from compiler.ir import sizes
from compiler.ir.graph import Graph
from compiler.ir.sizes import Size
from compiler.lowering.emitter import Emitter
from compiler.lowering.program import SIZE_MARK, Require


def _too_long(graph: Graph, extent: Size, limit: int) -> str | None:
    """The sentence for a dimension of an input that is over its limit."""
    for name, value in graph.inputs.items():
        if extent in value.shape:
            axis = value.shape.index(extent)
            are_tokens = value.dtype in ("int32", "int64") and (axis, len(value.shape)) == (1, 2)
            unit = "tokens" if are_tokens else f"along axis {axis}"
            return f"`{name}` has {SIZE_MARK} {unit}, and the model takes up to {limit}."
    return None


def require_rules(e: Emitter, graph: Graph) -> None:
    named = {symbol.name: symbol.size for symbol in graph.symbols}
    for rule in graph.size_rules:
        left, right = (sizes.substitute(side, lambda symbol: named[symbol.name]) for side in (rule.left, rule.right))
        message = f"{rule.reason}: {left} {'must equal' if rule.equal else 'must be at least'} {right}"
        if not isinstance(left - right, int):
            e.checks.setdefault((left, right, rule.equal), Require(left, right, rule.equal, message))
        elif not rule.always_holds:
            plain = _too_long(graph, right, left) if isinstance(left, int) and not rule.equal else None
            raise InputError(
                plain.replace(SIZE_MARK, str(right)) if plain else f"The input shapes do not suit {message}."
            )


def _limit(check: Require, extent: Size) -> int | None:
    """The most that the check allows this dimension to be, if that is all that it says."""
    if not check.equal:
        room = check.left - check.right + extent
        return room if isinstance(room, int) else None
    for side, other in ((check.left, check.right), (check.right, check.left)):
        if side == extent and sizes.symbols(other) == sizes.symbols(extent):
            limit = sizes.evaluate(other, lambda symbol: sizes.LARGEST)
            if other in (sizes.minimum(extent, limit), sizes.minimum(limit, extent)):
                return limit
    return None


def in_plain_words(check: Require, graph: Graph) -> Require:
    for symbol in sizes.symbols(check.left - check.right):
        limit = _limit(check, symbol.size)
        if limit is not None and (sentence := _too_long(graph, symbol.size, limit)):
            return Require(limit, symbol.size, False, sentence)
    return check
