"""Describes the network that a TransformerSpec's variables make."""

from __future__ import annotations

import math
from itertools import count, takewhile

import numpy as np

from compiler.errors import InputError
from compiler.ir.transformer import (
    MOST_POSITIONS,
    Attention,
    FeedForward,
    Heads,
    Layer,
    Linear,
    Matrix,
    Norm,
    Stack,
    Transformer,
    Waves,
)
from compiler.loaders.ctranslate2.variables import Variables

_ACTIVATIONS = dict(enumerate(("relu", "gelu_tanh", "silu", "gelu", "gelu_sigmoid", "tanh", "sigmoid")))
_LONGEST_WAVE = 10000


def _bias_by_distance(table: np.ndarray, reach: int, is_decoder: bool) -> np.ndarray:
    """T5's buckets: near distances have one each, and further ones share by their logarithm."""
    offsets = np.arange(-reach, reach + 1)
    buckets = len(table) if is_decoder else len(table) // 2
    exact = buckets // 2
    if not 0 < exact < reach <= MOST_POSITIONS:
        raise InputError(
            f"The CTranslate2 model's relative_attention_max_distance, {reach}, does not suit its buckets."
        )
    distances = np.maximum(-offsets, 0) if is_decoder else np.abs(offsets)
    logarithms = np.log(np.float32(np.maximum(distances, 1) / exact)) / np.log(np.float32(reach / exact))
    shared = np.minimum((exact + logarithms * (buckets - exact)).astype(int), buckets - 1)
    return table[np.where(distances < exact, distances, shared) + buckets * ((offsets > 0) & (not is_decoder))].T


class _StackReader:
    def __init__(self, variables: Variables, side: str, epsilon: float | None, source_width: int | None = None) -> None:
        self.variables = variables
        self.side = side
        self.epsilon = epsilon
        self.source_width = source_width
        table = "embeddings_0" if f"{side}/embeddings_0/weight" in variables else "embeddings"
        self.embedding = variables.matrix(f"{side}/{table}/weight", None, None)
        self.width = self.embedding.shape[1]

    def norm(self, scope: str) -> Norm:
        shift = self.variables.floats(f"{scope}/beta", self.width) if f"{scope}/beta" in self.variables else None
        usual = 1e-6 if shift is None else 1e-5
        epsilon = usual if self.epsilon is None else self.epsilon
        return Norm(self.variables.floats(f"{scope}/gamma", self.width), shift, epsilon, centre=shift is not None)

    def optional_norm(self, scope: str) -> Norm | None:
        return self.norm(scope) if f"{scope}/gamma" in self.variables else None

    def linear(self, scope: str, outputs: int | None, inputs: int | None) -> Linear:
        matrix = self.variables.matrix(f"{scope}/weight", outputs, inputs)
        has_bias = f"{scope}/bias" in self.variables
        return Linear(matrix, self.variables.floats(f"{scope}/bias", matrix.shape[0]) if has_bias else None)

    def heads(self, scope: str, output: Linear) -> Heads:
        setting = self.variables.setting
        heads = int(setting(f"{self.side}/num_heads", 8))
        shared = 1 if setting(f"{scope}/multi_query", False) else int(setting(f"{scope}/num_heads_kv", heads))
        # CTranslate2 divides the weights among the heads, and takes the stated depth only for the scale.
        joined = output.matrix.shape[1]
        stated_depth = int(setting(f"{scope}/head_dim", self.width // max(heads, 1)))
        if min(heads, shared, stated_depth, joined) < 1 or heads % shared or joined % heads:
            raise InputError(
                f"The CTranslate2 model has {heads} heads over {joined} values, with {shared} for keys, "
                "which cannot be."
            )
        return Heads(heads, shared, joined // heads, float(setting(f"{scope}/queries_scale", stated_depth**-0.5)))

    def bias(self, scope: str, heads: Heads) -> np.ndarray | None:
        if f"{scope}/relative_attention_bias" not in self.variables:
            return None
        table = self.variables.floats(f"{scope}/relative_attention_bias", None, heads.count)
        reach = int(self.variables.setting(f"{scope}/relative_attention_max_distance", 0))
        return _bias_by_distance(table, reach, self.side == "decoder")

    def self_attention(self, scope: str) -> Attention:
        output = self.linear(f"{scope}/linear_1", self.width, None)
        heads = self.heads(scope, output)
        projection = self.linear(f"{scope}/linear_0", (heads.count + 2 * heads.shared) * heads.depth, self.width)
        return Attention(self.norm(f"{scope}/layer_norm"), heads, projection, output, bias=self.bias(scope, heads))

    def cross_attention(self, scope: str) -> Attention:
        output = self.linear(f"{scope}/linear_2", self.width, None)
        heads = self.heads(scope, output)
        projection = self.linear(f"{scope}/linear_0", heads.count * heads.depth, self.width)
        source = self.linear(f"{scope}/linear_1", 2 * heads.shared * heads.depth, self.source_width)
        return Attention(self.norm(f"{scope}/layer_norm"), heads, projection, output, source)

    def feed_forward(self, scope: str) -> FeedForward:
        number = self.variables.setting(f"{self.side}/activation", 0)
        if number not in _ACTIVATIONS:
            raise InputError(f"The CTranslate2 model has activation number {number}, which is not supported.")
        inner = self.linear(f"{scope}/linear_0", None, self.width)
        size = inner.matrix.shape[0]
        is_gated = f"{scope}/linear_0_noact/weight" in self.variables
        multiplier = self.linear(f"{scope}/linear_0_noact", size, self.width) if is_gated else None
        output = self.linear(f"{scope}/linear_1", self.width, size)
        return FeedForward(self.norm(f"{scope}/layer_norm"), inner, _ACTIVATIONS[number], output, multiplier)

    def layer(self, scope: str) -> Layer:
        cross = self.cross_attention(f"{scope}/attention") if self.side == "decoder" else None
        return Layer(self.self_attention(f"{scope}/self_attention"), cross, self.feed_forward(f"{scope}/ffn"))

    def embedding_scale(self) -> float:
        """It is a flag for the root of the width, or else the factor itself."""
        older = self.variables.setting(f"{self.side}/embeddings/multiply_by_sqrt_depth", 1)
        scale = self.variables.setting(f"{self.side}/scale_embeddings", older)
        return scale if isinstance(scale, float) else math.sqrt(self.width) if scale else 1.0

    def positions(self) -> Matrix | Waves:
        name = f"{self.side}/position_encodings/encodings"
        if name in self.variables:
            return self.variables.matrix(name, None, self.width)
        half = self.width // 2
        if half < 2 or self.width % 2:
            raise InputError(f"The CTranslate2 model's width, {self.width}, does not suit sinusoidal positions.")
        step = np.log(np.float32(_LONGEST_WAVE)) / np.float32(half - 1)
        return Waves(np.exp(-step * np.arange(half, dtype=np.float32)), first_position=1)

    def stack(self) -> Stack:
        side = self.side
        scopes = (f"{side}/layer_{number}" for number in count(1))
        later = takewhile(lambda scope: f"{scope}/ffn/linear_0/weight" in self.variables, scopes)
        layers = tuple(map(self.layer, [f"{side}/layer_0", *later]))
        if len({(it.attention.heads, it.cross_attention and it.cross_attention.heads) for it in layers}) > 1:
            raise InputError(
                f"The layers of the CTranslate2 model's {side} differ in their heads, which is not supported."
            )
        positions = self.positions() if layers[0].attention.bias is None else None
        return Stack(
            self.embedding,
            layers,
            limit=positions.shape[0] if isinstance(positions, Matrix) else MOST_POSITIONS,
            embedding_scale=self.embedding_scale(),
            positions=positions,
            first_norm=self.optional_norm(f"{side}/layernorm_embedding"),
            last_norm=self.optional_norm(f"{side}/layer_norm"),
            pre_norm=bool(self.variables.setting(f"{side}/pre_norm", True)),
            starts_from_zero=bool(self.variables.setting(f"{side}/start_from_zero_embedding", False)),
        )


def describe(variables: Variables, epsilon: float | None) -> Transformer:
    encoder = _StackReader(variables, "encoder", epsilon)
    decoder = _StackReader(variables, "decoder", epsilon, encoder.width)
    projection = decoder.linear("decoder/projection", decoder.embedding.shape[0], decoder.width)
    return Transformer(
        encoder.stack(), decoder.stack(), projection, float(variables.setting("decoder/scale_outputs", 1))
    )
