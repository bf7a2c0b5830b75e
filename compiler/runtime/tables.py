"""Turns a table into a model's inputs: columns are found by name, and categories by value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.runtime.categories import REFUSED_CODE, Categories, is_null
from compiler.runtime.failures import ModelError, Status, UnfitCellError, unfit_input
from compiler.runtime.frames import NULL, Column, Frame, as_frame, read_column
from compiler.runtime.names import Names, as_identifier

_BATCH_ROWS = 4096  # so that a pipeline's intermediate tables stay in cache, and memory does not grow with the rows
_BATCH_CELLS = 1 << 18
_MAX_REMEMBERED_HEADERS = 64


def as_type(name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Rounding to a float type is expected; any other change of value is an error."""
    array = np.asarray(value)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    if array.dtype.kind in "fiub":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, order="C")
        if dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise ModelError(
        f"Input {name!r} takes {dtype.name}, which cannot hold these {array.dtype.name} values.", Status.BAD_INPUT
    )


def label_names(output: Mapping[str, Any]) -> list[Any] | None:
    """The classes, if this output holds positions in a list of text labels."""
    classes = output.get("classes")
    is_text = classes and any(isinstance(name, str) for name in classes)
    return classes if is_text and output["dtype"] == "int64" else None


def is_float32(dtypes: Sequence[Any]) -> bool:
    """Whether a library computes in float32 on columns of these types."""
    return bool(dtypes) and np.result_type(*set(dtypes)) in (np.float32, np.float16)


class Feature(NamedTuple):
    """A column that the model reads."""

    name: str
    input: str
    position: int  # in that input's rows
    categories: Categories | None

    def number(self, cell: Any) -> Any:
        """The cell's number or code, or REFUSED_CODE."""
        try:
            if self.categories:
                return self.categories.null_code if cell is NULL else self.categories.code(cell)
            if isinstance(cell, (float, int)):
                return cell
            number = math.nan if cell is NULL or is_null(cell) else float(cell)
            overflows = math.isinf(number) and "inf" not in str(cell).lower()
            return REFUSED_CODE if overflows else number
        except (TypeError, ValueError, OverflowError):
            return REFUSED_CODE

    def refuse_unless_infinite(self, cell: Any, row: int) -> None:
        """For a cell whose number is REFUSED_CODE, which is also minus infinity."""
        if self.categories or str(cell).lower() not in ("-inf", "-infinity"):
            why = self.categories.objection(cell) if self.categories else f"holds {cell!r:.60}, which is not a number"
            raise UnfitCellError(row, f"column {self.name!r} {why}")

    def numbers(self, column: Column) -> np.ndarray:
        values, positions = column.values, column.positions
        if positions is None:
            if not self.categories:
                return np.asarray(values)
            distinct, positions = np.unique(values, return_inverse=True)
            values = distinct.tolist()
        elif column.is_categorical and self.categories and not (self.categories.is_listed or self.categories.problem):
            return np.where(positions < 0, np.nan, positions)  # the library takes the frame's own codes too
        numbers: np.ndarray = np.array(list(map(self.number, values)) or [0.0])[positions]
        for row in np.flatnonzero(numbers == REFUSED_CODE).tolist():
            self.refuse_unless_infinite(values[positions[row]], row)
        return numbers


class TableRows:
    """A table's cells as numbers: a matrix of few rows, or else a list of columns. Either follows `schema.features`."""

    def __init__(self, schema: TableSchema, numbers: Any, dtypes: Sequence[Any], is_named: bool) -> None:
        self._schema = schema
        self._numbers = numbers
        self._flags = schema.float32_flags(dtypes)
        self.is_wide = self._flags is not None
        self.is_named = is_named

    def _batch(self, start: int, stop: int, unrounded: bool = False) -> dict[str, np.ndarray]:
        schema = self._schema
        arrays = {}
        for spec in schema.inputs:
            name = spec["name"]
            dtype = np.dtype("float64" if self.is_wide or (unrounded and "float" in spec["dtype"]) else spec["dtype"])
            width = schema.widths[name]
            rows = np.zeros((stop - start, width + len(self._flags or ())), dtype)
            rows[:, width:] = self._flags or 0
            places, positions = schema.places[name]
            if isinstance(self._numbers, np.ndarray):
                rows[:, positions] = self._numbers[start:stop, places]
            else:
                for i, place in enumerate(places):
                    part = self._numbers[place][start:stop]
                    rows[:, positions[i]] = part if dtype.kind == "f" else as_type(name, part, dtype)
            arrays[name] = rows if len(spec["shape"]) == 2 else rows.reshape(len(rows), *spec["shape"][1:])
        return arrays

    def __len__(self) -> int:
        return len(self._numbers if isinstance(self._numbers, np.ndarray) else self._numbers[0])

    def arrays(self) -> list[np.ndarray]:
        """In the shapes that the model declares, and with floats unrounded."""
        whole = self._batch(0, len(self), unrounded=True)
        return [x[:, : -len(self._flags)] if self._flags else x for x in whole.values()]

    def batches(self) -> Iterator[dict[str, np.ndarray]]:
        count = len(self)
        step = self._schema.batch_rows or max(count, 1)
        for start in range(0, max(count, 1), step):
            yield self._batch(start, min(start + step, count))


def _row_width(spec: Mapping[str, Any]) -> int:
    """0 unless the input is a batch of rows of a fixed size."""
    return int(np.prod(spec["shape"][1:])) if spec["shape"] and -1 not in spec["shape"][1:] else 0


class TableSchema:
    """What a model expects of a table, from its metadata."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.inputs = metadata["Model"]["Inputs"]
        self.widths = {spec["name"]: _row_width(spec) for spec in self.inputs}
        self.labels = list(map(label_names, metadata["Model"]["Outputs"]))
        wide = metadata.get("Entries", {}).get("float64")
        self.has_wide_entry = bool(wide)
        self._groups = wide["Inputs"][0].get("float32_groups", []) if wide else None
        self._integers_are_wide = metadata.get("Compilation", {}).get("Framework") != "LIGHTGBM"
        self.has_categories = any("categories" in spec for spec in self.inputs)
        names = self.inputs[0].get("feature_names", ()) if len(self.inputs) == 1 else ()
        self._names_are_made_up = all(name in (f"Column_{i}", f"f{i}") for i, name in enumerate(names))
        has_input_for_each_column = set(self.widths.values()) == {1} and (len(self.inputs) > 1 or self.has_categories)
        self.is_named = bool(names) or has_input_for_each_column
        is_table = self.is_named or self.has_categories or bool(wide) or any(self.labels)
        self.features = [it for spec in self.inputs for it in self._features(spec)] if is_table else []
        self.places: dict[str, tuple[list[int], list[int]]] = {name: ([], []) for name in self.widths}
        for place, feature in enumerate(self.features):
            self.places[feature.input][0].append(place)
            self.places[feature.input][1].append(feature.position)
        splits = metadata.get("Rows", {}).get("Independent") and all(it["shape"][:1] == [-1] for it in self.inputs)
        self.batch_rows = max(1, min(_BATCH_ROWS, _BATCH_CELLS // max(1, *self.widths.values(), 1))) if splits else 0
        self._found: dict[tuple[Any, ...], list[int]] = {}

    def _features(self, spec: Mapping[str, Any]) -> Iterator[Feature]:
        width = self.widths[spec["name"]]
        names = spec.get("feature_names") or ([spec["name"]] if width == 1 else list(map(str, range(width))))
        categories = {record["column"]: Categories(record) for record in spec.get("categories", ())}
        unused = set(spec.get("unused_columns", ()))
        for position, name in enumerate(names):
            if position not in unused:
                yield Feature(name, spec["name"], position, categories.get(position))

    def float32_flags(self, dtypes: Sequence[Any]) -> list[bool] | None:
        """None if features of these types go to the first entry. Otherwise, which groups of them are float32."""
        if self._groups is None:
            return None
        numeric = {it.position: dtypes[i] for i, it in enumerate(self.features) if not it.categories}
        flags = [is_float32([numeric[column] for column in group if column in numeric]) for group in self._groups]
        return None if all(flags) and is_float32(list(numeric.values())) else flags

    def is_wide(self, arrays: Mapping[str, Any]) -> bool:
        """Whether these arrays go to the float64 entry. LightGBM rounds an array of integers to float32."""
        if self._groups is None:
            return False
        ((name, value),) = arrays.items()
        array = np.asarray(value)
        is_wide = array.dtype == np.float64 or (array.dtype.kind in "iub" and self._integers_are_wide)
        return is_wide and array.shape[1:] == (self.widths[name],)

    def labelled(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [y if self.labels[i] is None else np.array(self.labels[i], object)[y] for i, y in enumerate(outputs)]

    def find(self, header: tuple[Any, ...]) -> list[int]:
        """Each feature's place among these columns. They are taken in order only if the model has no real names."""
        if header not in self._found:
            if len(self._found) >= _MAX_REMEMBERED_HEADERS:
                self._found.clear()
            self._found[header] = self._search(list(map(str, header)))
        return self._found[header]

    def _search(self, columns: list[str]) -> list[int]:
        columns = (
            list(map(as_identifier, columns)) if len(self.inputs) > 1 and set(self.widths) - set(columns) else columns
        )
        names = Names("The table", columns)
        wanted = [feature.name for feature in self.features]
        if len(self.inputs) == 1 and self._names_are_made_up and not (self.is_named and wanted[0] in names):
            (width,) = self.widths.values()
            if len(columns) != width:
                raise unfit_input(f"The table has {len(columns)} columns, but the model takes {width}, in order.")
            return [feature.position for feature in self.features]
        places = {name: place for place, name in enumerate(columns)}
        return [places[name] for name in names.find(wanted, "for the model")]

    def from_columns(self, columns: Sequence[Column], is_named: bool) -> TableRows:
        numbers = [feature.numbers(columns[i]) for i, feature in enumerate(self.features)]
        if len(set(map(len, numbers))) > 1:
            raise unfit_input("The table's columns differ in length.")
        return TableRows(self, numbers, [column.dtype for column in columns], is_named)

    def from_frame(self, frame: Frame) -> TableRows:
        places = self.find(frame.names)
        is_simple = all(spec["dtype"].startswith("float") for spec in self.inputs) and all(
            it.categories.is_listed for it in self.features if it.categories
        )
        few = frame.few_rows() if is_simple else None
        if few is None:
            return self.from_columns(list(map(frame.column, places)), is_named=True)
        rows, dtypes = few
        numbers = [[feature.number(row[places[i]]) for i, feature in enumerate(self.features)] for row in rows]
        for row, found in enumerate(numbers):
            for i, feature in enumerate(self.features) if REFUSED_CODE in found else ():
                if found[i] == REFUSED_CODE:
                    feature.refuse_unless_infinite(rows[row][places[i]], row)
        return TableRows(self, np.array(numbers, np.float64), [dtypes[place] for place in places], is_named=True)

    def from_cells(self, arrays: Mapping[str, Any]) -> TableRows | None:
        """For unnamed rows. They hold categories' values if they have any text, and otherwise their codes."""
        if not self.has_categories or all(np.asarray(x).dtype.kind in "fiub" for x in arrays.values()):
            return None
        cells = {}
        for name, value in arrays.items():
            array = value if isinstance(value, np.ndarray) else np.array(value, object)
            if array.ndim < 2 - (self.widths[name] == 1) or np.prod(array.shape[1:]) != self.widths[name]:
                takes = f"rows of {self.widths[name]}"
                raise unfit_input(f"Input {name!r} has shape {list(array.shape)}, but the model takes {takes}.")
            cells[name] = array.reshape(len(array), self.widths[name])
        columns = []
        for it in self.features:
            part = cells[it.input][:, it.position]
            columns.append(read_column(part if isinstance(arrays[it.input], np.ndarray) else part.tolist()))
        texts = [columns[i].values for i, it in enumerate(self.features) if it.categories and it.categories.has_text]
        given = [cell for values in texts for cell in values if cell is not NULL and not is_null(cell) and cell == cell]
        if any(isinstance(cell, (str, bytes)) for cell in given):
            return self.from_columns(columns, is_named=False)
        if texts and not given and any(it.categories and not it.categories.has_text for it in self.features):
            raise unfit_input("Nothing shows whether these rows hold categories or their codes. Name their columns.")
        numbers = [it._replace(categories=None).numbers(columns[i]) for i, it in enumerate(self.features)]
        return TableRows(self, numbers, [column.dtype for column in columns], is_named=False)

    def read(self, given: Any) -> TableRows | None:
        """None for plain arrays, which need no reading."""
        if not self.features:
            return None
        if isinstance(given, Mapping) and given.keys() == self.widths.keys():
            are_columns = self.is_named and all(np.ndim(given[it["name"]]) < len(it["shape"]) for it in self.inputs)
            if len(self.inputs) == 1 and hasattr(given[self.inputs[0]["name"]], "columns"):
                (given,) = given.values()
            elif not are_columns or self.features[0].name not in given:
                return self.from_cells(given)
        frame = as_frame(given)
        if frame is None:
            if isinstance(given, (list, tuple)) and len(given) == len(self.inputs) and hasattr(given[0], "shape"):
                return self.read({name: given[i] for i, name in enumerate(self.widths)})
            return self.from_cells(dict.fromkeys(self.widths, given)) if len(self.inputs) == 1 else None
        if isinstance(given, Mapping):
            names = Names("", list(map(str, given)))
            if not self.is_named or not any(feature.name in names for feature in self.features):
                takes = f"The model's inputs are {list(self.widths)}, but it was given {list(given)}."
                raise ModelError(takes, Status.BAD_CALL)
        return self.from_frame(frame)
