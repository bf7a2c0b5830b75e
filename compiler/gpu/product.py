"""The kernel of matrix products and of dense or grouped convolutions."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.gpu import text
from compiler.gpu.operands import Loader, Matrix
from compiler.gpu.packs import WIDEST_BYTES, PackedStore, widest
from compiler.gpu.templates import Schedule, fill
from compiler.gpu.tiling import Problem, Tiling
from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.sizes import Shape, ceildiv, product
from compiler.kernels.formulas import Store


@dataclass(frozen=True)
class Product:
    """The output is [*batch, *row axes, columns]. A convolution's groups are its batch, and its pixels are its rows."""

    left: Layout  # [*batch, *row axes, depth], or with a window [*batch, images, *space, channels]
    right: Layout  # [*batch, columns, depth], where the depth may be padded with zeros
    store: Store
    batch_rank: int
    dtype: str  # in which the operands are multiplied
    window: Window | None = None
    pixels: Shape = ()  # with a window, the output's row axes; the store may have merged them

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.left, self.right, *self.store.tensors)

    @property
    def problem(self) -> Problem:
        *outer, columns = self.store.output.shape
        depth = self.left.shape[-1] * product(self.window.kernel if self.window else ())
        batches, rows = product(outer[: self.batch_rank]), product(outer[self.batch_rank :])
        return Problem(self.dtype, batches, rows, columns, depth)


def schedule_product(kernel: Product, tiling: Tiling, aligned: bool) -> Schedule:
    tile = tiling.tile
    problem = kernel.problem
    batch_shape = kernel.store.output.shape[: kernel.batch_rank]
    find_batch, batch = text.unravel("GROUP / (column_tiles * row_tiles)", batch_shape, "b")
    if kernel.window:
        left_matrix = Matrix.windows(0, kernel.left, batch, kernel.window, kernel.pixels)
    else:
        left_matrix = Matrix.plain(0, kernel.left, batch)
    left = Loader(left_matrix, tile, tile.rows, aligned)
    right = Loader(Matrix.plain(1, kernel.right, batch), tile, tile.columns, aligned)

    def tiles_of(step: str) -> tuple[str, str]:
        stage = f"memory + {step} % {tiling.stages} * {(tile.rows + tile.columns) * tile.chunks}"
        return stage, f"{stage} + {tile.rows * tile.chunks}"

    next_left, next_right = tiles_of("next")
    store = PackedStore(kernel.store, len(kernel.tensors), widest(aligned, kernel.store.output))
    body = fill(
        "product",
        pack=tile.pack,
        memory_chunks=tiling.shared_bytes // WIDEST_BYTES,
        rows=text.size(problem.rows),
        columns=text.size(problem.columns),
        depth=text.size(problem.depth),
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        step=tile.step,
        ahead=tiling.ahead,
        batch=find_batch,
        declarations="\n".join([tile.declare("totals"), left.declare(), right.declare()]),
        fetch_left=left.fetch("first_row", f"next * {tile.step}"),
        fetch_right=right.fetch("first_column", f"next * {tile.step}"),
        place_left=left.place(next_left),
        place_right=right.place(next_right),
        multiply=tile.multiply("totals", *tiles_of("step")),
        finish=tile.finish(store, batch, tiling.passes),
    )
    return Schedule(body, problem.batches * ceildiv(problem.rows, tile.rows) * ceildiv(problem.columns, tile.columns))
