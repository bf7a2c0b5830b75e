"""Prepares what a generator's artifact needs to take and give text, and checks that against transformers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from compiler.ir.search import Vocabulary
from compiler.loaders.huggingface.tokenising import HARD_TEXTS, open_tokenizer, portable_tokenizer
from compiler.loaders.sample_texts import SENTENCES
from compiler.runtime import ModelError
from compiler.runtime.search_options import UNSET
from compiler.runtime.tokenising import Texts

# What transformers' clean_up_tokenization_spaces closes up.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_LONGEST_CLEAN_UP = 8
_CHAT = (
    {"role": "user", "content": " Déjà vu?\n"},
    {"role": "assistant", "content": "Oui."},
    {"role": "user", "content": "Ah"},
)


@dataclass(frozen=True)
class TextParts:
    tokenizer: Any = None  # transformers' own
    content: str | None = None  # of a tokenizer.json
    source: Vocabulary = field(default_factory=Vocabulary)
    target: Vocabulary = field(default_factory=Vocabulary)
    settings: Mapping[str, Any] = field(default_factory=lambda: {"Text": None, "HeldBack": 0})
    notes: list[str] = field(default_factory=list)


def _vocabulary(ids: Mapping[str, int], unknown: str | None) -> Vocabulary:
    tokens = [""] * (max(ids.values()) + 1)
    for token, id_ in ids.items():
        tokens[id_] = token
    return Vocabulary(tokens, ids.get(str(unknown), UNSET))


def _from_sentencepiece(tokenizer: Any) -> Any:
    """Marian's tokeniser splits text with SentencePiece, and then looks the pieces up in a vocabulary of its own."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(tokenizer.spm_source.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    portable: Any = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, proto.trainer_spec.unk_id))
    table = proto.normalizer_spec.precompiled_charsmap
    spaces = [normalizers.Replace(tokenizers.Regex(pattern), new) for pattern, new in ((r"\A +| +\z", ""), (" +", " "))]
    portable.normalizer = normalizers.Sequence([normalizers.Precompiled(table), *spaces] if table else spaces)
    portable.pre_tokenizer = pre_tokenizers.Metaspace()
    portable.decoder = decoders.Metaspace()
    portable.add_special_tokens([*tokenizer.all_special_tokens, *tokenizer.supported_language_codes])
    end = [(tokenizer.eos_token, portable.token_to_id(tokenizer.eos_token))]
    portable.post_processor = tokenizers.processors.TemplateProcessing(f"$A {tokenizer.eos_token}", special_tokens=end)
    return portable


def _cleans_up(tokenizer: Any) -> bool:
    ids = tokenizer("it is . and , a", add_special_tokens=False)["input_ids"]
    return tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _agrees(tokenizer: Any, texts: Texts, source: Vocabulary, target: Vocabulary) -> bool:
    ids_of = {token: id_ for id_, token in enumerate(source.tokens)}
    for text in (*HARD_TEXTS, *SENTENCES):
        ids = [ids_of.get(it, source.unknown) if isinstance(it, str) else it for it in texts.encode(text)]
        if ids != tokenizer(text)["input_ids"]:
            return False
        ids = [id_ for id_ in ids if id_ < len(target.tokens)]
        if texts.decode(ids, [target.tokens[id_] for id_ in ids]) != tokenizer.decode(ids, skip_special_tokens=True):
            return False
    return True


def _chat(tokenizer: Any, settings: Mapping[str, Any], content: str) -> tuple[dict[str, Any], list[str]]:
    if not tokenizer.chat_template:
        return {}, []
    tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    template = tokenizer.chat_template
    chat = {
        "Chat": {"Template": template.get("default", "") if isinstance(template, dict) else template, "Tokens": tokens}
    }
    try:
        ours = Texts({**settings, **chat}, content.encode()).encode_chat(_CHAT)
        if ours == tokenizer.apply_chat_template(list(_CHAT), add_generation_prompt=True, return_dict=False):
            return chat, []
    except (ModelError, ValueError):
        pass
    return {}, ["The chat template needs more than the artifact can give it, so the artifact takes only plain text."]


def read_text_parts(folder: Path, trusted: bool, is_speech: bool) -> TextParts:
    tokenizer = open_tokenizer(folder, trusted)
    if tokenizer is None:
        return TextParts(notes=["The folder has no tokeniser, so the artifact takes and gives only ids."])
    source = target = _vocabulary(tokenizer.get_vocab(), tokenizer.unk_token)
    settings: dict[str, Any] = {"Text": "ids", "HeldBack": 0}
    portable: Any = None
    if hasattr(tokenizer, "spm_source"):
        portable = _from_sentencepiece(tokenizer)
        target = _vocabulary(tokenizer.target_encoder, tokenizer.unk_token) if tokenizer.separate_vocabs else source
        settings |= {"Text": "pieces", "Special": list(tokenizer.all_special_tokens)}
    elif content := portable_tokenizer(tokenizer, lowercase=False):
        portable = tokenizers.Tokenizer.from_str(content)
    if portable and portable.decoder and _cleans_up(tokenizer):
        steps = [decoders.Replace(spaced, spaced.strip()) for spaced in _SPACED]
        portable.decoder = decoders.Sequence([portable.decoder, decoders.Fuse(), *steps])
        settings["HeldBack"] = _LONGEST_CLEAN_UP
    content = portable.to_str() if portable else None
    if not content or not _agrees(tokenizer, Texts(settings, content.encode()), source, target):
        note = "The tokenizers package cannot stand in for this tokeniser, so the artifact takes only ids and tokens."
        return TextParts(tokenizer, None, source, target, notes=[note])
    chat, notes = ({}, []) if is_speech else _chat(tokenizer, settings, content)
    return TextParts(tokenizer, content, source, target, settings | chat, notes)
