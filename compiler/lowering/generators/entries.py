"""A generator's programs. The main entry takes a step for any mix of prompts and beams. Another runs the encoder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from compiler.ir import formula as f
from compiler.ir.search import Search, Vocabulary
from compiler.ir.sizes import Shape, Size, Symbol, ceildiv
from compiler.ir.transformer import Matrix, Transformer
from compiler.kernels.paged_attention import page_tokens
from compiler.kernels.row_summaries import LOGIT_BLOCK, SummariseLogits
from compiler.lowering.generators.rows import Rows, Weights, allocate, fetch, read, reshaped
from compiler.lowering.generators.stacks import Feeds, StackEmitter, cached_elements
from compiler.lowering.program import Buffer, Entry, Program, View
from compiler.runtime.generator import ENCODER_ENTRY
from compiler.targets import Cpu

SYMBOLS = [Symbol(index, name) for index, name in enumerate(("rows", "runs", "pages", "wanted", "source_runs"))]
ROWS, RUNS, PAGES, WANTED, SOURCE_RUNS = (symbol.size for symbol in SYMBOLS)
_RUN_FIELDS = 4


def _feeds(tokens: tuple[str, Shape], rows: Size, *more: tuple[str, Shape]) -> Feeds:
    kinds = [tokens, ("int32", (rows,)), ("int64", (rows,)), ("int32", (RUNS, _RUN_FIELDS)), ("int64", (PAGES,)), *more]
    return Feeds(*(View.of(Buffer(dtype, shape, input_index=i)) for i, (dtype, shape) in enumerate(kinds)))


def _program(rows: Rows, feeds: Feeds, outputs: Mapping[str, View]) -> Program:
    inputs = {name: view for name, view in vars(feeds).items() if view}
    return Program(inputs, list(outputs.items()), SYMBOLS, rows.body)


def _encoder_program(network: Transformer, weights: Weights) -> Program:
    stack = network.encoder
    assert stack
    if network.speech:
        samples = 2 * stack.limit * network.speech.hop + network.speech.frame
        feeds = _feeds(("float32", (samples,)), stack.limit)
    else:
        feeds = _feeds(("int32", (ROWS,)), ROWS)
    rows = Rows(weights)
    emitter = StackEmitter(rows, feeds, stack, is_decoder=False)
    data = emitter.emit()
    emitter.cache_source(rows.normalise(data, stack.last_norm) if stack.last_norm else data, network.decoder)
    # Its real result is in the cache. An entry that gave nothing would be skipped as empty.
    program = _program(rows, feeds, {"encoded": View.constant(np.ones(1, bool))})
    return replace(program, entry=Entry(ENCODER_ENTRY))


def _decoder_program(network: Transformer, weights: Weights) -> Program:
    source_runs = [("int32", (SOURCE_RUNS, _RUN_FIELDS))] if network.encoder else []
    feeds = _feeds(("int32", (ROWS,)), ROWS, ("int32", (WANTED,)), *source_runs)
    stack = network.decoder
    rows = Rows(weights)
    data = StackEmitter(rows, feeds, stack, is_decoder=True).emit()

    rows.layer = "output projection"
    assert feeds.wanted
    data = rows.compute(
        fetch(data, read(reshaped(feeds.wanted, WANTED, 1)), f.axis(1)), allocate((WANTED, stack.width))
    )
    if stack.last_norm:
        data = rows.normalise(data, stack.last_norm)
    if network.output_scale != 1:
        data = rows.compute(read(data) * network.output_scale, allocate(data.shape))
    outputs = {
        "logits": rows.linear(data, network.projection),
        "peaks": allocate((WANTED, ceildiv(network.target_size, LOGIT_BLOCK))),
        "log_sums": allocate((WANTED,)),
    }
    rows.layer = "softmax"
    rows.call(SummariseLogits(*(view.layout for view in outputs.values())), list(outputs.values()))
    return _program(rows, feeds, outputs)


def _vocabulary(vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    if not vocabulary.tokens or not size:
        return {"size": size}
    tokens = [token.replace("\0", "\ufffd").encode(errors="replace") for token in vocabulary.tokens[:size]]
    tokens += [b""] * (size - len(tokens))  # an embedding may have spare rows
    tables: dict[str, np.ndarray] = {
        "text": np.frombuffer(b"\0".join([*tokens, b""]), np.uint8),
        "starts": np.cumsum([0, *(len(token) + 1 for token in tokens[:-1])], dtype=np.int32),
        "order": np.array(sorted(range(size), key=tokens.__getitem__), np.int32),
    }
    views = {name: View.constant(table) for name, table in tables.items()}
    return {"size": size, "named": True, "unknown": vocabulary.unknown if vocabulary.unknown < size else -1, **views}


def _page_elements(network: Transformer, cpu: Cpu) -> int:
    """A page serves the decoder's own keys and values, or the encoder's."""
    layers = network.decoder.layers
    needs = [len(layers) * cached_elements(layers[0].attention.heads, cpu)]
    if network.encoder and layers[0].cross_attention:
        needs.append(len(layers) * cached_elements(layers[0].cross_attention.heads, cpu))
        needs.append(cached_elements(network.encoder.layers[0].attention.heads, cpu))
    return max(needs)


def _generation(network: Transformer, search: Search, cpu: Cpu) -> dict[str, Any]:
    """The fields of `neo_generation`."""
    fields = vars(search) | {
        "source_limit": network.encoder.limit if network.encoder else 0,
        "target_limit": network.decoder.limit,
        "page_tokens": page_tokens(cpu),
        "page_bytes": 4 * _page_elements(network, cpu),
        "source": _vocabulary(search.source, network.source_size),
        "target": _vocabulary(search.target, network.target_size),
        "speech": {"window": 0},
    }
    if network.encoder and network.speech and search.speech:
        positions = network.encoder.limit
        window = {"window": 2 * positions * network.speech.hop, "margin": network.speech.frame // 2}
        fields["speech"] = {**vars(search.speech), **window, "positions": positions}
    return fields


def lowering_of(
    network: Transformer, search: Search, rounded: Mapping[Matrix, Matrix]
) -> Callable[[Cpu], list[Program]]:
    """Gives the programs for each CPU. They share any copy that had to be made of a matrix."""
    stored = cache(Matrix.stored)
    return lambda cpu: _programs(network, search, Weights(cpu, rounded, stored))


def _programs(network: Transformer, search: Search, weights: Weights) -> list[Program]:
    main = replace(_decoder_program(network, weights), generation=_generation(network, search, weights.cpu))
    return [main, _encoder_program(network, weights)] if network.encoder else [main]
