"""A generator's network, as its family's loader describes it. The names follow the usual parts of a transformer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

MOST_POSITIONS = 16384  # for a network whose positions have no end of their own
LEAST_POWER = 1e-10  # of a band of the spectrogram
DECADES = 8  # below its loudest value, to which quieter ones are raised
_TANH_SCALE = math.sqrt(2 / math.pi)

# Each takes an array or a formula, and a function that applies a named function to one.
ACTIVATIONS: Mapping[str, Callable[[Any, Callable[..., Any]], Any]] = {
    "relu": lambda x, apply: apply("maximum", x, 0),
    "gelu": lambda x, apply: x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5),
    "gelu_tanh": lambda x, apply: x * apply("sigmoid", x * (x * x * (2 * _TANH_SCALE * 0.044715) + 2 * _TANH_SCALE)),
    "gelu_sigmoid": lambda x, apply: x * apply("sigmoid", x * 1.702),
    "silu": lambda x, apply: x * apply("sigmoid", x),
    "tanh": lambda x, apply: apply("tanh", x),
    "sigmoid": lambda x, apply: apply("sigmoid", x),
}


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights of [outputs, inputs], or a table with a row for each id. One that is used twice is stored once."""

    parts: tuple[np.ndarray, ...]  # to be stacked; they are the source's own arrays, which are not copied until packed
    dtype: str  # that the artifact stores; it holds the parts' values exactly
    scale: np.ndarray | None = None  # of each row, where the parts are integers
    input_scale: np.ndarray | None = None  # and of each column

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].shape[1]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def stored(self) -> np.ndarray:
        parts = [part.astype(self.dtype, copy=False) for part in self.parts]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def values(self, rows: Any) -> np.ndarray:
        """The rows that this index chooses, in float32."""
        chosen = (np.concatenate(self.parts) if self.parts[1:] else self.parts[0])[rows]
        if self.scale is None:
            return chosen.astype(np.float32, copy=False)
        values = chosen * self.scale[rows, None]
        return values if self.input_scale is None else np.multiply(values, self.input_scale, out=values)


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class Norm:
    """Layer normalisation or, without `centre`, RMS normalisation."""

    scale: np.ndarray
    shift: np.ndarray | None
    epsilon: float
    centre: bool


@dataclass(frozen=True)
class Heads:
    count: int
    shared: int  # of keys and values; each serves a group of query heads
    depth: int
    scale: float  # of the scores


@dataclass(frozen=True)
class Attention:
    norm: Norm
    heads: Heads
    projection: Linear  # gives queries, keys and values; with `source`, only the queries
    output: Linear
    source: Linear | None = None  # gives keys and values from the encoder's result
    # [heads, 2 * distance + 1], by a key's position less its query's. Beyond that distance, the ends apply.
    bias: np.ndarray | None = None
    window: int = 0  # how many of the latest positions a query sees, if not all
    head_norms: tuple[Norm, Norm] | None = None  # of each query and each key


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    inner: Linear
    activation: str
    output: Linear
    multiplier: Linear | None = None  # of a gated unit: its result multiplies the activation's


@dataclass(frozen=True)
class Layer:
    attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


@dataclass(frozen=True)
class Waves:
    """The sines and cosines of each position times these frequencies."""

    frequencies: np.ndarray
    first_position: int = 0
    amplitude: float = 1.0


@dataclass(frozen=True)
class Speech:
    """Whisper's front end: a log-mel spectrogram, and two convolutions of three frames, with strides of 1 and 2."""

    hop: int
    cosines: Linear  # these two are the Fourier transform of a frame, times its window
    sines: Linear
    mel: Linear
    convolutions: tuple[Linear, Linear]

    @property
    def frame(self) -> int:
        return self.cosines.matrix.shape[1]


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder."""

    embedding: Matrix | Speech
    layers: tuple[Layer, ...]
    limit: int  # in positions
    embedding_scale: float = 1.0
    positions: Matrix | Waves | None = None  # added to the embedding; of waves, the sines come first
    rotary: Waves | None = None  # which turns each head's first half against its second
    first_norm: Norm | None = None
    last_norm: Norm | None = None
    pre_norm: bool = True  # each norm comes before its sublayer, and not after the residual sum
    starts_from_zero: bool = False  # the first token's embedding is left out

    @property
    def width(self) -> int:
        return self.layers[0].attention.output.matrix.shape[0]


@dataclass(frozen=True)
class Transformer:
    encoder: Stack | None
    decoder: Stack
    projection: Linear  # gives the logits
    output_scale: float = 1.0  # of the projection's input

    @property
    def speech(self) -> Speech | None:
        return self.encoder.embedding if self.encoder and isinstance(self.encoder.embedding, Speech) else None

    @property
    def source_size(self) -> int:
        """How many ids an input may have."""
        embedding = (self.encoder or self.decoder).embedding
        return embedding.shape[0] if isinstance(embedding, Matrix) else 0

    @property
    def target_size(self) -> int:
        return self.projection.matrix.shape[0]

    def step_matrices(self) -> list[Matrix]:
        """Those that each new token is multiplied by."""
        layers = self.decoder.layers
        once = {it.cross_attention.source.matrix for it in layers if it.cross_attention and it.cross_attention.source}
        return [self.projection.matrix, *(matrix for it in layers for matrix in _matrices(it) if matrix not in once)]

    def named_layers(self) -> dict[str, list[Matrix]]:
        """The matrices that hold nearly all the weights. A tied embedding counts as the output projection."""
        named = {"the output projection": [self.projection.matrix]}
        for side, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            if stack is None:
                continue
            if isinstance(stack.embedding, Matrix) and [stack.embedding] not in named.values():
                named[f"the {side}'s embedding"] = [stack.embedding]
            for number, layer in enumerate(stack.layers):
                named[f"{side} layer {number}"] = list(_matrices(layer))
        return named


def _matrices(part: Any) -> Iterator[Matrix]:
    if isinstance(part, Matrix):
        yield part
    elif is_dataclass(part):
        for field in fields(part):
            yield from _matrices(getattr(part, field.name))
