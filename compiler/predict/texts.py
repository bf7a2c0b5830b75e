"""Scores a column of text, for an artifact that carries its tokeniser."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.mapping import Feed, Input, Kind, spare_columns
from compiler.predict.scorer import Output
from compiler.predict.tables import RowError, TableReader
from compiler.predict.tensors import column_type, to_column
from compiler.runtime import Model, ModelError
from compiler.runtime.files import read_tokenizer
from compiler.runtime.names import show_names
from compiler.tables.names import Names
from compiler.tables.texts import TextModel, scores

TEXT_INPUTS = ("text", "text_pair")
USUAL_COLUMNS = ("text", "inputs")
_CALL_ROWS = 64
_ROW_BYTES = 1 << 12


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def text_feeds(maps: Mapping[str, str], keep: Sequence[str], table: TableReader) -> list[Feed] | None:
    """None where the table holds the model's own inputs instead."""
    names = Names(table.name, table.schema.names)
    if not maps.keys() & TEXT_INPUTS and (maps or "input_ids" in names):
        return None
    spare = [name for name in spare_columns(names, keep, {}) if _is_text(table.schema.field(name).type)]
    usual = [name for name in USUAL_COLUMNS if name in names][:1] or spare
    if "text" not in maps and len(usual) != 1:
        if not usual:
            return None
        raise InputError(f"{table.name} has the columns {show_names(usual)}. Choose one with --map text=COLUMN.")
    chosen = {"text": maps["text"] if "text" in maps else usual[0]}
    if "text_pair" in maps or "text_pair" in names:
        chosen["text_pair"] = maps.get("text_pair", "text_pair")
    inputs = (Input(name, np.dtype(object), (), (), frozenset(), {}) for name in chosen)
    feeds = [Feed(it, Kind.TEXT, (chosen[it.name],)) for it in inputs]
    return in_table(table, feeds)


def in_table(table: TableReader, feeds: Sequence[Feed]) -> list[Feed]:
    """The same feeds, in this table's spelling."""
    found = Names(table.name, table.schema.names).find([feed.columns[0] for feed in feeds], "for the text")
    for name in found:
        if not _is_text(table.schema.field(name).type):
            raise InputError(f"Column {name!r} of {table.name} holds {table.schema.field(name).type}, and not text.")
    return [Feed(feed.input, Kind.TEXT, (name,)) for feed, name in zip(feeds, found, strict=True)]


@lru_cache(1)
def _text_model(scorer: TextScorer, model: Model) -> TextModel:
    return TextModel(model.metadata, scorer.tokenizer)


class TextScorer:
    """A classifier gives each row's label and score, and then its logits."""

    def __init__(self, artifact: Path, metadata: Mapping[str, Any], truncate: bool) -> None:
        self.tokenizer = read_tokenizer(artifact, metadata)
        self.truncate = truncate
        spec = metadata["Model"]["Outputs"][0]
        shape = ("tokens", spec["shape"][-1]) if metadata["Text"]["Task"] == "features" else (spec["shape"][-1],)
        fields = (
            [pa.field("label", pa.string()), pa.field("score", pa.float32())] if "Scores" in metadata["Text"] else []
        )
        self.outputs = [Output(field, (), True, None) for field in fields]
        self.outputs.append(Output(pa.field(spec["name"], column_type(spec["dtype"], shape)), shape, True, None))

    def call_rows(self) -> int:
        return _CALL_ROWS

    def row_bytes(self) -> int:
        return _ROW_BYTES * (_CALL_ROWS if len(self.outputs[-1].shape) > 1 else 1)

    def _encode(self, model: TextModel, row: int, texts: Sequence[str]) -> Any:
        text, pair = (*texts, None)[:2]
        try:
            return model.encode(text or "", pair, self.truncate)
        except ModelError as error:
            advice = " --truncate cuts such texts short." if "up to" in str(error) else ""
            raise RowError(row, f"{str(error)[0].lower()}{str(error)[1:]}{advice}") from error

    def score(self, model: Model, columns: Sequence[pa.Array]) -> list[pa.Array]:
        text_model = _text_model(self, model)
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        encoded = [self._encode(text_model, row, texts) for row, texts in enumerate(rows)]
        try:
            results = text_model.answer(model.run, encoded)
        except ModelError as error:
            raise RowError(0, f"the model cannot run on {len(encoded)} rows from here. {error}") from error
        kind = self.outputs[-1].field.type
        if text_model.task == "features":
            return [pa.concat_arrays([to_column(tokens[None], kind, None) for tokens in results])]
        stacked = np.stack(results)
        if text_model.task == "embedding":
            return [to_column(stacked, kind, None)]
        values = scores(stacked, text_model.settings["Scores"])
        labels = pa.array(text_model.labels).take(values.argmax(1))
        return [labels, pa.array(values.max(1)), to_column(stacked, kind, None)]
