"""Chooses the formats of a request and its reply from Content-Type and Accept."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from functools import lru_cache
from typing import Any

import numpy as np

from compiler.runtime import Generator
from compiler.runtime.files import read_tokenizer
from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats import (
    csv_plain,
    csv_rows,
    csv_table,
    generation,
    image_files,
    json_texts,
    json_values,
    libsvm_rows,
    numpy_files,
)
from compiler.serving.formats.arrays import fit_all
from compiler.serving.generating import Ticket
from compiler.serving.loading import Loaded
from compiler.serving.merging import Arrays
from compiler.serving.settings import Lengths
from compiler.system.text import decode
from compiler.tables.texts import TextModel

JSON, CSV, NPY, NPZ = "application/json", "text/csv", "application/x-npy", "application/x-npz"
_LIBSVM = ("text/libsvm", "text/x-libsvm")
_LINES = ("application/jsonlines", "application/jsonl", "application/x-ndjson")
_REPLIES = (JSON, CSV, NPY, NPZ, *_LINES)
_AUDIO = tuple(f"audio/{kind}" for kind in ("wav", "x-wav", "wave", "flac", "x-flac", "ogg", "mpeg", "x-audio"))
_EVENTS = "text/event-stream"
_REQUESTS = (*_REPLIES, *_LIBSVM, *image_files.KINDS, *_AUDIO)
_USUAL_REPLIES = dict.fromkeys(_LIBSVM, CSV) | dict.fromkeys((*image_files.KINDS, *_AUDIO), JSON)
GROWTH = 64  # a sparse or compressed body may unfold to this many times the limit on bodies


def _parse(header: str) -> Message:
    message = Message()
    message["content-type"] = header
    return message


def _kind(header: str) -> str:
    return header.partition(";")[0].strip().lower()


def _choose_reply(accept: str, natural: str) -> str:
    """The most specific range that matches a format gives its quality. A tie goes to the one named first."""
    ranges = {}
    for place, item in enumerate(filter(str.strip, accept.split(","))):
        try:
            ranges[_kind(item)] = float(str(_parse(item).get_param("q", "1"))), -place
        except ValueError:
            raise bad_input(f"The Accept header has a quality that is not a number: {item!r:.100}.") from None

    def rank(kind: str) -> tuple[float, int]:
        return next((ranges[key] for key in (kind, kind.split("/")[0] + "/*", "*/*") if key in ranges), (0, 0))

    best = max((natural, *_REPLIES, _EVENTS), key=rank)
    if ranges and not rank(best)[0] > 0:
        raise Refusal(406, f"Cannot reply in {accept!r:.100}. Accept may be {', '.join(_REPLIES)}.")
    return best


@lru_cache(256)
def negotiate(content_type: str, accept: str) -> tuple[str, str | None, str]:
    """The request's format and character set, and the reply's format."""
    kind = _kind(content_type) or JSON
    if kind not in _REQUESTS:
        known = ", ".join(_REQUESTS)
        raise Refusal(415, f"Cannot read the content type {kind!r:.100}. Content-Type may be {known}.")
    # Spreadsheets save CSV in several encodings, but programs write the other formats.
    charset = _parse(content_type).get_content_charset() or (None if kind == CSV else "utf-8")
    return kind, charset, _choose_reply(accept, _USUAL_REPLIES.get(kind, kind))


def _with_labels(model: Loaded, outputs: Arrays, spell: Callable[[str], str]) -> Arrays:
    """Text labels, ready to write, in place of their positions."""
    pairs = zip(outputs, model.tables.labels, strict=True)
    return [np.array(list(map(spell, names)), object)[y] if names else y for y, names in pairs]


@dataclass(slots=True)
class Exchange:
    """One request's body on its way to arrays, and its outputs on their way back."""

    body: bytes
    kind: str
    charset: str | None
    reply_kind: str
    max_body: int
    line_per_row: bool
    lengths: Lengths = field(default_factory=Lengths)
    form: str = json_values.BARE
    on_answer: Callable[[Loaded, Arrays], None] | None = None  # gets the inputs of a request that succeeded
    classes: bytes = b""  # for a header of the reply
    _inputs: Arrays | None = None
    _rows: int = 0
    _lines: int | None = None
    _texts: json_texts.Texts | None = None

    def read(self, model: Loaded) -> Arrays | json_texts.Texts | Ticket:
        if not self.body:
            raise bad_input("The request has no body.")
        if isinstance(model.model, Generator):
            return self._read_questions(model.model)
        if self.kind in _AUDIO:
            raise Refusal(415, "This model does not transcribe, so it takes no sound file.")
        if self.reply_kind == _EVENTS:
            raise Refusal(406, "This model does not generate text, so it cannot stream.")
        if self.kind == JSON:
            content = json_values.parse(self._text(), str)  # so an infinite float is a number that overflowed
            if model.framework == "HUGGINGFACE" and json_texts.holds_text(content):
                return self._read_texts(model, [content])
            self.form, values = json_values.read(content, model.inputs, model.tables)
        elif self.kind in _LINES:
            rows = json_values.parse_lines(self._text())
            if model.framework == "HUGGINGFACE" and json_texts.holds_text(rows[0]):
                return self._read_texts(model, rows)
            values = json_values.read_lines(rows, model.inputs, model.tables)
            self._lines = len(rows)
        elif self.kind in image_files.KINDS:
            values = [image_files.read(self.body, model.model.metadata)]
        elif self.kind == CSV:
            values = self._read_csv(model)
        elif self.kind in _LIBSVM:
            values = [libsvm_rows.read(self._text(), model.inputs, model.framework, GROWTH * self.max_body)]
        else:
            values = numpy_files.read(self.body, model.inputs, GROWTH * self.max_body)
        arrays = fit_all(model, values)
        self._rows = len(arrays[0]) if arrays and arrays[0].ndim else 1
        if self._lines not in (None, self._rows):
            raise bad_input(f"Each line must be one row of the model's input, which has {len(arrays[0].shape)} axes.")
        self._inputs = arrays if self.on_answer else None
        return arrays

    def _read_questions(self, model: Generator) -> Ticket:
        kinds = _AUDIO if model.takes_audio else (JSON, *_LINES)
        if self.kind not in kinds:
            raise Refusal(415, f"This model cannot read {self.kind}. Content-Type may be {', '.join(kinds)}.")
        if model.takes_audio:
            questions = [generation.read_recording(self.body, model, self.lengths)]
        else:
            contents = (
                json_values.parse_lines(self._text()) if self.kind in _LINES else [json_values.parse(self._text())]
            )
            questions = generation.read_texts(contents, model, self.lengths)
        if not questions[0].streams and self.reply_kind not in (JSON, *_LINES):
            raise Refusal(406, f'Without "stream": true, the answer is {JSON} or {_LINES[0]}, which Accept must allow.')
        return Ticket(questions, self._joined)

    def _read_texts(self, model: Loaded, contents: list[Any]) -> json_texts.Texts:
        metadata = model.model.metadata
        if "Text" not in metadata:
            raise bad_input(
                "This model takes only arrays. Text needs a folder with a tokeniser, and a model that classifies or "
                f"embeds a whole text. Its inputs are {model.model.input_names}."
            )
        if self.reply_kind not in (JSON, *_LINES):
            raise Refusal(406, f"The answer for a text is {JSON} or {_LINES[0]}, which Accept must allow.")
        model.text = model.text or TextModel(metadata, read_tokenizer(model.artifact, metadata))
        self._texts = json_texts.read(contents, model.text)
        return self._texts

    def _read_csv(self, model: Loaded) -> Arrays:
        is_plain = len(model.inputs) == 1 and not model.tables.has_categories
        rows = csv_plain.read(self.body, self.charset, model.inputs) if is_plain else None
        if rows is not None:
            return [rows]
        if csv_table.suits(model.tables):
            return csv_table.read(self._text(), model.tables)
        return [csv_rows.read(self._text(), model.inputs)]

    def write(self, model: Loaded, outputs: Arrays) -> bytes:
        if self._texts:
            return self._joined(self._texts.replies(outputs))
        names = [spec["name"] for spec in model.outputs]
        if self.reply_kind in _LINES:
            reply = json_values.write_lines(names, _with_labels(model, outputs, json.dumps), self._rows)
        elif self.reply_kind == JSON and self.kind in image_files.KINDS:  # as Neo's container answers
            reply = json_values.write(json_values.BARE, names[:1], [outputs[0].squeeze()])
        elif self.reply_kind == JSON:
            reply = json_values.write(self.form, names, _with_labels(model, outputs, json.dumps))
        elif self.reply_kind == CSV:
            reply = csv_rows.write(_with_labels(model, outputs, csv_rows.quoted), self.line_per_row)
        elif self.reply_kind == NPY and len(outputs) == 1:
            reply = numpy_files.write_one(outputs[0])
        else:
            self.reply_kind, reply = NPZ, numpy_files.write_several(names, outputs)
        self.classes = model.classes_header
        if self.on_answer and self._inputs is not None:
            self.on_answer(model, self._inputs)
        return reply

    def _joined(self, answers: list[bytes]) -> bytes:
        if self.reply_kind in _LINES:
            return b"".join(answer + b"\n" for answer in answers)
        return b"[%s]" % b",".join(answers) if self.kind in _LINES else answers[0]

    def _text(self) -> str:
        try:
            return decode(self.body, self.charset)
        except LookupError:
            raise Refusal(415, f"The character set {self.charset!r:.40} is not known.") from None
        except ValueError as error:
            name = (self.charset or "utf-8").upper()
            place = f" (at byte {error.start})" if isinstance(error, UnicodeDecodeError) else ""
            advice = "Send it as UTF-8, or name its encoding, as in Content-Type: text/csv; charset=utf-16."
            raise bad_input(f"The body is not {name} text{place}. {advice}") from None
