"""JSON. A reply takes the form of its request."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.runtime.failures import ModelError
from compiler.runtime.tables import TableRows, TableSchema
from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, by_name, from_numbers, names_of, only_input
from compiler.serving.formats.number_text import write_rows
from compiler.serving.merging import Arrays

BARE, NAMED, INSTANCES, INPUTS = "bare", "named", "instances", "inputs"
_SPELLED = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_MAX_RANK = 32
_WRITTEN = {"nan": "null", "inf": '"Infinity"', "-inf": '"-Infinity"', "True": "true", "False": "false"}


def parse(text: str | bytes, read_constant: Callable[[str], Any] = float, what: str = "The body") -> Any:
    try:
        return json.loads(text, parse_constant=read_constant)
    except (ValueError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise bad_input(f"{what} is not valid JSON: {why!s:.200}.") from None


def parse_lines(text: str) -> list[Any]:
    """JSON Lines. Only a line feed ends a line, since a string may hold Unicode's other separators."""
    values = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            values.append(parse(line, str, f"Line {number} of the body"))
    if not values:
        raise bad_input("The request has only blank lines.")
    return values


def read_lines(rows: list[Any], specs: Sequence[Spec], tables: TableSchema) -> Arrays:
    """Each line is one of a request's `instances`."""
    if len(specs) == 1 and len(specs[0]["shape"]) > 1:  # a lone number is then a row, and not one of a row's cells
        rows = [row if isinstance(row, list | dict) else [row] for row in rows]
    return read({INSTANCES: rows}, specs, tables)[1]


def read(content: Any, specs: Sequence[Spec], tables: TableSchema) -> tuple[str, Arrays]:
    """The request's form, and an array for each input. In `content`, Infinity must have stayed text."""
    form = BARE
    if isinstance(content, dict):
        wrapped = set(content) != set(names_of(specs))
        form = next((key for key in (INSTANCES, INPUTS) if wrapped and key in content), NAMED)
        content = content if form == NAMED else content[form]
    rows = _as_table(content, specs, tables)
    if rows is not None:
        return form, rows.arrays()
    if isinstance(content, dict):
        values = _record(content, specs)
    elif isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        values = [list(column) for column in zip(*(_record(row, specs) for row in content), strict=True)]
    else:
        only_input(specs, "a list")
        values = [content]
    return form, [_array(spec, value) for spec, value in zip(specs, values, strict=True)]


def _refuse_overflow(value: Any) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str | int) and (not isinstance(item, float) or math.isinf(item)):
                _refuse_overflow(item)
    elif isinstance(value, float):
        raise bad_input("The request has a number that is too large for float64.")


def _as_table(content: Any, specs: Sequence[Spec], tables: TableSchema) -> TableRows | None:
    """None unless it names the model's features, or may hold categories by value."""
    records = (
        content if isinstance(content, list) and content and all(isinstance(row, dict) for row in content) else None
    )
    first = records[0] if records else content
    is_wrapped = isinstance(first, dict) and len(specs) == 1 and list(first) in (["features"], names_of(specs))
    if is_wrapped and not (tables.is_named and tables.features[0].name in first):
        if not tables.has_categories or any(len(record) != 1 for record in records or ()):
            return None
        content = [next(iter(record.values())) for record in records] if records else next(iter(content.values()))
    elif not (tables.is_named if isinstance(first, dict) else tables.has_categories):
        return None
    if isinstance(content, list) and not any(isinstance(row, list | dict) for row in content):
        content = [content]  # one row may come without its first axis
    try:
        _refuse_overflow(content)
        return tables.read(content)
    except ModelError as error:
        raise bad_input(str(error)) from None
    except (ValueError, RecursionError):
        raise _uneven(specs[0]) from None


def _record(record: dict[str, Any], specs: Sequence[Spec]) -> list[Any]:
    """Its keys are the names of the inputs, or SageMaker's `features`."""
    return [record["features"]] if len(specs) == 1 and list(record) == ["features"] else by_name(record, specs)


def _array(spec: Spec, value: Any) -> np.ndarray:
    # Given text, numpy would make every element as wide as the longest. So it gets only what may be all numbers.
    try:
        plain = np.array(value, object)
    except ValueError:
        raise _uneven(spec) from None
    if plain.ndim > _MAX_RANK:
        raise _uneven(spec)
    items = plain.ravel().tolist()
    if math.inf in items or -math.inf in items:
        raise bad_input(f"Input {spec['name']!r} has a number that is too large for {spec['dtype']}.")
    if not set(map(type, items)) <= {float, int, bool}:
        items = [_number(spec, item) for item in items]
    return from_numbers(spec, items).reshape(plain.shape)


def _number(spec: Spec, item: Any) -> Any:
    if isinstance(item, list):
        raise _uneven(spec)
    if isinstance(item, (int, float)):
        return item
    if isinstance(item, dict) or item not in _SPELLED:
        raise bad_input(f"Input {spec['name']!r} has {item!r:.40}, which is not a number.")
    return _SPELLED[item]


def _uneven(spec: Spec) -> Refusal:
    return bad_input(f"Input {spec['name']!r} is not an array: its lists differ in length or depth.")


def as_lists(array: np.ndarray) -> Any:
    """JSON has no NaN or infinity, so they are spelled as a request may spell them."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    spelled = array.astype(object)
    spelled[np.isnan(array)], spelled[array == np.inf], spelled[array == -np.inf] = None, "Infinity", "-Infinity"
    return spelled.tolist()


def _template(shape: Sequence[int]) -> str:
    """Nested lists with a %s for each number."""
    return f"[{','.join([_template(shape[1:])] * shape[0])}]" if shape else "%s"


def _text(array: np.ndarray) -> str:
    rows = write_rows(_template(array.shape[1:]), ",", [np.atleast_1d(array)], _WRITTEN)
    return f"[{rows}]" if array.ndim else rows


def _object(names: Sequence[str], texts: Sequence[str]) -> str:
    return "{" + ",".join(f"{json.dumps(name)}:{text}" for name, text in zip(names, texts, strict=True)) + "}"


def _have_rows(outputs: Arrays) -> bool:
    return len({y.shape[:1] for y in outputs}) == 1 and outputs[0].ndim > 0


def _named_row(names: Sequence[str], outputs: Arrays) -> str:
    return _object([name.replace("%", "%%") for name in names], [_template(y.shape[1:]) for y in outputs])


def write_lines(names: Sequence[str], outputs: Arrays, rows: int) -> bytes:
    """A line for each of the request's rows, since a batch transform joins them by their order."""
    if _have_rows(outputs) and len(outputs[0]) == rows:
        row = _named_row(names, outputs) if outputs[1:] else _template(outputs[0].shape[1:])
        return write_rows(f"{row}\n", "", outputs, _WRITTEN).encode()
    if rows == 1:
        return write(BARE, names, outputs) + b"\n"
    raise Refusal(406, "The model does not give one row of output for each row. Send one row, or accept JSON.")


def write(form: str, names: Sequence[str], outputs: Arrays) -> bytes:
    if len(outputs) == 1 and form != NAMED:
        reply = _text(outputs[0])
    elif form == INSTANCES and _have_rows(outputs):
        reply = f"[{write_rows(_named_row(names, outputs), ',', outputs, _WRITTEN)}]"
    else:
        reply = _object(names, list(map(_text, outputs)))
    wrapper = {INSTANCES: "predictions", INPUTS: "outputs"}.get(form)
    return (_object([wrapper], [reply]) if wrapper else reply).encode()
