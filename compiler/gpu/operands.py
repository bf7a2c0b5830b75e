"""Brings a product's operands from the GPU's memory into tiles in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.gpu import text
from compiler.gpu.packs import holds_packs, pack_type
from compiler.gpu.templates import fill
from compiler.gpu.tiles import Tile
from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.sizes import Shape, estimate, product


@dataclass(frozen=True)
class Matrix:
    """A tensor seen as [rows, depth]. The statements in `locate` find an element's position from `row` and `k`."""

    number: int  # among the kernel's tensors
    layout: Layout
    locate: str
    position: Sequence[str]
    valid: str  # where this is false, the element is 0

    @staticmethod
    def plain(number: int, layout: Layout, batch: Sequence[str]) -> Matrix:
        """From [*batch, *row axes, depth]."""
        *row_axes, depth = layout.shape[len(batch) :]
        locate, row = text.unravel("row", row_axes, "q")
        valid = f"(row < {text.count(row_axes)}) & (k < {text.size(depth)})"
        return Matrix(number, layout, locate, [*batch, *row, "k"], valid)

    @staticmethod
    def windows(number: int, layout: Layout, batch: Sequence[str], window: Window, pixels: Shape) -> Matrix:
        """From [*batch, images, *space, channels]. Each of `pixels` has a row, which holds its window."""
        _, *space, channels = layout.shape[len(batch) :]
        find_pixel, (image, *pixel) = text.unravel("row", pixels, "q")
        find_tap, (*tap, channel) = text.unravel("k", (*window.kernel, channels), "t")
        place = text.reached(window, pixel, tap)
        depth = text.size(product(window.kernel) * channels)
        valid = f"(row < {text.count(pixels)}) & (k < {depth}) & {text.within(place, space)}"
        return Matrix(number, layout, f"{find_pixel}\n{find_tap}", [*batch, image, *place, channel], valid)


@dataclass(frozen=True)
class Loader:
    """Loads `rows` rows of a matrix in two parts, so that other work can stand between them."""

    matrix: Matrix
    tile: Tile
    rows: int
    aligned: bool

    @property
    def contiguous(self) -> bool:
        return self.aligned and holds_packs(self.matrix.layout, self.tile.chunk_length)

    def _values(self) -> dict[str, object]:
        tile = self.tile
        layout = self.matrix.layout
        count = self.rows * tile.chunks
        slot = "(i * THREADS + THREAD)"
        # Neighbouring threads read neighbouring elements, whichever way the matrix lies.
        if estimate(layout.strides[-1]) > 1:
            row, chunk = f"{slot} % {self.rows}", f"{slot} / {self.rows}"
        else:
            row, chunk = f"{slot} / {tile.chunks}", f"{slot} % {tile.chunks}"
        return {
            "held": f"held{self.matrix.number}",
            "loads": -(-count // tile.threads),
            "slot": f"const int tile_row = {row}, chunk = {chunk};",
            "owned": f"{slot} < {count}" if count % tile.threads else "1",
            "place": f"SWIZZLED(tile_row, chunk, {tile.chunks})",
            "chunk_length": tile.chunk_length,
            "pack": pack_type(layout.dtype, tile.chunk_length),
        }

    def declare(self) -> str:
        return "{pack} {held}[{loads}];".format_map(self._values())

    def fetch(self, first_row: str, start: str) -> str:
        """`start` is where the tile begins along the depth."""
        matrix = self.matrix
        return fill(
            "fetch",
            first_row=first_row,
            start=start,
            contiguous=self.contiguous,
            locate=matrix.locate,
            valid=matrix.valid,
            tensor=f"tensor{matrix.number}",
            offset=text.offset(matrix.layout, matrix.position),
            **self._values(),
        )

    def place(self, to: str) -> str:
        values = self._values()
        stored = self.matrix.layout.dtype
        converted = text.widened(f"{values['held']}[i].at[part]", stored)
        same = stored == self.tile.dtype
        return fill("place", tile=to, tile_pack=self.tile.pack, same=same, converted=converted, **values)
