"""Works out which inputs a network takes, and their shapes, from what its folder says."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compiler.errors import InputError
from compiler.ir.sizes import SizeRule, Symbol
from compiler.loaders.huggingface.networks import Built
from compiler.request.input_config import PartialSpec

_TOKENS = ("batch", "sequence")
_IMAGE_SIDE = 224  # where the folder gives none
# To export with. No two are equal, so that the export cannot take one for another.
_EXAMPLES = {"batch": 2, "images": 3, "sequence": 11, "samples": 4000, "frames": 37}


@dataclass(frozen=True)
class Inputs:
    declared: dict[str, PartialSpec]
    usual: dict[str, int]  # for each free dimension, a size that the model is known to take


def _image_size(config: Any, processor: Mapping[str, Any]) -> tuple[int, int]:
    size = getattr(config, "image_size", None) or processor.get("crop_size") or processor.get("size")
    if isinstance(size, Mapping):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    size = size or _IMAGE_SIDE
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _text(built: Built, tokenizer_inputs: Collection[str] | None) -> dict[str, PartialSpec]:
    names = ["input_ids", "attention_mask"]
    if tokenizer_inputs is None:
        names += ["token_type_ids"] if getattr(built.config, "type_vocab_size", 0) > 1 else []
    else:
        names += ["token_type_ids"] if "token_type_ids" in tokenizer_inputs else []
    return {name: PartialSpec(_TOKENS, "int64") for name in names if name in built.parameters}


def _audio(built: Built, processor: Mapping[str, Any], asked: Collection[str]) -> dict[str, PartialSpec]:
    config = built.config
    shape: tuple[int | str, ...]
    if "input_features" not in built.parameters:
        is_spectrogram = hasattr(config, "num_mel_bins")
        name, shape = "input_values", (config.max_length, config.num_mel_bins) if is_spectrogram else ("samples",)
    elif hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        name, shape = "input_features", (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        name, shape = (
            "input_features",
            ("frames", getattr(config, "feature_projection_input_dim", None) or config.num_mel_bins),
        )
    specs = {name: PartialSpec(("batch", *shape), "float32")}
    wants_mask = processor.get("return_attention_mask") or "attention_mask" in asked
    if wants_mask and "attention_mask" in built.parameters and isinstance(shape[0], str):
        specs["attention_mask"] = PartialSpec(("batch", shape[0]), "int64")
    return specs


def find_inputs(
    built: Built,
    processor: Mapping[str, Any],
    tokenizer_inputs: Collection[str] | None,
    asked: Mapping[str, PartialSpec],
) -> Inputs:
    """`processor` is the preprocessor's configuration. An optional input is taken if `asked` gives its shape."""
    declared: dict[str, PartialSpec] = {}
    usual = dict(_EXAMPLES)
    if {"input_values", "input_features"} & {*built.parameters}:
        declared |= _audio(built, processor, asked)
    elif "input_ids" in built.parameters:
        declared |= _text(built, tokenizer_inputs)
    if "pixel_values" in built.parameters:
        config = getattr(built.config, "vision_config", built.config)
        usual["height"], usual["width"] = _image_size(config, processor)
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        shape = ("images" if declared else "batch", *frames, getattr(config, "num_channels", 3), "height", "width")
        declared["pixel_values"] = PartialSpec(shape, "float32")
    for name in asked:
        if name in built.parameters and name not in declared:
            declared[name] = PartialSpec(None, asked[name].dtype or ("float32" if "values" in name else "int64"))
    if not declared:
        raise InputError(
            f"The model takes no text, image or audio. Name the inputs that it needs, with their shapes, in "
            f"--input-shape. It can take: {', '.join(built.parameters)}."
        )
    return Inputs(declared, usual)


def most_tokens(network: Any) -> int | None:
    """How many a table of positions has room for. RoBERTa's kind start counting after their padding's number."""
    for name, part in network.named_modules():
        if isinstance(part, torch.nn.Embedding) and name.endswith("embeddings.position_embeddings"):
            return part.num_embeddings - (0 if part.padding_idx is None else part.padding_idx + 1)
    return None


def token_limit(limit: int, extent: int | str) -> SizeRule:
    length = extent if isinstance(extent, int) else Symbol(0, extent).size
    return SizeRule(limit, length, False, "the model's table of positions")
