"""The graph's operators. Shapes are the source model's (channels first); memory layout is chosen at lowering."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir.forest import Forest
from compiler.ir.sizes import Shape, Size, Symbol
from compiler.targets.instructions import DotProduct


@dataclass(frozen=True)
class Window:
    """A sliding window. Padding at the far end is implied by the output's shape."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape

    def is_pointwise(self) -> bool:
        return set(self.kernel + self.strides) == {1} and not any(self.before)


@dataclass(frozen=True)
class Map:
    """Each element is the node's formula."""


@dataclass(frozen=True)
class Reduce:
    """Combines the node's `term` over `axes` of `extents`. The output keeps those axes, with size 1."""

    combine: str  # add, multiply, maximum or minimum
    extents: Shape
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Conv:
    """Inputs: data [batch, channels, *space] and weights [out, channels / groups, *kernel]."""

    window: Window
    groups: int
    instruction: DotProduct | None = None  # given where the operands are narrow numbers, to be taken a word at a time
    padding: int = 0  # what a packed operand is padded with: a word, or in a depthwise layer one element
    winograd: int = 0  # the side of a tile of outputs, where Winograd's method is to be used


@dataclass(frozen=True)
class MatMul:
    """Inputs: [..., rows, depth] and [..., depth, columns], with the leading axes broadcast."""

    instruction: DotProduct | None = None  # as for Conv
    panel: int = 0  # how many columns of the weights lie together, where another node shares them


@dataclass(frozen=True)
class Attention:
    """softmax(term(queries @ keys)) @ values, for a GPU. In the node's `term`, the result is the first product's."""

    zero_for_nan: bool  # a row that has no softmax, such as one that is wholly masked, gets weights of 0


@dataclass(frozen=True)
class Chain:
    """The node's body, where each node feeds the next, run on one band of rows after another."""

    outer: int  # how many leading axes are taken one position at a time
    axis: int  # of the rows
    height: int
    grain: int = 1  # bands start at multiples of this


@dataclass(frozen=True)
class Pool:
    """An average counts, beside the data, the `counted_padding` (before, after) of each axis."""

    window: Window
    average: bool
    counted_padding: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Softmax:
    axis: int
    log: bool


@dataclass(frozen=True)
class Normalize:
    """Scales the last axis to unit variance, after removing its mean if `centre`."""

    epsilon: float
    centre: bool


@dataclass(frozen=True)
class TopK:
    """Outputs: values and indices, best first; of equal values, the earlier wins."""

    axis: int
    largest: bool


@dataclass(frozen=True)
class Cumulative:
    """Running totals along the middle axis of [outer, length, inner]."""

    combine: str  # add or multiply
    exclusive: bool


@dataclass(frozen=True)
class Compact:
    """From flags [n]: a tensor [n] that starts with the positions of the true ones, and how many those are."""


@dataclass(frozen=True)
class Scatter:
    """Inputs: data [rows, width], row numbers [n], and updates [n, width], which are applied in order."""

    combine: str  # none, add, multiply, maximum or minimum


@dataclass(frozen=True)
class Suppress:
    """Inputs: corners [batch, boxes, 4]; scores and candidate flags [batch, classes, boxes]; the overlap allowed.

    Outputs: [batch, classes, most], where each row starts with the boxes kept, best first; and how many those are.
    """


@dataclass(frozen=True)
class RoiAlign:
    """From [batch, height, width, channels] to [regions, rows, columns, channels].

    Its other inputs are each region's image, and three (y, x) pairs: its start, a bin's size, and a bin's samples.
    """

    average: bool


@dataclass(frozen=True)
class Trees:
    """From [rows, features] to [rows, outputs]."""

    forest: Forest
    combine: str  # add, maximum or minimum


@dataclass(frozen=True)
class Loop:
    """Runs the node's body `turns` times.

    The node's first inputs start the state, which is the body's inputs; the rest are what the body reads from outside.
    The body gives the next state, then values to stack. The node gives the last state, then the stacks.
    """

    counter: Symbol
    turns: Size
    conditional: bool  # the first state is a flag, and the loop ends early once it is false
    surely_runs: bool  # at least one turn
    own: tuple[Symbol, ...]  # it sets these: extents of the state that change, and extents of stacks
    settles: bool = False  # once the flag is false, further turns would change no other state


@dataclass(frozen=True)
class If:
    """The node's body is two Arms, of which the first runs if the first input is true. It gives that one's results."""

    own: tuple[Symbol, ...]  # it sets these: the extents on which the arms differ


@dataclass(frozen=True)
class Arm:
    """Gives the results of the node's body."""


@dataclass(frozen=True)
class Fail:
    """Stands in an Arm that cannot run on the shapes that it would get."""

    reason: str


@dataclass(frozen=True)
class ReadSize:
    """Sets a symbol from one int64."""

    symbol: Symbol


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Reshape:
    pass


@dataclass(frozen=True)
class Broadcast:
    pass


@dataclass(frozen=True)
class Transpose:
    order: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    starts: Shape
    steps: tuple[int, ...]


ViewOp: TypeAlias = Reshape | Broadcast | Transpose | Slice
ControlOp: TypeAlias = Loop | If | Arm | Fail | ReadSize
SelectionOp: TypeAlias = TopK | Cumulative | Compact | Scatter | Suppress | RoiAlign
Op: TypeAlias = (
    Map
    | Reduce
    | Conv
    | MatMul
    | Attention
    | Pool
    | Softmax
    | Normalize
    | Trees
    | Concat
    | SelectionOp
    | ControlOp
    | Chain
    | ViewOp
)

# These apply the node's formula to each result before storing it.
TAKES_EPILOGUE = (Reduce, Conv, MatMul, Pool, Softmax, Normalize)
