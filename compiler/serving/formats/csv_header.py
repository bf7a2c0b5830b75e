"""Finds a CSV body's separator and header. A first line that could be a row is one, since it awaits an answer."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from compiler.errors import InputError
from compiler.runtime.names import fold, show_names
from compiler.serving.failures import bad_input
from compiler.serving.formats.arrays import Spec
from compiler.serving.formats.csv_lines import Table
from compiler.tables.cells import is_value
from compiler.tables.layout import Layout, find_layout
from compiler.tables.names import Names
from compiler.tables.records import BLANKS, records

_USUAL_SEPARATORS = ",;\t|"
_FILLED = re.compile(f"[^\n{_USUAL_SEPARATORS}{BLANKS}]")
_SAMPLED_CHARACTERS = 64 << 10
_SAMPLED_CELLS = 200


def find_table(text: str, spec: Spec) -> Table:
    """Each line of `text` must end in a line feed alone. Most bodies show their layout in the first."""
    features = tuple(spec.get("feature_names", ()))
    filled = _FILLED.search(text)
    start = text.rfind("\n", 0, filled.start()) + 1 if filled else 0
    end = text.index("\n", start)
    separator = _separator_of_row(text[start:end], spec)
    if separator:
        return _without_header(text, text[start:end].split(separator), Layout(separator, [], False, 0), spec)

    table = below_full_header(text[: end + 1], features) if features and end < _SAMPLED_CHARACTERS else None
    if table:
        return table
    head = text[: text.find("\n", end + _SAMPLED_CHARACTERS) + 1 or len(text)]
    layout = find_layout(head, {fold(name) for name in (*features, spec["name"])})
    names = Names("", layout.names)
    takes_text = "categories" in spec or "unused_columns" in spec
    may_be_row = all(map(is_value, layout.names)) or (takes_text and not any(name in names for name in features))
    if layout.has_header and not may_be_row:
        return _below_header(layout, _wanted(layout, spec), spec.get("unused_columns", ()))
    if layout.has_header:
        layout = Layout(layout.separator, [], False, 0)
    rows = records(head.split("\n", layout.lines_before_data)[-1], layout.separator, layout.separator != " ")
    return _without_header(text, next((row.cells for row in rows if row.width), [""]), layout, spec)


def _separator_of_row(line: str, spec: Spec) -> str | None:
    """None unless the line is plainly a row."""
    for separator in _USUAL_SEPARATORS:
        cells = line.split(separator, _SAMPLED_CELLS)[:_SAMPLED_CELLS]
        if len(cells) > 1 and all(map(is_value, cells)):
            return separator
    return "," if math.prod(spec["shape"][1:]) == 1 and is_value(line) else None


def _without_header(text: str, first: Sequence[str], layout: Layout, spec: Spec) -> Table:
    row_shape = spec["shape"][1:]
    is_only_line = "\n" not in text.strip()
    features = spec.get("feature_names", ())
    if not is_only_line and features and sorted(map(str.strip, first)) == sorted(features):
        raise bad_input("The first line may be a header or a row, since the feature names are numbers. Remove it.")
    if -1 in row_shape or (is_only_line and not row_shape):  # a vector may lie on one line
        return Table(layout.separator, len(first), "the first has", layout.lines_before_data)
    return Table(layout.separator, math.prod(row_shape), "the model takes", layout.lines_before_data)


@lru_cache(64)
def below_full_header(line: str, features: tuple[str, ...]) -> Table | None:
    """None unless the line names every feature. A client sends the same header each time."""
    layout = find_layout(line, set(map(fold, features)))
    names = Names("", layout.names)
    if line.count('"') % 2 or all(map(is_value, layout.names)) or not layout.has_header:
        return None
    return _below_header(layout, features) if all(name in names for name in features) else None


def _wanted(layout: Layout, spec: Spec) -> Sequence[str]:
    """The names of the columns to read. `predict` can also take them in order, but it warns, and a reply cannot."""
    names = Names("", layout.names)
    features: Sequence[str] = spec.get("feature_names", ())
    width = math.prod(spec["shape"][1:])
    if width == 1 and spec["name"] in names and not any(name in names for name in features):
        return [spec["name"]]
    if features:
        return features
    if 0 < width <= len(layout.names) and all(f"f{i}" in names for i in range(width)):  # XGBoost's own names
        return [f"f{i}" for i in range(width)]
    raise bad_input(
        f"Line {layout.lines_before_data} holds {show_names(layout.names)}. It must be a row of numbers, since the "
        "model has no feature names to check a header against."
    )


def _below_header(layout: Layout, wanted: Sequence[str], unused: Collection[int] = ()) -> Table:
    """A feature that the model never reads may be absent. Its column is then -1."""
    names = Names(f"The header on line {layout.lines_before_data}", layout.names)
    needed = [name for position, name in enumerate(wanted) if name in names or position not in unused]
    try:
        found = dict(zip(needed, names.find(needed, "for the model"), strict=True))
    except InputError as error:
        raise bad_input(error.message) from None
    places = {name: place for place, name in enumerate(layout.names)}
    table = Table(layout.separator, len(layout.names), "the header has", layout.lines_before_data)
    table.features = [places[found[name]] if name in found else -1 for name in wanted]
    # In a column that is no feature, such as an id, a real row would have something.
    table.empty_rows = "skip" if len(found) < table.width else "refuse"
    return table
