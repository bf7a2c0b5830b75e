"""CSV for a model that does not read every column as a number: some are categories, or are never read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.runtime.failures import ModelError, UnfitCellError
from compiler.runtime.frames import Column, read_column
from compiler.runtime.tables import TableSchema
from compiler.serving.failures import bad_input
from compiler.serving.formats.arrays import Spec
from compiler.serving.formats.csv_header import find_table
from compiler.serving.formats.csv_lines import blocks
from compiler.serving.formats.csv_numbers import read_blocks
from compiler.serving.formats.csv_rows import with_line_feeds
from compiler.serving.merging import Arrays
from compiler.tables.cells import category_in


def suits(tables: TableSchema) -> bool:
    return tables.has_categories or (tables.is_named and len(tables.inputs) > 1) or "unused_columns" in tables.inputs[0]


def _as_one_input(tables: TableSchema) -> tuple[Spec, list[int]]:
    """The whole table as one input, and each feature's position in it."""
    if len(tables.inputs) == 1:
        return tables.inputs[0] | {"dtype": "float64"}, [feature.position for feature in tables.features]
    names = [feature.name for feature in tables.features]
    spec = {"name": "", "dtype": "float64", "shape": [-1, len(names)], "feature_names": names, "categories": []}
    return spec, list(range(len(names)))


def read(text: str, tables: TableSchema) -> Arrays:
    spec, positions = _as_one_input(tables)
    text = with_line_feeds(text)
    table = find_table(text, spec)
    places = [table.features[position] if table.features else position for position in positions]
    parts = list(blocks(text, replace(table, features=())))
    if not parts:
        raise bad_input("The CSV has no rows.")

    columns: dict[int, Column] = {}
    for i, feature in enumerate(tables.features):
        if feature.categories and feature.categories.is_read_as_text:
            cells = read_column([cell for part in parts for cell in part.texts[places[i] :: table.width]])
            columns[i] = cells._replace(values=[category_in(cell, feature.categories) for cell in cells.values])
    numeric = [i for i in range(len(places)) if i not in columns]
    if numeric:
        chosen = [places[i] for i in numeric]
        numbers = np.concatenate(read_blocks((part.select(chosen) for part in parts), table.separator, spec))
        columns |= {i: read_column(values) for i, values in zip(numeric, numbers.T, strict=True)}
    try:
        return tables.from_columns([columns[i] for i in range(len(places))], is_named=True).arrays()
    except UnfitCellError as error:
        lines = [line for part in parts for line in part.lines]
        raise bad_input(f"Line {lines[error.row]}: {error.problem}.") from None
    except ModelError as error:
        raise bad_input(str(error)) from None
