"""T5, its version 1.1 and Flan-T5, and mT5."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from compiler.ir.transformer import MOST_POSITIONS, Attention, FeedForward, Heads, Layer, Linear, Stack, Transformer
from compiler.loaders.huggingface.generators.parts import Tables, activation, array, linear, norm


def _bias_by_distance(attention: Any, is_decoder: bool) -> np.ndarray:
    reach = attention.relative_attention_max_distance
    buckets = attention._relative_position_bucket(
        torch.arange(-reach, reach + 1), not is_decoder, attention.relative_attention_num_buckets, reach
    )
    return array(attention.relative_attention_bias.weight[buckets]).T


def _feed_forward(layer: Any, config: Any) -> FeedForward:
    dense = layer.DenseReluDense
    inner, multiplier = (linear(dense.wi_0), linear(dense.wi_1)) if config.is_gated_act else (linear(dense.wi), None)
    return FeedForward(norm(layer.layer_norm), inner, activation(config, "dense_act_fn"), linear(dense.wo), multiplier)


def _stack(stack: Any, config: Any, tables: Tables, is_decoder: bool) -> Stack:
    heads = Heads(config.num_heads, config.num_heads, config.d_kv, scale=1.0)
    bias = _bias_by_distance(stack.block[0].layer[0].SelfAttention, is_decoder)
    layers = []
    for block in stack.block:
        own = block.layer[0].SelfAttention
        attention = Attention(
            norm(block.layer[0].layer_norm), heads, linear(own.q, own.k, own.v), linear(own.o), bias=bias
        )
        cross = None
        if is_decoder:
            other = block.layer[1].EncDecAttention
            cross = Attention(
                norm(block.layer[1].layer_norm), heads, linear(other.q), linear(other.o), linear(other.k, other.v)
            )
        layers.append(Layer(attention, cross, _feed_forward(block.layer[-1], config)))
    return Stack(tables(stack.embed_tokens), tuple(layers), MOST_POSITIONS, last_norm=norm(stack.final_layer_norm))


def describe(model: Any) -> Transformer:
    config = model.config
    tables = Tables()
    encoder = _stack(model.encoder, config, tables, is_decoder=False)
    decoder = _stack(model.decoder, config, tables, is_decoder=True)
    scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
    return Transformer(encoder, decoder, Linear(tables(model.lm_head)), scale)
