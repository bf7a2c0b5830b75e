"""An encoder's or a decoder's layers, over the rows that the runtime gives an entry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from compiler.ir import formula as f
from compiler.ir.formula import Formula
from compiler.ir.transformer import ACTIVATIONS, Attention, FeedForward, Heads, Matrix, Stack, Waves
from compiler.kernels.paged_attention import PagedAttention, WriteCache, page_tokens
from compiler.lowering.generators.rows import Rows, allocate, read, reshaped
from compiler.lowering.generators.speech import embed_audio
from compiler.lowering.program import View
from compiler.targets import Cpu


@dataclass(frozen=True)
class Feeds:
    """`neo_feed` in `generation_abi.h` describes these."""

    tokens: View
    positions: View
    row_pages: View
    runs: View
    pages: View
    wanted: View | None = None
    source_runs: View | None = None


def cached_elements(heads: Heads, cpu: Cpu) -> int:
    """What one layer's keys and values take in a page."""
    return 2 * heads.shared * heads.depth * page_tokens(cpu)


def _columns(data: View, first: int, count: int) -> View:
    return data.slice((0, first), (data.shape[0], count))


def _by_head(data: View, first: int, count: int, depth: int) -> View:
    return reshaped(_columns(data, first * depth, count * depth), data.shape[0], count, depth)


class StackEmitter:
    def __init__(self, rows: Rows, feeds: Feeds, stack: Stack, is_decoder: bool) -> None:
        self.rows = rows
        self.feeds = feeds
        self.stack = stack
        self.is_decoder = is_decoder
        self.count = feeds.positions.shape[0]
        self.page = page_tokens(rows.cpu)
        rows.layer = "positions"
        self.rotary = self._waves(stack.rotary) if stack.rotary else None

    def _waves(self, waves: Waves) -> View:
        """Each row's sines, and then its cosines."""
        half = len(waves.frequencies)
        position = f.cast(read(reshaped(self.feeds.positions, self.count, 1)), "float32") + waves.first_position
        output = allocate((self.count, 2 * half))
        for number, function in enumerate(("sin", "cos")):
            value = f.apply(function, position * read(waves.frequencies)) * waves.amplitude
            self.rows.compute(value, _columns(output, number * half, half))
        return output

    def _position_values(self, positions: Matrix | Waves) -> View:
        if isinstance(positions, Waves):
            return self._waves(positions)
        return self.rows.look_up(positions, self.feeds.positions)

    def _embed(self) -> View:
        rows, stack = self.rows, self.stack
        if isinstance(stack.embedding, Matrix):
            rows.layer = "embedding"
            data = rows.look_up(stack.embedding, self.feeds.tokens, lambda x: x * stack.embedding_scale)
        else:
            data = embed_audio(rows, stack.embedding, self.feeds.tokens, stack.limit)
        rows.layer = "positions"
        if stack.starts_from_zero:
            is_first = f.apply("equal", read(reshaped(self.feeds.positions, self.count, 1)), 0)
            data = rows.compute(f.apply("where", is_first, f.const(0, "float32"), read(data)), allocate(data.shape))
        if stack.positions:
            data = rows.compute(read(data) + read(self._position_values(stack.positions)), allocate(data.shape))
        return rows.normalise(data, stack.first_norm) if stack.first_norm else data

    def _sublayer(self, name: str, data: View, part: Attention | FeedForward, inside: Callable[[View], View]) -> View:
        self.rows.layer = name
        hidden = inside(self.rows.normalise(data, part.norm) if self.stack.pre_norm else data)
        summed = self.rows.linear(hidden, part.output, lambda x: x + read(data))
        return summed if self.stack.pre_norm else self.rows.normalise(summed, part.norm)

    def _feed_forward(self, block: FeedForward, data: View) -> View:
        def activate(x: Formula) -> Formula:
            return ACTIVATIONS[block.activation](x, f.apply)

        hidden = self.rows.linear(data, block.inner, activate)
        return self.rows.linear(data, block.multiplier, lambda x: x * read(hidden)) if block.multiplier else hidden

    def _rotated(self, heads: View, waves: View) -> View:
        rows, count, depth = heads.shape
        half = depth // 2
        halves = reshaped(heads, rows, count, 2, half)
        swapped = halves.slice((0, 0, 1, 0), halves.shape, (1, 1, -1, 1))
        sines, cosines = (reshaped(waves.slice((0, at), (rows, half)), rows, 1, 1, half) for at in (0, half))
        signs = np.array([[-1], [1]], np.float32)
        value = read(halves) * read(cosines) + read(swapped) * (read(sines) * read(signs))
        return reshaped(self.rows.compute(value, allocate(halves.shape)), rows, count, depth)

    def _layer_start(self, heads: Heads, number: int) -> View:
        return View.constant(np.array([number * cached_elements(heads, self.rows.cpu)], np.int64))

    def _write_cache(self, keys: View, values: View, start: View) -> None:
        positions, pages = self.feeds.positions, self.feeds.row_pages
        kernel = WriteCache(keys.layout, values.layout, positions.layout, pages.layout, start.layout, self.page)
        self.rows.call(kernel, [keys, values, positions, pages, start])

    def _attend(self, attention: Attention, queries: View, runs: View, start: View) -> View:
        heads = attention.heads
        shape = (self.count, heads.shared, heads.count // heads.shared, heads.depth)
        queries = reshaped(queries, *shape)
        output = allocate(shape)
        bias = None
        if attention.bias is not None:
            padded = np.pad(attention.bias, [(0, 0), (self.page, self.page)], "edge")
            bias = View.constant(padded.reshape(heads.shared, heads.count // heads.shared, -1))
        positions, pages = self.feeds.positions, self.feeds.pages
        kernel = PagedAttention(
            queries=queries.layout,
            positions=positions.layout,
            runs=runs.layout,
            pages=pages.layout,
            layer_start=start.layout,
            bias=bias.layout if bias else None,
            output=output.layout,
            page=self.page,
            scale=heads.scale,
            in_decoder=self.is_decoder,
            causal=self.is_decoder and attention.source is None,
            window=attention.window,
        )
        self.rows.call(kernel, [queries, positions, runs, pages, start, *filter(None, [bias]), output])
        return reshaped(output, self.count, heads.count * heads.depth)

    def _self_attention(self, attention: Attention, number: int, data: View) -> View:
        heads = attention.heads
        projected = self.rows.linear(data, attention.projection)
        placed = _by_head(projected, 0, heads.count + heads.shared, heads.depth)  # the queries and the keys

        def split(both: View) -> tuple[View, View]:
            queries = both.slice((0, 0, 0), (self.count, heads.count, heads.depth))
            return queries, both.slice((0, heads.count, 0), (self.count, heads.shared, heads.depth))

        if attention.head_norms:
            normalised = allocate(placed.shape)
            for part, norm, output in zip(split(placed), attention.head_norms, split(normalised), strict=True):
                self.rows.normalise(part, norm, output)
            placed = normalised
        queries, keys = split(self._rotated(placed, self.rotary) if self.rotary else placed)
        # An encoder needs a layer's keys only within that layer, so its layers take turns in one place.
        start = self._layer_start(heads, number if self.is_decoder else 0)
        self._write_cache(keys, _by_head(projected, heads.count + heads.shared, heads.shared, heads.depth), start)
        return self._attend(attention, queries, self.feeds.runs, start)

    def _cross_attention(self, attention: Attention, number: int, data: View) -> View:
        assert self.feeds.source_runs
        queries = self.rows.linear(data, attention.projection)
        return self._attend(attention, queries, self.feeds.source_runs, self._layer_start(attention.heads, number))

    def emit(self) -> View:
        """Returns the last layer's result, before the last norm."""
        data = self._embed()
        for number, layer in enumerate(self.stack.layers):
            name = f"{'decoder' if self.is_decoder else 'encoder'} layer {number}"
            own, cross, block = layer.attention, layer.cross_attention, layer.feed_forward
            data = self._sublayer(f"{name} attention", data, own, partial(self._self_attention, own, number))
            if cross:
                data = self._sublayer(
                    f"{name} cross-attention", data, cross, partial(self._cross_attention, cross, number)
                )
            data = self._sublayer(f"{name} feed-forward", data, block, partial(self._feed_forward, block))
        return data

    def cache_source(self, data: View, decoder: Stack) -> None:
        """Writes the keys and values that each of the decoder's layers takes from the encoder's result."""
        for number, layer in enumerate(decoder.layers):
            attention = layer.cross_attention
            assert attention and attention.source
            heads = attention.heads
            self.rows.layer = f"decoder layer {number} cross-attention"
            projected = self.rows.linear(data, attention.source)
            keys, values = (_by_head(projected, first, heads.shared, heads.depth) for first in (0, heads.shared))
            self._write_cache(keys, values, self._layer_start(heads, number))
