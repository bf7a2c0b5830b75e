"""Everything that is settled before a row is scored: columns, types, and the row ranges."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from compiler.artifact.row_axis import find_row_axis, is_tabular, why_unproved
from compiler.errors import InputError
from compiler.predict import texts
from compiler.predict.csv_file import CsvOptions
from compiler.predict.generation import GenerationScorer
from compiler.predict.inputs import Listed, list_tables, open_table
from compiler.predict.kept import common_type, widest_type
from compiler.predict.mapping import Feed, Input, Kind, choose_feeds, expected_names, feeds_for, named_columns
from compiler.predict.numbers import lossless_type
from compiler.predict.places import Place
from compiler.predict.scorer import Scorer
from compiler.predict.source import Source
from compiler.predict.tables import TableReader, with_retries
from compiler.predict.tensors import leaf_type
from compiler.predict.texts import TextScorer
from compiler.runtime import Generator, Model
from compiler.runtime.loaded import WIDE_ENTRY
from compiler.runtime.names import show_names
from compiler.runtime.tables import TableSchema
from compiler.system import log
from compiler.system.locations import Location
from compiler.system.parallel import side_by_side
from compiler.tables.names import Names

_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1 << 14
_PARTS = 64  # a part is what a killed run loses, and a step of the progress shown
_MAX_PART_BATCHES = 16
_SCANS_AT_ONCE = 8  # at least, since remote ones mostly wait


@dataclass(frozen=True)
class Request:
    artifact: Location
    inputs: Sequence[Place]
    output: Place
    keep: Sequence[str]
    maps: Mapping[str, str]
    decimal: str | None
    encoding: str | None
    empty_rows: str | None
    truncate: bool = False
    parts: bool = False
    overwrite: bool = False
    chat: bool = False
    search: Mapping[str, Any] = field(default_factory=dict)  # a generator's options


@dataclass(frozen=True)
class Plan:
    """None of it depends on the number of workers, so neither do the answers, nor can a resumed run's."""

    job: str  # a digest of all that decides the result
    metadata: Mapping[str, Any]
    sources: Sequence[Source]
    scorer: Scorer | TextScorer | GenerationScorer
    schema: pa.Schema
    rows: int
    batch_rows: int
    part_rows: int

    def may_be(self, job: str) -> bool:
        """Whether an earlier release, which hashed only the ends of each table, gave this job that name."""
        return job == self.job.partition("-")[0]

    @property
    def parts(self) -> range:
        return range(_ceil(self.rows, self.part_rows))

    def rows_of(self, part: int) -> range:
        return range(part * self.part_rows, min((part + 1) * self.part_rows, self.rows))


@dataclass(frozen=True)
class _Scanned:
    table: TableReader
    feeds: Sequence[Feed]
    kept: Sequence[str]
    types: Sequence[pa.DataType]


def _ceil(count: int, step: int) -> int:
    return -(-count // step)


def _scan_columns(table: TableReader, *groups: Sequence[str]) -> dict[str, pa.DataType]:
    """Takes the arguments of `TableReader.scan`, among which may be constants."""
    features, numbers, kept = ([name for name in group if name not in table.constants] for group in groups)
    features = features or table.schema.names[:1]  # rows are counted by their cells
    types = with_retries(table.name, partial(table.scan, features, numbers, kept), attempts=table.attempts)
    for name, value in table.constants.items():
        types[name] = widest_type([lossless_type(pa.array([value], pa.string()), ".")])
    return types


class _Tables:
    """Opens and scans the request's files."""

    def __init__(self, request: Request, inputs: Sequence[Input], takes_text: bool) -> None:
        self.request = request
        self.inputs = inputs
        self.takes_text = takes_text
        self.expected = expected_names(inputs, request.maps, request.keep) | set(texts.USUAL_COLUMNS * takes_text)
        self.named = named_columns(inputs, request.maps, request.keep)
        self.feeds: list[Feed] = []

    def scan(self, listed: Listed, even_if_empty: bool = False) -> _Scanned | None:
        """The first table that gets this far chooses the feeds."""
        try:
            return self._scan(listed, even_if_empty)
        except UnicodeError as error:
            tried = self.request.encoding or "UTF-8 or Windows-1252 throughout"
            name = listed[0].name if isinstance(listed, tuple) else listed
            raise InputError(f"{name} is not text in {tried}. Give its encoding with --encoding.") from error

    @property
    def reads_text(self) -> bool:
        return any(feed.kind is Kind.TEXT for feed in self.feeds)

    def _choose_feeds(self, table: TableReader) -> list[Feed]:
        maps, keep = self.request.maps, self.request.keep
        feeds = texts.text_feeds(maps, keep, table) if self.takes_text else None
        if not self.inputs and not feeds:
            raise InputError(f"{table.name} has no column of text for the model. Name one with --map text=COLUMN.")
        return feeds or choose_feeds(self.inputs, maps, keep, table)

    def _scan(self, listed: Listed, even_if_empty: bool) -> _Scanned | None:
        options = CsvOptions(self.request.encoding, self.request.decimal, self.request.empty_rows)
        table = open_table(listed, self.expected, self.named, options)
        if not len(table.schema) or (not even_if_empty and with_retries(table.name, table.is_empty)):
            return None
        self.feeds = self.feeds or self._choose_feeds(table)
        feeds = texts.in_table(table, self.feeds) if self.reads_text else feeds_for(table, self.feeds)
        kept = Names(table.name, table.schema.names).find(self.request.keep, "for --keep")
        features = [name for feed in feeds for name in feed.columns]
        numbers = [name for feed in feeds for name in feed.numeric_columns]
        types = _scan_columns(table, features, numbers, kept)
        return _Scanned(table, feeds, kept, [types[name] for name in kept])

    def scan_all(self, threads: int) -> list[_Scanned]:
        """Files without rows count only where all are so."""
        files = list_tables(self.request.inputs, self.request.output)
        if not all(isinstance(place, Path) for place in self.request.inputs):
            threads = max(threads, _SCANS_AT_ONCE)
        for even_if_empty in (False, True):
            for index, listed in enumerate(files):
                if first := self.scan(listed, even_if_empty):
                    return [first, *filter(None, side_by_side(self.scan, files[index + 1 :], threads))]
        return []


def _refuse_doubtful_rows(tables: Sequence[TableReader]) -> None:
    """A wrong guess would move every later prediction by a row. After the last row of all, it moves none."""
    remaining = sum(table.rows for table in tables)
    for table in tables:
        if table.doubtful_row and table.doubtful_row.rows_before < remaining:
            raise InputError(
                f"{table.name}, line {table.doubtful_row.line}: the row is empty, and every column is a feature, so it "
                "may be a row of missing values. Give --empty-rows missing to score such rows, or --empty-rows skip "
                "to pass over them."
            )
        remaining -= table.rows


def _name_job(request: Request, model: Model | Generator, tables: Sequence[TableReader]) -> str:
    """Two digests. Results from before the tables' content was hashed hold only the first."""

    def digest_of(*facts: object) -> str:
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    versions = [with_retries(table.name, table.version) for table in tables]
    contents = side_by_side(lambda table: with_retries(table.name, table.digest), tables, model.threads)
    if constants := [table.constants for table in tables if table.constants]:
        contents.append(json.dumps(constants))
    search = [request.search, request.chat] if isinstance(model, Generator) else []
    first = digest_of(model.metadata, versions, request.keep, request.maps)
    return f"{first}-{digest_of(contents, request.empty_rows, *[True] * request.truncate, *search)}"


def _kept_fields(keep: Sequence[str], scanned: Sequence[_Scanned], outputs: Sequence[str]) -> list[pa.Field]:
    fields = []
    for i, name in enumerate(keep):
        is_feature = all(
            any(it.kept[i] in f.numeric_columns for f in it.feeds if f.kind is Kind.CELLS) for it in scanned
        )
        kind, title = common_type(name, {it.table.origin(it.kept[i]): it.types[i] for it in scanned}, is_feature), name
        while title in outputs or (title != name and title in keep):
            title = f"input_{title}"
        if title != name:
            log.say(f"The model has an output {name!r}, so the kept column is named {title!r}.", "warning")
        fields.append(pa.field(title, kind))
    return fields


def _sizes(rows: int, row_bytes: int, call_rows: int, most_parts: int) -> tuple[int, int]:
    """The rows of a batch and of a part. Each is a whole number of calls, so that only the last call is short."""
    calls = max(min(_BATCH_BYTES // max(row_bytes, 1), _MAX_BATCH_ROWS, _ceil(rows, _PARTS)) // call_rows, 1)
    batch = calls * call_rows
    batches = max(min(rows // (_PARTS * batch), _MAX_PART_BATCHES), _ceil(rows, most_parts * batch), 1)
    return batch, batches * batch


def _warn_of_single_rows(scorer: Scorer, reason: str) -> None:
    copies = f", as a batch of {scorer.fixed_rows} copies" if scorer.fixed_rows != 1 else ""
    log.say(f"The model's rows are not proved independent, so it runs one row at a time{copies}. {reason}", "warning")
    whole = [output.field.name for output in scorer.outputs if not output.has_rows]
    if copies and whole:
        log.say(f"Each row gets {show_names(whole)} for its whole batch of copies.", "warning")


def _column_type(kind: pa.DataType) -> np.dtype[Any]:
    """The type that pandas would give the column. Text is parsed as float64."""
    kind = leaf_type(kind)[0]
    is_plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype() if is_plain else "float64")


def _float32_flags(schema: TableSchema, scanned: Sequence[_Scanned]) -> list[bool] | None:
    """None unless the rows go to the float64 entry. Files count as one table, as they would in a data frame."""
    if not schema.has_wide_entry:
        return None
    found: dict[int, set[np.dtype[Any]]] = {feature.position: set() for feature in schema.features}
    for it in scanned:
        (feed,) = it.feeds
        columns = dict(zip(feed.positions, feed.columns, strict=True))
        for position, types in found.items():
            types.add(_column_type(it.table.schema.field(columns.get(position, feed.columns[0])).type))
    return schema.float32_flags([np.result_type(*types or [np.float64]) for types in found.values()])


def _in_float64(feeds: Sequence[Feed]) -> list[Feed]:
    return [replace(feed, input=replace(feed.input, dtype=np.dtype("float64"))) for feed in feeds]


def _wide_outputs(metadata: Mapping[str, Any]) -> list[dict[str, Any]]:
    pairs = zip(metadata["Model"]["Outputs"], metadata["Entries"][WIDE_ENTRY]["Outputs"], strict=True)
    return [declared | wide for declared, wide in pairs]


def _scan(tables: _Tables, threads: int) -> list[_Scanned]:
    scanned = tables.scan_all(threads)
    _refuse_doubtful_rows([it.table for it in scanned])
    for note in (note for it in scanned for note in it.table.notes):
        log.say(note, "warning")
    for feed in tables.feeds:
        log.say(str(feed), "warning" if feed.is_unchecked else "info")
    return scanned


def _refuse_unknown_maps(request: Request, known: Sequence[str]) -> None:
    if unknown := [name for name in request.maps if name not in known]:
        raise InputError(f"--map names {show_names(unknown)}, but the inputs are {show_names(known)}.")


def _for_generator(request: Request, model: Generator) -> tuple[GenerationScorer, list[_Scanned]]:
    _refuse_unknown_maps(request, ["text"])
    scorer = GenerationScorer(
        model, {**request.search, **({"truncation": True} if request.truncate else {})}, request.chat
    )
    return scorer, _scan(_Tables(request, [], takes_text=True), model.threads)


def _for_model(request: Request, model: Model, artifact: Path) -> tuple[Scorer | TextScorer, list[_Scanned]]:
    if request.search or request.chat:
        raise InputError("--chat, --beams, --max-new-tokens and --option are for a model that generates text.")
    signature = model.metadata["Model"]
    inputs = [Input.of(spec) for spec in signature["Inputs"]]
    if not inputs:
        raise InputError("The model has no inputs to feed from a table.")
    takes_text = "Text" in model.metadata
    known = texts.TEXT_INPUTS if takes_text and request.maps.keys() & texts.TEXT_INPUTS else model.input_names
    _refuse_unknown_maps(request, known)
    axis = find_row_axis(model.metadata)
    Scorer(signature, axis, [], None)  # it refuses an unsuitable model before any table is read
    tables = _Tables(request, inputs, takes_text)
    scanned = _scan(tables, model.threads)
    flags = _float32_flags(TableSchema(model.metadata), scanned)
    if flags is not None:
        signature = {"Inputs": signature["Inputs"], "Outputs": _wide_outputs(model.metadata)}
        scanned = [replace(it, feeds=_in_float64(it.feeds)) for it in scanned]
    if tables.reads_text:
        return TextScorer(artifact, model.metadata, request.truncate), scanned
    scorer = Scorer(signature, axis, tables.feeds if flags is None else _in_float64(tables.feeds), flags)
    if scorer.alone:
        _warn_of_single_rows(scorer, why_unproved(model.metadata) or "")
    return scorer, scanned


def make_plan(request: Request, model: Model | Generator, artifact: Path, most_parts: int) -> Plan:
    """`artifact` is the model's file on this machine."""
    scorer: Scorer | TextScorer | GenerationScorer
    if isinstance(model, Generator):
        scorer, scanned = _for_generator(request, model)
    else:
        scorer, scanned = _for_model(request, model, artifact)
    kept = _kept_fields(request.keep, scanned, [output.field.name for output in scorer.outputs])
    types, stated, may_pad = [it.type for it in kept], bool(request.decimal), not is_tabular(model.metadata)
    generates = isinstance(model, Generator)
    sources = [
        Source(it.table, it.feeds, it.kept, types, stated, may_pad, generates) for it in scanned if it.table.rows
    ]
    rows, sizes = sum(source.table.rows for source in sources), (1, 1)
    if rows:
        row_bytes = scorer.row_bytes() + max(it.table.row_bytes for it in sources)
        sizes = _sizes(rows, row_bytes, scorer.call_rows(), most_parts)
    schema = pa.schema([*kept, *(output.field for output in scorer.outputs)])
    job = _name_job(request, model, [it.table for it in scanned])
    return Plan(job, model.metadata, sources, scorer, schema, rows, *sizes)
