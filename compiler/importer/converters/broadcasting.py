"""Relax gives up on a shape where two free dimensions meet, so we settle which one the result takes.

The driver checks that the two agree. For the runs in which one of them is 1, the model is imported again with
`broadcasts_free`, and the result then takes the larger.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest

from compiler.artifact.signature import show_shape
from compiler.errors import InputError
from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.ir.sizes import Shape, Size, maximum, minimum, symbols


def common_shape(node: OnnxNode, shapes: Sequence[Shape]) -> Shape:
    def common(extents: Sequence[Size]) -> Size:
        candidates = [extent for extent in extents if extent != 1]
        if len({extent for extent in candidates if isinstance(extent, int)}) > 1:
            shown = " and ".join(show_shape(list(map(str, shape))) for shape in shapes)
            raise InputError(f"The input shapes do not suit {node}: it cannot combine {shown}.")
        return min(candidates, key=lambda extent: 0 if isinstance(extent, int) else len(repr(extent)), default=1)

    return tuple(reversed([common(extents) for extents in zip_longest(*map(reversed, shapes), fillvalue=1)]))


def _is_compound(extent: Size) -> bool:
    return any(extent != symbol.size for symbol in symbols(extent))


def restate(node: OnnxNode, i: int, shape: Shape) -> None:
    """Gives input `i` the trailing dimensions of `shape`, except where it has a 1."""
    own = node.shape(i)
    wanted = tuple(1 if have == 1 else want for have, want in zip(own, shape[len(shape) - len(own) :], strict=True))
    # TVM cannot always prove that two spellings of one size are equal, so every input gets the same.
    if wanted != own or (len(node.inputs) > 1 and any(map(_is_compound, own))):
        node.inputs[i] = node.broadcast(node.input(i), wanted)


def restated(node: OnnxNode, x: Tensor, shape: Shape) -> Tensor:
    """The same tensor, under other names for its free dimensions. The driver checks that they agree."""
    own = node.context.shape(x)
    if len(own) != len(shape) or any(a != b and isinstance(a - b, int) for a, b in zip(own, shape, strict=True)):
        given, wanted = (show_shape(list(map(str, each))) for each in (own, shape))
        raise InputError(f"The input shapes do not suit {node}: it has {given} where it needs {wanted}.")
    return x if own == shape else node.broadcast(node.context.expr(x), shape)


def _given_among(node: OnnxNode, extent: Size) -> list[Size]:
    """The inputs' dimensions of which it is the largest. Empty if it is anything else."""
    parts: list[Size] = [symbol.size for symbol in sorted(symbols(extent), key=lambda symbol: symbol.index)]
    return parts if parts and all(map(node.context.sizes.is_given, parts)) and extent == reduce(maximum, parts) else []


def _joint_extent(node: OnnxNode, extents: Sequence[Size]) -> Size | None:
    """Where free dimensions of the inputs meet each other or a number: the extent that they broadcast to."""
    distinct = [extent for extent in dict.fromkeys(extents) if extent != 1]
    fixed = [extent for extent in distinct if isinstance(extent, int)]
    parts = [_given_among(node, extent) for extent in distinct if not isinstance(extent, int)]
    if len(distinct) < 2 or len(fixed) > 1 or not all(parts):
        return None
    first, *others = given = sorted(
        {part for own in parts for part in own}, key=lambda size: min(symbols(size), key=repr).index
    )
    for other in (*others, *fixed):
        node.context.ties[str(first), other if isinstance(other, int) else str(other)] = None
    return fixed[0] if fixed else reduce(maximum, given)


def _spread(node: OnnxNode, own_axes: int = 0) -> None:
    """Repeats each input along a free dimension that is 1. The last `own_axes` axes do not broadcast."""
    o = node.ops
    shapes = [node.shape(i) for i in range(len(node.inputs))]
    for axis in range(-max(map(len, shapes)), -own_axes):
        extents = {i: shape[axis] for i, shape in enumerate(shapes) if len(shape) >= -axis}
        joint = _joint_extent(node, list(extents.values()))
        if joint is None or not node.context.broadcasts_free:
            continue
        for i, extent in extents.items():
            if extent not in (1, joint):
                node.inputs[i] = o.Gather(node.inputs[i], o.Mul(o.count(joint), minimum(extent - 1, 1)), axis=axis)


def align_inputs(node: OnnxNode) -> None:
    _spread(node)
    shape = common_shape(node, [node.shape(i) for i in range(len(node.inputs))])
    for i in range(len(node.inputs)):
        restate(node, i, shape)


def align_matrices(node: OnnxNode) -> None:
    _spread(node, own_axes=2)
    left, right = node.shape(0), node.shape(1)
    batch = common_shape(node, [left[:-2], right[:-2]])
    (depth,) = common_shape(node, [left[-1:], right[-2:][:1]])
    restate(node, 0, (*batch, *left[-2:-1], depth))
    restate(node, 1, (*batch, depth, *right[1:][-1:]))


BROADCASTING = (
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Where", "PRelu"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"}
)
ALIGNERS = dict.fromkeys(BROADCASTING, align_inputs) | {"MatMul": align_matrices}
