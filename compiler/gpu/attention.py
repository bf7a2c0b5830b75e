"""The kernel of attention: two products and the softmax between them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from compiler.gpu import text
from compiler.gpu.operands import Loader, Matrix
from compiler.gpu.packs import WIDEST_BYTES, PackedStore, widest
from compiler.gpu.rows import share
from compiler.gpu.templates import Schedule, fill
from compiler.gpu.tiles import Tile
from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, ceildiv, estimate, product
from compiler.kernels.formulas import BoundFormula, Store
from compiler.targets import Gpu

_QUERIES = (64, 32, 16)
_KEYS = (128, 64, 32, 16)
_MOST_SCORES = 16  # for each thread, in registers
_SMALL_ARRAYS = 2048  # bytes of shared memory beside the tiles


@dataclass(frozen=True)
class Attention:
    queries: Layout  # [*batch, queries, depth]
    keys: Layout  # [*batch, keys, depth]
    values: Layout  # [*batch, columns, keys]
    scores: BoundFormula  # over [*batch, queries, keys]
    store: Store
    zero_for_nan: bool

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.queries, self.keys, self.values, *self.scores.operands, *self.store.tensors)


@dataclass(frozen=True)
class _Tiles:
    scores: Tile
    output: Tile

    @property
    def offsets(self) -> list[int]:
        """In chunks: of the queries, the keys or values, the weights and the scores, and then of their end."""
        scores, output = self.scores, self.output
        shared = max(scores.columns * scores.chunks, output.columns * output.chunks)
        parts = (scores.rows * scores.chunks, shared, output.rows * output.chunks, scores.spill_bytes() // WIDEST_BYTES)
        return [0, *itertools.accumulate(parts)]

    @property
    def chunks(self) -> int:
        return max(self.offsets[-1], self.output.spill_bytes() // WIDEST_BYTES)


def _tile(rows: int, columns: int, step: int, gpu: Gpu, least_totals: int) -> Tile:
    """With as few slices as keep every thread busy, and give each of them `least_totals`."""
    tiles = [Tile("float32", rows, columns, step, slices, gpu.threads) for slices in (1, 2, 4, 8)]
    tiles = [tile for tile in tiles if tile.turns]
    full = (tile for tile in tiles if tile.busy_threads == gpu.threads and tile.totals_per_thread >= least_totals)
    return next(full, tiles[-1])


def choose_tiles(shape: tuple[Size, Size, Size], depth: int, columns: int, gpu: Gpu) -> _Tiles | None:
    """`shape` is the batches, queries and keys. None where the heads are too wide for shared memory."""
    batches, rows, length = map(estimate, shape)
    step, width = (max(16, 1 << (extent - 1).bit_length()) for extent in (depth, columns))
    fitting = []
    for queries, keys in itertools.product(_QUERIES, _KEYS):
        tiles = _Tiles(_tile(queries, keys, step, gpu, 1), _tile(queries, width, keys, gpu, 8))
        few_scores = queries * keys <= _MOST_SCORES * gpu.threads
        in_registers = few_scores and tiles.output.totals_per_thread <= gpu.most_totals
        fits = tiles.chunks * WIDEST_BYTES + _SMALL_ARRAYS <= gpu.shared_bytes
        if in_registers and fits and (keys < 2 * length or keys == _KEYS[-1]):
            fitting.append(tiles)

    def preference(tiles: _Tiles) -> tuple[int, bool, int, int]:
        queries, keys = tiles.scores.rows, tiles.scores.columns
        groups = batches * -(-rows // queries)
        return min(groups, gpu.processors), queries < 2 * rows, queries * keys, queries

    return max(fitting, key=preference, default=None)


def schedule_attention(kernel: Attention, gpu: Gpu, aligned: bool) -> Schedule:
    *batch_shape, rows, depth = kernel.queries.shape
    columns, length = kernel.values.shape[-2:]
    tiles = choose_tiles((product(batch_shape), rows, length), estimate(depth), estimate(columns), gpu)
    assert tiles is not None
    scores, output = tiles.scores, tiles.output
    find_batch, batch = text.unravel("GROUP / row_tiles", batch_shape, "b")
    queries = Loader(Matrix.plain(0, kernel.queries, batch), scores, scores.rows, aligned)
    keys = Loader(Matrix.plain(1, kernel.keys, batch), scores, scores.columns, aligned)
    values = Loader(Matrix.plain(2, kernel.values, batch), output, output.columns, aligned)
    query_tile, key_tile, weights, spilled = (f"memory + {offset}" for offset in tiles.offsets[:-1])
    spilled = f"((SHARED_POINTER float*)({spilled}))"
    steps, score = text.evaluate(kernel.scores, 3, [*batch, "row", "column"], "result")
    lanes = gpu.threads // scores.rows
    declarations = [output.declare("totals"), queries.declare(), keys.declare(), values.declare()]
    store = PackedStore(kernel.store, len(kernel.tensors), widest(aligned, kernel.store.output))
    body = fill(
        "attention",
        pack=scores.pack,
        chunk_length=scores.chunk_length,
        memory_chunks=tiles.chunks,
        rows=text.size(rows),
        length=text.size(length),
        queries=scores.rows,
        keys=scores.columns,
        lanes=lanes,
        own_keys=scores.columns // lanes,
        batch=find_batch,
        declarations="\n".join(["SHARED float partial[THREADS];", *declarations]),
        fetch_queries=queries.fetch("first_row", "0"),
        place_queries=queries.place(query_tile),
        fetch_keys=keys.fetch("next_key", "0"),
        place_keys=keys.place(key_tile),
        fetch_values=values.fetch("0", "first_key"),
        place_values=values.place(key_tile),
        multiply_scores=scores.declare("products") + scores.multiply("products", query_tile, key_tile),
        spill_scores=scores.spill("products", spilled),
        spilled=spilled,
        slices=scores.slices,
        slice_length=scores.rows * scores.row_length,
        row_length=scores.row_length,
        steps=steps,
        score=score,
        share_highest=share("highest", "maximum", "float32", lanes),
        share_total=share("total", "add", "float32", lanes),
        weights=weights,
        scale=output.each_total("totals[i][j] *= factors[tile_row];"),
        multiply_values=output.multiply("totals", weights, key_tile),
        without_softmax="0" if kernel.zero_for_nan else "NOT_A_NUMBER",
        finish=output.finish(store, batch, passes=1),
    )
    return Schedule(body, product(batch_shape) * ceildiv(rows, scores.rows))
