"""Runs a transformer in numpy, with any of its matrices rounded, to learn what that costs before anything is built."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from compiler.ir.transformer import (
    ACTIVATIONS,
    DECADES,
    LEAST_POWER,
    Attention,
    FeedForward,
    Linear,
    Matrix,
    Norm,
    Speech,
    Stack,
    Transformer,
    Waves,
)
from compiler.loaders.source import ScoredText

_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)  # Abramowitz and Stegun, 7.1.26
_ROWS_AT_ONCE = 4096  # of a matrix, which is widened only that far


def _erf(x: np.ndarray) -> np.ndarray:
    tail = np.polyval(np.array(_ERF_SERIES, np.float32), 1 / (1 + 0.3275911 * np.abs(x))) * np.exp(-x * x)
    return np.copysign(1 - tail, x)


def _apply(name: str, x: np.ndarray, *more: float) -> np.ndarray:
    functions: dict[str, Any] = {"erf": _erf, "sigmoid": lambda x: np.tanh(x / 2) / 2 + 0.5}
    return (functions.get(name) or getattr(np, name))(x, *more)


def _normalised(x: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return x
    x = x - x.mean(-1, keepdims=True) if norm.centre else x
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(norm.epsilon)) * norm.scale
    return x if norm.shift is None else x + norm.shift


def _waves(waves: Waves, count: int) -> tuple[np.ndarray, np.ndarray]:
    angles = np.outer(np.arange(count, dtype=np.float32) + waves.first_position, waves.frequencies)
    return np.sin(angles) * waves.amplitude, np.cos(angles) * waves.amplitude


def _rotated(heads: np.ndarray, waves: Waves) -> np.ndarray:
    sines, cosines = _waves(waves, heads.shape[1])
    first, second = np.split(heads, 2, -1)
    return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], -1)


def _attend(attention: Attention, projected: list[np.ndarray], rotary: Waves | None, causal: bool) -> np.ndarray:
    heads = attention.heads
    queries, keys, values = (part.reshape(len(part), -1, heads.depth).swapaxes(0, 1) for part in projected)
    if attention.head_norms:
        queries, keys = map(_normalised, (queries, keys), attention.head_norms)
    if rotary:
        queries, keys = _rotated(queries, rotary), _rotated(keys, rotary)
    offsets = np.arange(keys.shape[1]) - np.arange(queries.shape[1])[:, None]
    results = []
    for head in range(heads.count):
        shared = head * heads.shared // heads.count
        scores = queries[head] * np.float32(heads.scale) @ keys[shared].T
        if attention.bias is not None:
            reach = attention.bias.shape[1] // 2
            scores += attention.bias[head, offsets.clip(-reach, reach) + reach]
        if causal:
            scores[(offsets > 0) | (offsets <= -(attention.window or keys.shape[1]))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        results.append(weights @ values[shared] / weights.sum(-1, keepdims=True))
    return np.hstack(results)


class _Run:
    """The texts' rows go through each product together, and `ends` says where each text's stop."""

    def __init__(self, rounded: Mapping[Matrix, Matrix]) -> None:
        self.rounded = rounded

    def look_up(self, table: Matrix, ids: Any) -> np.ndarray:
        return self.rounded.get(table, table).values(ids)

    def linear(self, x: np.ndarray, linear: Linear) -> np.ndarray:
        matrix = self.rounded.get(linear.matrix, linear.matrix)
        starts = range(0, matrix.shape[0], _ROWS_AT_ONCE if len(matrix.parts) == 1 else matrix.shape[0])
        y = np.hstack([x @ matrix.values(slice(start, start + starts.step)).T for start in starts])
        return y if linear.bias is None else y + linear.bias

    def heard(self, speech: Speech, audio: np.ndarray, positions: int) -> np.ndarray:
        padded = np.pad(np.pad(audio, (0, 2 * positions * speech.hop - len(audio))), speech.frame // 2, "reflect")
        frames = sliding_window_view(padded, speech.frame)[: -1 : speech.hop].copy()
        power = self.linear(frames, speech.cosines) ** 2 + self.linear(frames, speech.sines) ** 2
        levels = np.log10(np.maximum(self.linear(power, speech.mel), LEAST_POWER))
        x = (np.maximum(levels, levels.max() - DECADES) + 4) / 4
        for stride, convolution in enumerate(speech.convolutions, start=1):
            x = np.pad(x, [(1, 1), (0, 0)])
            x = ACTIVATIONS["gelu"](self.linear(np.hstack([x[:-2], x[1:-1], x[2:]])[::stride], convolution), _apply)
        return x

    def embedded(self, stack: Stack, given: np.ndarray) -> np.ndarray:
        if isinstance(stack.embedding, Speech):
            x = self.heard(stack.embedding, given, stack.limit)
        else:
            x = self.look_up(stack.embedding, given) * np.float32(stack.embedding_scale)
        x[0] *= not stack.starts_from_zero
        if isinstance(stack.positions, Matrix):
            x += self.look_up(stack.positions, slice(len(x)))
        elif stack.positions:
            x += np.hstack(_waves(stack.positions, len(x)))
        return _normalised(x, stack.first_norm)

    def attention(self, part: Attention, x: np.ndarray, ends: Any, stack: Stack, sources: Any) -> np.ndarray:
        own = np.split(self.linear(x, part.projection), ends)[:-1]
        if part.source:
            others = (np.split(self.linear(source, part.source), 2, -1) for source in sources)
            return np.vstack([_attend(part, [it, *next(others)], None, causal=False) for it in own])
        borders = np.array([part.heads.count, part.heads.count + part.heads.shared]) * part.heads.depth
        return np.vstack([_attend(part, np.split(it, borders, -1), stack.rotary, sources is not None) for it in own])

    def stack(self, stack: Stack, inputs: list[np.ndarray], sources: list[np.ndarray] | None) -> list[np.ndarray]:
        """An encoder has no `sources`, and a lone decoder an empty list."""
        parts = [self.embedded(stack, given) for given in inputs]
        ends = np.cumsum(list(map(len, parts)))
        x = np.vstack(parts)
        for layer in stack.layers:
            sublayers: list[Attention | FeedForward | None] = [
                layer.attention,
                layer.cross_attention,
                layer.feed_forward,
            ]
            for part in filter(None, sublayers):
                given = _normalised(x, part.norm) if stack.pre_norm else x
                if isinstance(part, Attention):
                    hidden = self.attention(part, given, ends, stack, sources)
                else:
                    hidden = ACTIVATIONS[part.activation](self.linear(given, part.inner), _apply)
                    hidden *= self.linear(given, part.multiplier) if part.multiplier else 1
                x = _normalised(x + self.linear(hidden, part.output), None if stack.pre_norm else part.norm)
        return np.split(_normalised(x, stack.last_norm), ends)[:-1]


def simulated_logits(network: Transformer, rounded: Mapping[Matrix, Matrix], texts: list[ScoredText]) -> np.ndarray:
    """A row for each token of each target."""
    run = _Run(rounded)
    sources = run.stack(network.encoder, [text.input for text in texts], None) if network.encoder else []
    inputs = [np.array([*(text.start or text.input), *text.target[:-1]]) for text in texts]
    results = run.stack(network.decoder, inputs, sources)
    wanted = np.vstack([rows[-len(text.target) :] for rows, text in zip(results, texts, strict=True)])
    return run.linear(wanted * np.float32(network.output_scale), network.projection)
