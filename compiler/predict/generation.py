"""Fills a column with what a generator makes of a column of text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.scorer import Output
from compiler.predict.tables import RowError
from compiler.runtime import Generator, ModelError
from compiler.runtime.failures import UnfitCellError
from compiler.tables.generated import generate_rows

_CALL_ROWS = 256
_ROW_BYTES = 1 << 15  # generous, since a batch of rows takes long, and is what a killed run loses
_COLUMNS = {
    "generated_text": ("text", pa.string()),
    "score": ("score", pa.float32()),
    "finish_reason": ("finish_reason", pa.string()),
}


class GenerationScorer:
    """A row whose text is missing or blank gets nulls."""

    def __init__(self, model: Generator, options: Mapping[str, Any], chat: bool) -> None:
        if model.takes_audio:
            raise InputError("The model takes audio, which a table cannot give it. Use `neo-compile generate --audio`.")
        try:
            model._require_text(options, chat)
        except ModelError as error:
            raise InputError(str(error)) from error
        self.options = model._with_usual_length(options)
        self.chat = chat
        self.outputs = [Output(pa.field(name, kind), (), True, None) for name, (_, kind) in _COLUMNS.items()]

    def call_rows(self) -> int:
        return _CALL_ROWS

    def row_bytes(self) -> int:
        return _ROW_BYTES

    def score(self, model: Generator, columns: Sequence[pa.Array]) -> list[pa.Array]:
        try:
            results = list(generate_rows(model, columns[0].to_pylist(), self.options, self.chat))
        except UnfitCellError as error:
            raise RowError(error.row, f"{error.problem}.") from error
        except ModelError as error:
            raise RowError(0, f"the model cannot run on {len(columns[0])} rows from here. {error}") from error
        return [
            pa.array([result and getattr(result, field) for result in results], kind)
            for field, kind in _COLUMNS.values()
        ]
