"""Encoders of categories. Text arrives as codes, and numbers as themselves."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.lookups import translate
from compiler.loaders.tabular.sklearn.prediction import for_classes, version_of
from compiler.loaders.tabular.table import Table


def _in_float32(values: np.ndarray) -> np.ndarray:
    """Those that it holds exactly. A library takes 0.1, once rounded, for an unknown category."""
    with np.errstate(over="ignore"):
        return np.extract((values.astype(np.float32) == values) | np.isnan(values), values)


def _categories(encoder: Stored, table: Table, strict: bool) -> list[np.ndarray]:
    """As the numbers that stand for them in the table."""
    table.require_columns(len(encoder["categories_"]))
    (given,) = table.writer.inputs.values()
    categories = []
    for column, values in enumerate(encoder["categories_"]):
        numbers = usable = table.as_numbers(column, list(values), settles_order=True)
        if strict and given.dtype == "float32" and table.origin[column] >= 0:
            usable = _in_float32(numbers)
            if np.isnan(usable).all():  # only codes can stand for them
                numbers = usable = table.as_numbers(column, list(values), by_code=True, settles_order=True)
        categories.append(numbers)
        table.expect_categories(column, usable)
        coded = table.coded(column)
        if coded and strict:
            coded.unknown = "error"
    return categories


def _codes(encoder: Stored, column: int, count: int) -> np.ndarray:
    """Infrequent categories share the last code."""
    merged = encoder.get("_default_to_infrequent_mappings") if encoder.get("_infrequent_enabled") else None
    return np.arange(count) if merged is None or merged[column] is None else np.asarray(merged[column])


def _output_type(encoder: Stored) -> Any:
    """Integers are given as the floats that the next step would make of them."""
    return "float32" if np.dtype(encoder["dtype"]) == np.float32 else "float64"


def one_hot_encoder(encoder: Stored, table: Table) -> Table:
    o, unknown = table.writer, encoder["handle_unknown"]
    categories = _categories(encoder, table, unknown == "error")
    dropped = encoder.get("_drop_idx_after_grouping", "drop_idx_")
    # Before 1.8, "warn" gives zeros, whatever its warning says.
    joins_rare = unknown == "infrequent_if_exist" or (unknown == "warn" and version_of(encoder) >= (1, 8))
    results, outputs = [], []
    for column, values in enumerate(categories):
        codes = _codes(encoder, column, len(values))
        rare = encoder.get("_infrequent_enabled") and encoder["_infrequent_indices"][column] is not None
        results.append(np.append(codes, codes.max() if rare and joins_rare else -1))
        outputs += [(column, code) for code in range(codes.max() + 1) if dropped is None or code != dropped[column]]
    coded = translate(table, categories, [result.astype(np.int32) for result in results], unknown == "error")
    columns, wanted = np.array(outputs, np.int32).T
    hot = o.cast(o.Equal(o.Gather(coded, columns.copy(), axis=1), wanted.copy()), _output_type(encoder))
    return table.derived(hot, sparse=encoder.get("sparse_output", "sparse") is True)


def ordinal_encoder(encoder: Stored, table: Table) -> Table:
    strict = encoder.get("handle_unknown", default="error") == "error"
    categories = _categories(encoder, table, strict)
    results = []
    for column, values in enumerate(categories):
        codes = np.resize(_codes(encoder, column, len(values)), len(values)).astype(np.float64)
        codes[np.isnan(values)] = encoder.get("encoded_missing_value", default=np.nan)
        results.append(np.append(codes, 0 if strict else encoder["unknown_value"]).astype(_output_type(encoder)))
    return table.derived(translate(table, categories, results, strict))


def target_encoder(encoder: Stored, table: Table) -> Table:
    o, categories, means = (
        table.writer,
        _categories(encoder, table, strict=False),
        np.atleast_1d(encoder["target_mean_"]),
    )
    per_class = [encoder["encodings_"][i : i + len(means)] for i in range(0, len(encoder["encodings_"]), len(means))]
    results = [np.vstack([np.transpose(encodings), means]) for encodings in per_class]
    encoded = translate(table, categories, results, strict=False)
    return table.derived(o.reshape(encoded, [-1, table.columns * len(means)]))


CONVERTERS = {
    **for_classes(one_hot_encoder, {"preprocessing._encoders": "OneHotEncoder"}),
    **for_classes(ordinal_encoder, {"preprocessing._encoders": "OrdinalEncoder"}),
    **for_classes(target_encoder, {"preprocessing._target_encoder": "TargetEncoder"}),
}
