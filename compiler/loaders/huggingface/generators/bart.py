"""BART and Marian."""

from __future__ import annotations

from typing import Any

from compiler.ir.transformer import Attention, FeedForward, Heads, Layer, Linear, Stack, Transformer
from compiler.loaders.huggingface.generators.parts import Tables, activation, array, linear, matrix, norm


def _attention(module: Any, layer_norm: Any, is_cross: bool) -> Attention:
    heads = Heads(module.num_heads, module.num_heads, module.head_dim, module.scaling)
    if is_cross:
        source = linear(module.k_proj, module.v_proj)
        return Attention(norm(layer_norm), heads, linear(module.q_proj), linear(module.out_proj), source)
    projection = linear(module.q_proj, module.k_proj, module.v_proj)
    return Attention(norm(layer_norm), heads, projection, linear(module.out_proj))


def layers_of(stack: Any) -> tuple[Layer, ...]:
    """Whisper's have the same parts."""
    function = activation(stack.config, "activation_function")
    return tuple(
        Layer(
            _attention(it.self_attn, it.self_attn_layer_norm, is_cross=False),
            _attention(it.encoder_attn, it.encoder_attn_layer_norm, is_cross=True)
            if hasattr(it, "encoder_attn")
            else None,
            FeedForward(norm(it.final_layer_norm), linear(it.fc1), function, linear(it.fc2)),
        )
        for it in stack.layers
    )


def _stack(stack: Any, tables: Tables) -> Stack:
    config = stack.config
    positions = stack.embed_positions.weight[getattr(stack.embed_positions, "offset", 0) :]
    return Stack(
        tables(stack.embed_tokens),
        layers_of(stack),
        limit=len(positions),
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        positions=matrix(positions),
        first_norm=norm(stack.layernorm_embedding) if hasattr(stack, "layernorm_embedding") else None,
        pre_norm=False,
    )


def describe(model: Any) -> Transformer:
    tables = Tables()
    encoder, decoder = (_stack(stack, tables) for stack in (model.model.encoder, model.model.decoder))
    return Transformer(encoder, decoder, Linear(tables(model.lm_head), array(model.final_logits_bias[0])))
