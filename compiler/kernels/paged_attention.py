"""Attention over a KV cache whose pages the runtime owns. `generation_abi.h` describes the rows, runs and pages.

In a page, each layer has for each head its keys as [depth, tokens], and then its values as [tokens, depth].

    for this task's share of [heads of keys, runs], a block of the run's queries at a time:
        for each chunk of the keys:                  # it stays in cache for the whole block
            for each tile of queries:
                scores = queries @ keys
                update each query's largest score and sum of weights, and rescale its totals
                totals += weights @ values

Chunks start at fixed positions, so a query's result does not depend on which others are there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size
from compiler.kernels import vector_math
from compiler.kernels import vectors as v
from compiler.kernels.builder import (
    Builder,
    Memory,
    Registers,
    Span,
    Tensor,
    for_count,
    loop,
    over_spans,
    scratch,
    when,
)
from compiler.kernels.gemm.streamed import tile_rows
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

PAGE_VECTORS = 2
CHUNK_KEYS = 256
BLOCK_QUERIES = 48
_LOWEST = -1e30  # a query's largest score before it has seen a key; with infinity, differences would be NaN


def page_tokens(cpu: Cpu) -> int:
    return PAGE_VECTORS * cpu.lanes(4)


def _head_in_page(address: Expr, layer_start: Index, head: Index, head_elements: int) -> Memory:
    return Memory.at(v.convert(address + (layer_start + head * 2 * head_elements) * 4, "uint64"), "float32")


@dataclass(frozen=True)
class WriteCache:
    keys: Layout  # [rows, heads, depth], as are the values
    values: Layout
    positions: Layout
    row_pages: Layout
    layer_start: Layout  # one int64, in elements. It is a tensor so that the layers share this kernel.
    page: int

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.keys, self.values, self.positions, self.row_pages, self.layer_start

    def work(self, cpu: Cpu) -> Size:
        rows, heads, depth = self.keys.shape
        return rows * heads * depth * 4

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        keys, values, positions, row_pages, layer_start = tensors
        rows, heads, depth = keys.shape
        with b.share([rows, heads]) as (row, head):
            page = _head_in_page(row_pages.load(row), layer_start.load(0), head, depth * self.page)
            slot = v.bind(v.as_index(positions.load(row)) & v.index(self.page - 1))
            with loop(0, depth) as at:
                page.store(at * self.page + slot, keys.load(keys.offset([row, head, at])))

            def copy(at: Index, span: Span) -> None:
                page.store((self.page + slot) * depth + at, values.load(values.offset([row, head, at]), span), span)

            over_spans(0, depth, b.cpu.lanes(4), copy)


@dataclass(frozen=True)
class PagedAttention:
    queries: Layout  # [rows, heads of keys, group, depth], as is the output
    positions: Layout
    runs: Layout
    pages: Layout
    layer_start: Layout
    bias: Layout | None  # [heads of keys, group, distances], with a page's worth more of the same at each end
    output: Layout
    page: int
    scale: float
    in_decoder: bool
    causal: bool
    window: int

    @property
    def tensors(self) -> tuple[Layout, ...]:
        bias = [self.bias] if self.bias else []
        return self.queries, self.positions, self.runs, self.pages, self.layer_start, *bias, self.output

    def work(self, cpu: Cpu) -> Size:
        """The runs' lengths are not among the sizes, so this counts each page and each row once."""
        rows, heads, group, depth = self.queries.shape
        return (self.pages.shape[0] + rows) * heads * group * depth * 8

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        runs = tensors[2]
        # An encoder's runs share their keys. A decoder's do not, and its heads follow one another in memory.
        order = slice(None, None, 1 if self.in_decoder else -1)
        with b.share([runs.shape[0], tensors[0].shape[1]][order]) as place:
            run, head = place[order]
            first_row, rows, first_page, keys = (v.as_index(runs.load(runs.offset([run, i]))) for i in range(4))
            queries = v.bind(rows * tensors[0].shape[2])
            with loop(0, v.quotient(queries + BLOCK_QUERIES - 1, BLOCK_QUERIES)) as number:
                count = v.bind(v.least(queries - number * BLOCK_QUERIES, BLOCK_QUERIES))
                _Block(self, b, tensors, head, first_row, number * BLOCK_QUERIES, first_page).emit(count, keys)


class _Block:
    """Some of a run's queries, for one head of keys. A query is a row and a member of that head's group."""

    def __init__(
        self,
        kernel: PagedAttention,
        b: Builder,
        tensors: list[Tensor],
        head: Index,
        first_row: Index,
        first_query: Index,
        first_page: Index,
    ) -> None:
        self.kernel = kernel
        self.b = b
        self.given, self.positions, _, self.pages, layer_start = tensors[:5]
        self.bias = tensors[5] if kernel.bias else None
        self.output = tensors[-1]
        self.layer_start = layer_start.load(0)
        self.head = head
        self.first_row = first_row
        self.first_query = first_query
        self.first_page = first_page
        self.depth: int = self.given.shape[3]
        self.depth_lanes = math.gcd(self.depth, b.cpu.lanes(4))
        self.height = tile_rows(b.cpu, PAGE_VECTORS)
        self.queries = scratch(BLOCK_QUERIES * self.depth, "float32")
        self.totals = scratch(BLOCK_QUERIES * self.depth, "float32")
        self.peaks = scratch(BLOCK_QUERIES, "float32")
        self.sums = scratch(BLOCK_QUERIES, "float32")
        self.scores = scratch(self.height * CHUNK_KEYS, "float32")
        self.masked = scratch(CHUNK_KEYS, "float32")  # in place, LLVM would use masked stores, which are slow on Zen

    def _place(self, query: Index) -> list[Index]:
        row, member = v.unravel(v.bind(self.first_query + query), [0, self.given.shape[2]])
        return [v.bind(self.first_row + row), self.head, member]

    def _position(self, query: Index) -> Index:
        return v.as_index(self.positions.load(self._place(query)[0]))

    def _seen(self, query: Index, keys: Index) -> Index:
        """How many keys come no later than the query's last."""
        return v.bind(self._position(query) + 1) if self.kernel.causal else keys

    def _page(self, number: Index, later_heads: Index = 0) -> Memory:
        address = self.pages.load(self.first_page + number)
        return _head_in_page(address, self.layer_start, self.head + later_heads, self.depth * self.kernel.page)

    def _following(self, first_page: Index, number: Index, pages: Index, rows: int) -> Memory:
        """The page to fetch early, as pages are too short for the hardware to do it. A tall tile's chunk recurs."""
        is_last = v.convert(tirx.EQ(v.index(number + 1), pages), "int64")
        return self._page(first_page + (number + 1) * (1 - is_last), is_last if rows < self.height else 0)

    def emit(self, count: Index, keys: Index) -> None:
        with loop(0, count) as query:
            self._start(query)
        window = self.kernel.window
        first_chunk = v.quotient(v.most(self._position(0) - window + 1, 0), CHUNK_KEYS) if window else 0
        with loop(first_chunk, v.quotient(self._seen(count - 1, keys) + CHUNK_KEYS - 1, CHUNK_KEYS)) as chunk:
            with loop(0, v.quotient(count + self.height - 1, self.height)) as tile:
                first = v.bind(tile * self.height)
                height = v.bind(v.least(count - first, self.height))
                seen = v.bind(v.least(self._seen(first + height - 1, keys) - chunk * CHUNK_KEYS, CHUNK_KEYS))
                with when(seen > 0):
                    self._attend(first, height, v.bind(chunk * CHUNK_KEYS), seen, keys)
        with loop(0, count) as query:
            self._finish(query)

    def _start(self, query: Index) -> None:
        start = v.bind(self.given.offset(self._place(query)))

        def copy(at: Index, span: Span) -> None:
            values = self.given.load(start + at, span)
            self.queries.store(query * self.depth + at, values * v.like(self.kernel.scale, values), span)
            self.totals.store(query * self.depth + at, v.like(0, values), span)

        over_spans(0, self.depth, self.depth_lanes, copy)
        self.peaks.store(query, v.constant(_LOWEST, "float32"))
        self.sums.store(query, v.constant(0, "float32"))

    def _finish(self, query: Index) -> None:
        start = v.bind(self.output.offset(self._place(query)))
        factor = v.bind(v.splat(v.constant(1, "float32") / self.sums.load(query), self.depth_lanes))

        def store(at: Index, span: Span) -> None:
            self.output.store(start + at, self.totals.load(query * self.depth + at, span) * factor, span)

        over_spans(0, self.depth, self.depth_lanes, store)

    def _attend(self, first: Index, height: Index, first_key: Index, seen: Index, keys: Index) -> None:
        page = self.kernel.page
        first_page = v.bind(v.quotient(first_key, page))
        pages = v.bind(v.quotient(seen + page - 1, page))
        for_count(height, self.height, lambda rows: self._score(first, rows, first_page, pages))
        with loop(0, height) as row:
            self._weigh(v.bind(first + row), v.bind(row * CHUNK_KEYS), first_key, pages, keys)
        for_count(height, self.height, lambda rows: self._add_values(first, rows, first_page, pages, seen))

    def _score(self, first: Index, rows: int, first_page: Index, pages: Index) -> None:
        page = self.kernel.page
        span = Span(page // PAGE_VECTORS)
        with loop(0, pages) as number:
            memory = self._page(first_page + number)
            following = self._following(first_page, number, pages, rows)
            totals = Registers([v.constant(0, "float32", span.lanes)] * (rows * PAGE_VECTORS))
            with loop(0, self.b.hidden(self.depth)) as at:
                following.prefetch(at * page, level=1)
                if rows < self.height:
                    memory.prefetch((self.depth + at) * page, level=2)
                keys = [memory.load(at * page + i * span.lanes, span) for i in range(PAGE_VECTORS)]
                for row in range(rows):
                    query = v.splat(self.queries.load((first + row) * self.depth + at), span.lanes)
                    for i, key in enumerate(keys, start=row * PAGE_VECTORS):
                        totals[i] = query * key + totals[i]
            for i in range(rows * PAGE_VECTORS):
                row, vector = divmod(i, PAGE_VECTORS)
                self.scores.store(row * CHUNK_KEYS + number * page + vector * span.lanes, totals[i], span)

    def _biased(self, scores: Expr, query: Index, distance: Index) -> Expr:
        if self.bias is None:
            return scores
        page = self.kernel.page
        reach = self.bias.shape[2] // 2
        at = v.least(v.most(distance + reach, 0), self.bias.shape[2] - page)
        return scores + self.bias.load(self.bias.offset([*self._place(query)[1:], at]), Span(page))

    def _weigh(self, query: Index, start: Index, first_key: Index, pages: Index, keys: Index) -> None:
        """Turns a query's scores into weights, relative to the largest that it has had."""
        span = Span(self.kernel.page)
        position = self._position(query)
        seen = self._seen(query, keys)
        peak = self.peaks.load(query)
        largest = Registers([v.splat(peak, span.lanes)])
        with loop(0, pages) as number:
            key = v.bind(first_key + number * span.lanes)
            scores = self._biased(self.scores.load(start + number * span.lanes, span), query, key - position)
            scores = Span(span.lanes, seen - key).fill(scores, -math.inf)
            if self.kernel.window:
                too_old = Span(span.lanes, position - self.kernel.window + 1 - key).mask()
                scores = tirx.Select(too_old, v.like(-math.inf, scores), scores)
            scores = v.bind(scores)
            self.masked.store(number * span.lanes, scores, span)
            largest[0] = tirx.Max(largest[0], scores)

        new_peak = v.across_lanes(tirx.Max, largest[0])
        total = Registers([v.constant(0, "float32", span.lanes)])
        with loop(0, pages) as number:
            below = v.bind(self.masked.load(number * span.lanes, span) - v.splat(new_peak, span.lanes))
            weights = v.bind(vector_math.exp_of_negative(below))
            self.scores.store(start + number * span.lanes, weights, span)
            total[0] = total[0] + weights

        decay = v.bind(vector_math.exp_of_negative(v.bind(peak - new_peak)))
        self.peaks.store(query, new_peak)
        self.sums.store(query, self.sums.load(query) * decay + v.across_lanes(tirx.Add, total[0]))

        def rescale(at: Index, part: Span) -> None:
            self.totals.store(at, self.totals.load(at, part) * v.splat(decay, part.lanes), part)

        over_spans(query * self.depth, self.depth, self.depth_lanes, rescale)

    def _add_values(self, first: Index, rows: int, first_page: Index, pages: Index, seen: Index) -> None:
        page = self.kernel.page
        span = Span(self.depth_lanes)
        whole = self.depth // span.lanes
        most = max(PAGE_VECTORS, min(8, self.height * PAGE_VECTORS // (rows + (rows > 1))))
        vectors = max(count for count in range(1, most + 1) if whole % count == 0)
        with loop(0, whole // vectors) as part:
            columns = [(part * vectors + i) * span.lanes for i in range(vectors)]
            places = [(first + row) * self.depth + column for row in range(rows) for column in columns]
            totals = Registers([self.totals.load(place, span) for place in places])
            with loop(0, pages) as number:
                memory = self._page(first_page + number)
                following = self._following(first_page, number, pages, self.height)
                with loop(0, self.b.hidden(v.least(seen - number * page, page))) as token:
                    if rows == self.height:
                        following.prefetch((page + token) * self.depth + columns[0], level=1)
                    values = [memory.load((page + token) * self.depth + column, span) for column in columns]
                    for row in range(rows):
                        weight = v.splat(self.scores.load(row * CHUNK_KEYS + number * page + token), span.lanes)
                        for i, value in enumerate(values, start=row * vectors):
                            totals[i] = weight * value + totals[i]
            for i, place in enumerate(places):
                self.totals.store(place, totals[i], span)
