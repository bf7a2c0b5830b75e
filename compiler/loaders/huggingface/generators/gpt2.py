"""GPT-2."""

from __future__ import annotations

from typing import Any

from compiler.ir.transformer import Attention, FeedForward, Heads, Layer, Linear, Stack, Transformer
from compiler.loaders.huggingface.generators.parts import Tables, activation, array, matrix, norm, unsupported


def _linear(module: Any) -> Linear:
    """Its weights are [inputs, outputs]."""
    return Linear(matrix(module.weight.T), array(module.bias))


def _layer(block: Any, config: Any) -> Layer:
    own = block.attn
    heads = Heads(own.num_heads, own.num_heads, own.head_dim, own.scaling)
    attention = Attention(norm(block.ln_1), heads, _linear(own.c_attn), _linear(own.c_proj))
    function = activation(config, "activation_function")
    return Layer(
        attention, None, FeedForward(norm(block.ln_2), _linear(block.mlp.c_fc), function, _linear(block.mlp.c_proj))
    )


def describe(model: Any) -> Transformer:
    config = model.config
    if config.add_cross_attention:
        raise unsupported("add_cross_attention", True)
    body = model.transformer
    tables = Tables()
    layers = tuple(_layer(block, config) for block in body.h)
    decoder = Stack(
        tables(body.wte), layers, config.n_positions, positions=matrix(body.wpe.weight), last_norm=norm(body.ln_f)
    )
    return Transformer(None, decoder, Linear(tables(model.lm_head)))
