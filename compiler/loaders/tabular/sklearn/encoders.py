"""Encoders of numeric categories."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import for_classes, version_of
from compiler.loaders.tabular.table import Table


def _categories(encoder: Stored, table: Table) -> list[np.ndarray]:
    if any(isinstance(value, str | bytes) for values in encoder["categories_"] for value in values):
        raise InputError(
            "its categories are text. Inputs are numbers: encode text before the model, and fit it on that."
        )
    categories = [np.array(values, np.float64) for values in encoder["categories_"]]
    table.require_columns(len(categories))
    for column, values in enumerate(categories):
        if (lost := values[(values.astype(table.dtype) != values) & ~np.isnan(values)]).size:
            advice = f'{{"data": {{"shape": [1, {table.rows.columns}], "dtype": "float64"}}}}'
            raise InputError(f"{table.dtype} cannot hold its category {lost[0]}. Ask for float64 input: {advice}.")
        table.expect_categories(column, values)
    return categories


def _translate(table: Table, categories: Sequence[np.ndarray], results: Sequence[np.ndarray], strict: bool) -> Wire:
    """Each column has a result for each category, then one for anything else, which fails the run if `strict`."""
    o, longest = table.writer, max(map(len, categories))
    keys = np.stack([np.pad(values, (0, longest - len(values)), "edge") for values in categories]).astype(table.dtype)
    x = o.Unsqueeze(table.wire, [2])
    found = o.Or(o.Equal(x, keys), o.And(o.IsNaN(x), np.isnan(keys))) if np.isnan(keys).any() else o.Equal(x, keys)
    counts = np.array(list(map(len, categories)), np.int32)
    position = o.ReduceMin(o.Where(found, np.arange(longest, dtype=np.int32), counts[:, None]), [2], keepdims=0)
    position = o.require(position, o.Less(position, counts)) if strict else position
    return o.Gather(np.concatenate(results), o.Add(position, (np.cumsum(counts + 1) - counts - 1).astype(np.int32)))


def _codes(encoder: Stored, column: int, count: int) -> np.ndarray:
    """Infrequent categories share the last code."""
    merged = encoder.get("_default_to_infrequent_mappings") if encoder.get("_infrequent_enabled") else None
    return np.arange(count) if merged is None or merged[column] is None else np.asarray(merged[column])


def _output_type(encoder: Stored) -> Any:
    """Integers are given as the floats that the next step would make of them."""
    return "float32" if np.dtype(encoder["dtype"]) == np.float32 else "float64"


def one_hot_encoder(encoder: Stored, table: Table) -> Table:
    o, categories, unknown = table.writer, _categories(encoder, table), encoder["handle_unknown"]
    dropped = encoder.get("_drop_idx_after_grouping", "drop_idx_")
    # Before 1.8, "warn" gives zeros, whatever its warning says.
    joins_rare = unknown == "infrequent_if_exist" or (unknown == "warn" and version_of(encoder) >= (1, 8))
    results, outputs = [], []
    for column, values in enumerate(categories):
        codes = _codes(encoder, column, len(values))
        rare = encoder.get("_infrequent_enabled") and encoder["_infrequent_indices"][column] is not None
        results.append(np.append(codes, codes.max() if rare and joins_rare else -1))
        outputs += [(column, code) for code in range(codes.max() + 1) if dropped is None or code != dropped[column]]
    coded = _translate(table, categories, [result.astype(np.int32) for result in results], unknown == "error")
    columns, wanted = np.array(outputs, np.int32).T
    hot = o.cast(o.Equal(o.Gather(coded, columns.copy(), axis=1), wanted.copy()), _output_type(encoder))
    return table.derived(hot, sparse=encoder.get("sparse_output", "sparse") is True)


def ordinal_encoder(encoder: Stored, table: Table) -> Table:
    categories, results = _categories(encoder, table), []
    strict = encoder.get("handle_unknown", default="error") == "error"
    for column, values in enumerate(categories):
        codes = np.resize(_codes(encoder, column, len(values)), len(values)).astype(np.float64)
        codes[np.isnan(values)] = encoder.get("encoded_missing_value", default=np.nan)
        results.append(np.append(codes, 0 if strict else encoder["unknown_value"]).astype(_output_type(encoder)))
    return table.derived(_translate(table, categories, results, strict))


def target_encoder(encoder: Stored, table: Table) -> Table:
    o, categories, means = table.writer, _categories(encoder, table), np.atleast_1d(encoder["target_mean_"])
    per_class = [encoder["encodings_"][i : i + len(means)] for i in range(0, len(encoder["encodings_"]), len(means))]
    results = [np.vstack([np.transpose(encodings), means]) for encodings in per_class]
    encoded = _translate(table, categories, results, strict=False)
    return table.derived(o.reshape(encoded, [-1, table.columns * len(means)]))


CONVERTERS = {
    **for_classes(one_hot_encoder, {"preprocessing._encoders": "OneHotEncoder"}),
    **for_classes(ordinal_encoder, {"preprocessing._encoders": "OrdinalEncoder"}),
    **for_classes(target_encoder, {"preprocessing._target_encoder": "TargetEncoder"}),
}
