"""Turns text into a generator's tokens, and its tokens into text. `Generation.Text` in compiled.meta says how."""

from __future__ import annotations

import datetime
import importlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.runtime.failures import ModelError, Status, unfit_input

WORD_START = "\u2581"  # as SentencePiece marks it
_GLUE = re.compile(r"@@( |$)| ?\uffed ?")  # of subword-nmt, and of OpenNMT


def _package(name: str, use: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise ModelError(f"{use} needs the {package} package: pip install {package}", Status.BAD_CALL) from None


def _refuse_chat(message: str) -> None:
    raise ValueError(message)


def render_chat(chat: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]) -> str:
    """The template came with the model, so it runs in Jinja's sandbox."""
    environment = _package("jinja2.sandbox", "A chat").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
        value, ensure_ascii=ensure_ascii, **more
    )
    environment.globals["raise_exception"] = _refuse_chat
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return str(environment.from_string(chat["Template"]).render(**chat["Tokens"], **given))
    except Exception as error:  # a template may raise anything
        raise unfit_input(f"The model's chat template refuses these messages: {str(error)[:300]}") from error


class Texts:
    """With "ids", the tokeniser gives ids. With "pieces" it gives tokens to look up. With "tokens" there is none."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: bytes) -> None:
        self._settings = settings
        self._form = settings["Text"]
        self._content = tokenizer
        self._opened: Any = None

    @property
    def _tokenizer(self) -> Any:
        if self._opened is None:
            self._opened = _package("tokenizers", "Text").Tokenizer.from_buffer(self._content)
            self._content = b""
        return self._opened

    def load(self) -> bool:
        """Returns whether there can be text."""
        try:
            return self._form == "tokens" or bool(self._form and self._tokenizer)
        except ModelError:
            return False

    def encode(self, text: str, with_special_tokens: bool = True) -> list[int] | list[str]:
        if not self._form:
            raise unfit_input("The model came with no tokeniser that the artifact can use, so it takes no text.")
        if re.search("[\ud800-\udfff]", text):
            raise unfit_input("The text is not valid Unicode: it has a lone surrogate.")
        if self._form != "tokens":
            encoding = self._tokenizer.encode_batch([text], add_special_tokens=with_special_tokens)[
                0
            ]  # it frees the GIL
            return list(encoding.ids if self._form == "ids" else encoding.tokens)
        if "source" in self._settings["MarksWords"] and text.strip() and WORD_START not in text:
            raise unfit_input(
                f"The model takes SentencePiece's tokens with spaces between, such as '{WORD_START}Hel lo'."
            )
        return re.findall(r"[^ \t\r\n]+", text)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int] | list[str]:
        if "Chat" not in self._settings:
            raise unfit_input("The model has no chat template, so it takes only plain text.")
        if not all(isinstance(it, Mapping) and isinstance(it.get("content"), str) and "role" in it for it in messages):
            raise unfit_input('Each message must be like {"role": "user", "content": "some text"}.')
        return self.encode(render_chat(self._settings["Chat"], messages), with_special_tokens=False)

    def decode(self, ids: Sequence[int], tokens: Sequence[str]) -> str:
        if self._form == "ids":
            return str(self._tokenizer.decode(ids))
        if self._form == "pieces":
            return str(
                self._tokenizer.decoder.decode([it for it in tokens if it not in self._settings["Special"]])
            ).strip()
        if "target" in self._settings["MarksWords"]:
            return "".join(tokens).replace(WORD_START, " ").strip()
        return _GLUE.sub("", " ".join(tokens))

    def settled(self, text: str) -> str:
        """The part of an unfinished text that more tokens cannot change."""
        whole = text.rstrip("\ufffd")  # the last character may lack some of its bytes
        return whole[: max(len(whole) - self._settings["HeldBack"], 0)]
