"""Llama, and those built like it: SmolLM2, Mistral, and Qwen 2 and 3."""

from __future__ import annotations

from typing import Any

from compiler.ir.transformer import Attention, FeedForward, Heads, Layer, Linear, Stack, Transformer, Waves
from compiler.loaders.huggingface.generators.parts import Tables, activation, array, linear, norm, unsupported

_FIXED_FREQUENCIES = ("default", "linear", "llama3", "yarn")  # the others change theirs with the length


def _layer(block: Any, config: Any) -> Layer:
    own, mlp = block.self_attn, block.mlp
    window = config.sliding_window if config.model_type == "mistral" else getattr(own, "sliding_window", None)
    attention = Attention(
        norm(block.input_layernorm),
        Heads(config.num_attention_heads, config.num_key_value_heads, own.head_dim, own.scaling),
        linear(own.q_proj, own.k_proj, own.v_proj),
        linear(own.o_proj),
        window=window or 0,
        head_norms=(norm(own.q_norm), norm(own.k_norm)) if hasattr(own, "q_norm") else None,
    )
    feed_forward = FeedForward(
        norm(block.post_attention_layernorm),
        linear(mlp.gate_proj),
        activation(config, "hidden_act"),
        linear(mlp.down_proj),
        multiplier=linear(mlp.up_proj),
    )
    return Layer(attention, None, feed_forward)


def describe(model: Any) -> Transformer:
    config = model.config
    body = model.model
    rotary = body.rotary_emb
    if rotary.rope_type not in _FIXED_FREQUENCIES:
        raise unsupported("rope_type", rotary.rope_type)
    layers = tuple(_layer(block, config) for block in body.layers)
    if 2 * len(rotary.inv_freq) != layers[0].attention.heads.depth:
        raise unsupported("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor"))
    tables = Tables()
    waves = Waves(array(rotary.inv_freq), amplitude=float(rotary.attention_scaling))
    decoder = Stack(
        tables(body.embed_tokens), layers, config.max_position_embeddings, rotary=waves, last_norm=norm(body.norm)
    )
    return Transformer(None, decoder, Linear(tables(model.lm_head)))
