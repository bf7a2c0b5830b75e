"""Prepares what an artifact needs to take text: the tokeniser, and how its results become answers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
import transformers

from compiler.artifact.metadata import Text
from compiler.artifact.signature import TensorSpec
from compiler.loaders.huggingface.sentences import Modules
from compiler.loaders.source import Reference

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
HARD_TEXTS = ("", " Two  spaces,\tand a tab.\n", "Déjà VU: naïve İstanbul, 東京 🙂", "don't e-mail 1,234.5 [SEP] </s>")
_NO_LIMIT = 1 << 20  # a tokeniser with no limit gives a huge one
_ROUNDING = 1e-4


def open_tokenizer(folder: Path, trusted: bool) -> Any:
    """None where the folder has none. transformers would make an empty one."""
    if not any(any(folder.glob(name)) for name in _VOCABULARIES):
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trusted)


def portable_tokenizer(tokenizer: Any, lowercase: bool) -> str | None:
    """As the `tokenizers` package reads it. None if that would not give what transformers does."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    portable: Any = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    portable.no_padding()
    portable.no_truncation()
    for texts in [*zip(HARD_TEXTS), HARD_TEXTS[1:3]]:
        theirs, ours = tokenizer(*texts), portable.encode(*texts)
        if (ours.ids, ours.type_ids) != (theirs["input_ids"], theirs.get("token_type_ids", ours.type_ids)):
            return None
    if lowercase:
        steps = [tokenizers.normalizers.Lowercase(), *filter(None, [portable.normalizer])]
        portable.normalizer = tokenizers.normalizers.Sequence(steps)
    return portable.to_str()


def _padding_is_exact(reference: Reference, inputs: Sequence[TensorSpec], ids: list[int], padding: int) -> bool:
    """Whether masked padding leaves a text's answer as it is. It does not where a convolution mixes the tokens."""

    def answer(extra: int) -> np.ndarray:
        rows = {"input_ids": ids + [padding] * extra, "attention_mask": [1] * len(ids) + [0] * extra}
        arrays = {spec.name: np.array([rows.get(spec.name, [0] * (len(ids) + extra))]) for spec in inputs}
        result = reference.run(arrays)[0][0]
        return result[: len(ids)] if result.ndim > 1 else result

    if "attention_mask" not in {spec.name for spec in inputs}:
        return False
    alone = answer(0)
    return all(np.abs(answer(extra) - alone).max() <= _ROUNDING * np.abs(alone).max() for extra in (1, 6))


def _scoring(config: Any) -> Literal["softmax", "sigmoid", "none"]:
    """As transformers' text-classification pipeline chooses it."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def describe_text(
    tokenizer: Any,
    config: Any,
    modules: Modules | None,
    inputs: Sequence[TensorSpec],
    first_output: tuple[str, int],
    limit: int | None,
    reference: Reference,
) -> Text | None:
    """`first_output` is its name and rank. None for a model that neither classifies nor embeds a whole text."""
    tasks = {
        ("logits", 2): "classification",
        ("sentence_embedding", 2): "embedding",
        ("last_hidden_state", 3): "features",
    }
    if first_output not in tasks or not {spec.name for spec in inputs} <= _TEXT_INPUTS:
        return None
    usual = (modules and modules.most_tokens) or tokenizer.model_max_length
    limits = [n for n in (usual, limit) if n and n < _NO_LIMIT]
    padding = tokenizer.pad_token_id
    ids = tokenizer("a short text")["input_ids"]
    text = Text(
        Task=tasks[first_output],
        MostTokens=limit,
        TruncatedLength=min(limits, default=None),
        TruncatedSide=tokenizer.truncation_side,
        Prompt=modules.prompt if modules else "",
        Padding=padding if padding is not None and _padding_is_exact(reference, inputs, ids, padding) else None,
    )
    if text["Task"] == "classification":
        text["Scores"] = _scoring(config)
    return text
