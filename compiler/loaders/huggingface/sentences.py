"""The modules with which sentence-transformers turns an encoder's tokens into one embedding."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compiler.errors import InputError
from compiler.loaders.huggingface.folder import CONFIG, MODULES, read_json
from compiler.loaders.huggingface.networks import Network, read_weights

_EMBEDDING = "sentence_embedding"
# Older files have a flag for each way of pooling. The results are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _mean(tokens: Any, weights: Any) -> Any:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _token_at(tokens: Any, positions: Any) -> Any:
    return tokens.gather(1, positions.expand(-1, -1, tokens.shape[2]))[:, 0]


def _from_first(mask: Any) -> Any:
    """Each position, counted from 1 at the first that is not padding."""
    return torch.arange(1, mask.shape[1] + 1)[:, None] - mask.argmax(1, keepdim=True)


def _last(mask: Any) -> Any:
    return (mask * torch.arange(1, mask.shape[1] + 1)[:, None]).argmax(1, keepdim=True)


# Each takes tokens [batch, sequence, width] and a mask [batch, sequence, 1] of floats.
_POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "cls": lambda tokens, mask: _token_at(tokens, mask.argmax(1, keepdim=True)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -math.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9).sqrt(),
    "weightedmean": lambda tokens, mask: _mean(tokens, mask * _from_first(mask)),
    "lasttoken": lambda tokens, mask: _token_at(tokens * mask, _last(mask)),
}


@dataclass(frozen=True)
class Modules:
    """What a sentence-transformers folder says beside its encoder."""

    encoder: Path
    later: Sequence[tuple[str, Path]]  # each module's kind and folder
    most_tokens: int | None  # longer texts are cut
    lowercase: bool
    prompt: str  # goes before every text
    width: int | None  # longer embeddings are cut


def read_modules(root: Path) -> Modules | None:
    """None unless the folder makes sentence embeddings. A cross-encoder is an ordinary classifier."""
    listed = [
        (str(entry["type"]).rpartition(".")[2], root / entry["path"]) for entry in read_json(root / MODULES, list)
    ]
    if any(".." in folder.relative_to(root).parts for _, folder in listed if folder.is_relative_to(root)) or not all(
        folder.is_relative_to(root) for _, folder in listed
    ):
        raise InputError(f"{MODULES} names a path outside the model's folder.")
    kinds = [kind for kind, _ in listed]
    if kinds in ([], ["Transformer"]):
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _LAYERS.keys():
        raise InputError(
            f"The model's modules are {', '.join(kinds)}. Supported are a Transformer, then Pooling, and then any of "
            f"{', '.join(_LAYERS)}."
        )
    encoder = listed[0][1]
    own = read_json(encoder / "sentence_bert_config.json")
    whole = read_json(root / "config_sentence_transformers.json")
    prompt = whole.get("prompts", {}).get(whole.get("default_prompt_name")) or ""
    if prompt and not read_json(listed[1][1] / CONFIG).get("include_prompt", True):
        raise InputError("The model leaves its default prompt out of its pooling, which is not supported.")
    return Modules(
        encoder,
        listed[1:],
        own.get("max_seq_length"),
        bool(own.get("do_lower_case")),
        prompt,
        whole.get("truncate_dim"),
    )


def _dense(config: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    name = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = getattr(torch.nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    ends = {config.get(key) or _EMBEDDING for key in ("module_input_name", "module_output_name")}
    if activation is None or config.get("use_residual") or ends != {_EMBEDDING}:
        raise InputError("A Dense module is supported only as a plain layer, with one of torch.nn's activations.")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return torch.nn.Sequential(linear, activation())


def _layer_norm(config: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    layer = torch.nn.LayerNorm(config["dimension"])
    layer.load_state_dict({key.removeprefix("norm."): value for key, value in weights.items()})
    return layer


class _Normalise(torch.nn.Module):
    def forward(self, x: Any) -> Any:
        return torch.nn.functional.normalize(x, dim=-1)


_LAYERS: dict[str, Callable[[Mapping[str, Any], Mapping[str, Any]], Any]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda config, weights: _Normalise(),
    "Dropout": lambda config, weights: torch.nn.Identity(),
}


class SentenceNetwork(Network):
    def __init__(self, encoder: Network, modules: Modules) -> None:
        super().__init__(encoder.model)
        (_, pooling), *layers = modules.later
        config = read_json(pooling / CONFIG)
        if not config:
            raise InputError(f"The folder has no {pooling.name}/{CONFIG}, which says how its tokens are pooled.")
        modes = config.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if config.get(flag)] or "mean"
        self.poolings = [_POOLINGS[mode] for mode in ([modes] if isinstance(modes, str) else modes)]
        built = (_LAYERS[kind](read_json(folder / CONFIG), read_weights(folder)) for kind, folder in layers)
        self.layers = torch.nn.Sequential(*built)
        self.width = modules.width

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        tokens = self.model(**inputs)["last_hidden_state"]
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))[..., None].to(tokens.dtype)
        pooled = torch.cat([pool(tokens, mask) for pool in self.poolings], dim=-1)
        return {_EMBEDDING: self.layers(pooled)[:, : self.width]}
