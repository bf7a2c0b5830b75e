"""Decides which columns feed each of the model's inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa

from compiler.artifact.row_axis import dimensions
from compiler.artifact.signature import show_shape
from compiler.errors import InputError
from compiler.predict.numbers import holds_numbers
from compiler.predict.tables import TableReader
from compiler.predict.tensors import is_list, leaf_type
from compiler.runtime.categories import Categories
from compiler.runtime.names import as_identifier, fold, show_names
from compiler.tables.names import Names

_DERIVED = re.compile(r"(length|mask)\((.+)\)")
_DESCRIBING_NAME = re.compile(r"((?P<prefix>.+)_)?(lens?|lengths?|(?P<mask>masks?))")
_USUAL_PREFIXES = {  # a "padding_mask" is often the other way round, and a "petal_length" is a feature
    "length": (None, "seq", "sequence", "input", "src", "valid"),
    "mask": (None, "attention", "attn", "input"),
}
_NUMBERED = re.compile(r"(\D*)(\d+)")
_FRAME_INDEX = re.compile(r"|__index_level_\d+__|Unnamed: \d+")


class Kind(Enum):
    CELLS = "cells"  # a column for each element
    LIST = "list"
    LENGTH = "length"
    MASK = "mask"
    TEXT = "text"


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]  # of one row
    features: tuple[str, ...]
    unused: frozenset[int]  # the positions in a row that the model never reads
    categories: Mapping[int, Categories]

    @staticmethod
    def of(spec: Mapping[str, Any]) -> Input:
        shape, features = tuple(dimensions(spec)[1:]), tuple(spec.get("feature_names", ()))
        categories = {record["column"]: Categories(record) for record in spec.get("categories", ())}
        unused = frozenset(spec.get("unused_columns", ()))
        return Input(spec["name"], np.dtype(spec["dtype"]), shape, features, unused, categories)

    def takes_numbers_at(self, position: int) -> bool:
        return position not in self.unused and not (
            position in self.categories and self.categories[position].is_read_as_text
        )

    @property
    def width(self) -> int | None:
        return None if any(isinstance(n, str) for n in self.shape) else math.prod(map(int, self.shape))

    def takes(self, count: int) -> bool:
        """A config may have given a model with feature names more columns, which it ignores."""
        if self.width is None:
            return len(self.shape) == 1 and count > 0
        return count == self.width or 0 < count == len(self.features)


@dataclass(frozen=True)
class Feed:
    input: Input
    kind: Kind
    columns: tuple[str, ...] = ()
    source: str = ""  # the input that a length or a mask describes
    by_position: bool = False
    positions: tuple[int, ...] = ()  # of each column in a row, for cells

    @property
    def numeric_columns(self) -> list[str]:
        if self.kind is not Kind.CELLS:
            return [] if self.kind is Kind.TEXT else list(self.columns)
        return [name for name, at in zip(self.columns, self.positions, strict=True) if self.input.takes_numbers_at(at)]

    @property
    def is_unchecked(self) -> bool:
        return self.by_position and len(self.columns) > 1

    def __str__(self) -> str:
        if self.source:
            return f"Input {self.input.name!r} takes the {self.kind.value} of {self.source!r}"
        padded = f", padded to {show_shape(self.input.shape)}" if self.kind is Kind.LIST and self.input.width else ""
        order = ". The model has no feature names, so check their order." * self.is_unchecked
        return f"Input {self.input.name!r} takes {show_names(self.columns)}{padded}{order}"


def named_columns(inputs: Sequence[Input], maps: Mapping[str, str], keep: Sequence[str]) -> set[str]:
    """Those that the model or the command asks for. The name of a lone input, such as x, may be mere chance."""
    mapped = [name for text in maps.values() for name in (text, *text.split(","))]
    own = [it.name for it in inputs] if len(inputs) > 1 else []
    return set(map(fold, [*keep, *mapped, *own, *(name for it in inputs for name in it.features)]))


def expected_names(inputs: Sequence[Input], maps: Mapping[str, str], keep: Sequence[str]) -> set[str]:
    return named_columns(inputs, maps, keep) | {fold(it.name) for it in inputs}


def _from_columns(target: Input, chosen: Mapping[int, str], table: TableReader) -> Feed:
    """`chosen` has the column for each position in a row."""
    columns = list(chosen.values())
    types = [table.schema.field(name).type for name in columns]
    are_features = bool(target.features) and chosen.keys() >= set(range(len(target.features))) - target.unused
    is_feature = are_features and fold(columns[0]) in map(fold, target.features)
    listed = len(columns) == 1 and (is_list(types[0]) or (table.untyped and target.width != 1 and not is_feature))
    for (position, name), kind in zip(chosen.items(), types, strict=True):
        if (listed or position not in target.unused) and not holds_numbers(leaf_type(kind)[0] if listed else kind):
            raise InputError(f"Column {name!r} of {table.name} holds {kind}, but input {target.name!r} takes numbers.")
    if listed:
        depth = leaf_type(types[0])[1]
        if isinstance(tensor := types[0], pa.FixedShapeTensorType):  # it is stored flat
            plain = tensor.permutation is None or list(tensor.permutation) == sorted(tensor.permutation)
            if not plain or (len(tensor.shape) > 1 and len(target.shape) > 1 and tuple(tensor.shape) != target.shape):
                raise InputError(
                    f"Column {columns[0]!r} of {table.name} holds {tensor}, but input {target.name!r} takes rows of "
                    f"the shape {show_shape(target.shape)}, with no permutation."
                )
        if (depth > 1 and depth != len(target.shape)) or (len(target.shape) > 1 and depth <= 1 and not target.width):
            raise InputError(
                f"Column {columns[0]!r} of {table.name} holds {types[0]}, but a row of input {target.name!r} has the "
                f"shape {show_shape(target.shape)}. Nest the lists once for each dimension."
            )
    elif not target.takes(len(columns)) and not is_feature:
        raise InputError(
            f"A row of input {target.name!r} has the shape {show_shape(target.shape)}, which the scalar "
            f"{'column' if len(columns) == 1 else 'columns'} {show_names(columns)} of {table.name} cannot fill."
        )
    return Feed(target, Kind.LIST if listed else Kind.CELLS, tuple(columns), positions=tuple(chosen))


def _present(target: Input, names: Names, wanted: Mapping[int, str]) -> dict[int, str]:
    """In the table's spelling. A column that the model never reads may be absent."""
    needed = {at: name for at, name in wanted.items() if at not in target.unused or name in names or len(wanted) == 1}
    return dict(zip(needed, names.find(list(needed.values()), f"for input {target.name!r}"), strict=True))


def _named_columns(target: Input, names: Names, mapped: str | None) -> dict[int, str] | None:
    purpose = f"for input {target.name!r}"
    if mapped is not None:
        return dict(enumerate(names.find([mapped] if mapped in names else mapped.split(","), purpose)))
    found = sum(name in names for name in target.features)
    if target.name in names and (not found or found < len(target.features)):
        return {0: names.find([target.name], purpose)[0]}
    renamed = [name for name in names.columns if as_identifier(name) == target.name] if target.width == 1 else []
    if len(renamed) == 1:
        return {0: renamed[0]}
    made_up = all(name in (f"Column_{i}", f"f{i}") for i, name in enumerate(target.features))  # by the library
    if not (found or made_up) and names.columns == [str(i + 1) for i in range(len(names.columns))]:
        raise InputError(
            f"{names.table} lacks the columns {show_names(target.features)} {purpose}, since it has no header. "
            f"Add one, or give the columns' numbers in that order: --map {target.name}=1,2,..."
        )
    return _present(target, names, dict(enumerate(target.features))) if found or not made_up else None


def _describing(name: str) -> re.Match[str] | None:
    """Whether the name, in snake case or camel case, is that of a length or a mask."""
    return _DESCRIBING_NAME.fullmatch(fold(re.sub(r"(?<=[a-z])(?=[A-Z])|:\d+$", "_", name)).strip("_"))


def _derived_by_name(target: Input, lists: Sequence[Input]) -> Feed | None:
    if not (match := _describing(target.name)):
        return None
    prefix, kind = match["prefix"], Kind.MASK if match["mask"] else Kind.LENGTH
    fitting = [it for it in lists if (_masks(target, it) if kind is Kind.MASK else target.width == 1)]
    named = [it for it in fitting if prefix and f"{fold(it.name)}_".startswith(f"{prefix}_")]
    if not named and prefix not in _USUAL_PREFIXES[kind.value]:
        return None
    # Lists of one shape, such as token ids and token types, are taken to be steps of one sequence.
    sources = named or fitting
    return Feed(target, kind, source=sources[0].name) if len({it.shape[0] for it in sources}) == 1 else None


def _refuse_if_stored(guessed: Feed, spare: Sequence[str], table: TableReader) -> None:
    """A column such as `mask` may mark padding that the lists already have, which a derived mask would count."""
    name, kind, source = guessed.input.name, guessed.kind, guessed.source
    for column in spare:
        match = _describing(column)
        if match and bool(match["mask"]) == (kind is Kind.MASK) and match["prefix"] in _USUAL_PREFIXES[kind.value]:
            raise InputError(
                f"Input {name!r} could take the column {column!r} of {table.name}, or the {kind.value} of "
                f"{source!r}. Choose with --map {name}={column} or --map '{name}={kind.value}({source})'."
            )


def _masks(mask: Input, source: Input) -> bool:
    steps = mask.shape[:1]
    same = steps == source.shape[:1] or all(isinstance(n, str) for n in (*steps, source.shape[0]))
    return bool(steps) and same and all(n == 1 for n in mask.shape[1:])


def _derived_by_option(target: Input, text: str, lists: Sequence[Feed]) -> Feed:
    word, _, name = text[:-1].partition("(")
    source = next((it.input for it in lists if fold(name) in map(fold, (it.input.name, *it.columns))), None)
    if source is None:
        raise InputError(f"--map {target.name}={text}: no input takes a list column {name!r}.")
    if not (target.width == 1 if word == "length" else _masks(target, source)):
        raise InputError(f"--map {target.name}={text}: a row of that input has the shape {show_shape(target.shape)}.")
    return Feed(target, Kind(word), source=source.name)


def _by_position(target: Input, spare: list[str], table: TableReader) -> list[str]:
    advice = f"Give --keep for the columns that are not features, or name the features: --map {target.name}=A,B,..."
    listed = len(spare) == 1 and is_list(table.schema.field(spare[0]).type)
    if not listed and not (target.takes(len(spare)) and target.width):
        raise InputError(
            f"{table.name} has no column {target.name!r}, and the model has no feature names. A row of that input has "
            f"the shape {show_shape(target.shape)}, but {len(spare)} columns are left: {show_names(spare)}. {advice}"
        )
    numbered = [match for name in spare if (match := _NUMBERED.fullmatch(fold(name)))]
    order = [int(match[2]) for match in numbered]
    if len(numbered) < len(spare) or len({match[1] for match in numbered}) > 1 or order == sorted(order):
        return spare
    if numbered[0][1] == "f" and sorted(order) == list(range(len(spare))):  # XGBoost's own names for them
        return [name for _, name in sorted(zip(order, spare, strict=True))]
    raise InputError(
        f"The model has no feature names, and the numbered columns of {table.name} are out of order: "
        f"{show_names(spare)}. Give their order with --map {target.name}=A,B,..."
    )


def spare_columns(names: Names, keep: Sequence[str], feeds: Mapping[str, Feed]) -> list[str]:
    taken = {*names.find(keep, "for --keep"), *(name for feed in feeds.values() for name in feed.columns)}
    return [name for name in names.columns if name not in taken and not _FRAME_INDEX.fullmatch(name)]


def choose_feeds(
    inputs: Sequence[Input], maps: Mapping[str, str], keep: Sequence[str], table: TableReader
) -> list[Feed]:
    """From the first table. The others follow it by name, so their columns may come in any order."""
    names, feeds = Names(table.name, table.schema.names), {}
    derived = {name: text for name, text in maps.items() if _DERIVED.fullmatch(text) and text not in names}
    for target in (it for it in inputs if it.name not in derived):
        if columns := _named_columns(target, names, maps.get(target.name)):
            feeds[target.name] = _from_columns(target, columns, table)

    main = [it for it in inputs if it.name not in derived and (len(inputs) == 1 or not _describing(it.name))]
    if len(unfed := [it for it in main if it.name not in feeds]) == 1:
        spare = spare_columns(names, keep, feeds)
        if len(main) == 1 or 1 < len(spare) == unfed[0].width:  # one stray column proves nothing
            feed = _from_columns(unfed[0], dict(enumerate(_by_position(unfed[0], names.find(spare, ""), table))), table)
            feeds[unfed[0].name] = replace(feed, by_position=True)

    lists = [feed for feed in feeds.values() if feed.kind is Kind.LIST and feed.input.shape]
    for target in (it for it in inputs if it.name not in feeds):
        if target.name in derived:
            feeds[target.name] = _derived_by_option(target, derived[target.name], lists)
        elif guessed := _derived_by_name(target, [it.input for it in lists]):
            _refuse_if_stored(guessed, spare_columns(names, keep, feeds), table)
            feeds[target.name] = guessed
        else:
            raise InputError(
                f"{table.name} has no column for input {target.name!r}; it has {show_names(names.columns)}. "
                f"Choose with --map {target.name}=COLUMN, or length(COLUMN) or mask(COLUMN) of a list."
            )
    return [feeds[it.name] for it in inputs]


def feeds_for(table: TableReader, feeds: Sequence[Feed]) -> list[Feed]:
    """The same feeds, in this table's spelling."""
    names, found = Names(table.name, table.schema.names), []
    for feed in feeds:
        if feed.columns:
            columns = _present(feed.input, names, dict(zip(feed.positions, feed.columns, strict=True)))
            if (own := _from_columns(feed.input, columns, table)).kind is not feed.kind and not table.untyped:
                raise InputError(
                    f"Column {feed.columns[0]!r} holds lists in only one of {table.name} and the first file."
                )
            feed = replace(own, kind=feed.kind)
        found.append(feed)
    return found
