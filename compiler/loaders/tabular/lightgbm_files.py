"""LightGBM's text format. It has a version of its own, and does not name the release that saved it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from compiler.errors import InputError
from compiler.ir.trees import Trees
from compiler.loaders.tabular.categories import categories_in, truncated

NEWEST_FORMAT = 4
NEWEST_RELEASE = "4.7"
MAX_OUTPUTS = 1 << 20
ZERO = float(np.float32(1e-35))  # LightGBM takes every value up to this size for zero

# The bits of a split's decision_type.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_ZERO_IS_MISSING = 4
_NAN_IS_MISSING = 8


@dataclass(frozen=True)
class LightgbmFile:
    text: str  # for the installed LightGBM
    format: int
    objective: str
    objective_settings: dict[str, str]
    averages: bool  # a random forest
    columns: int
    outputs: int
    feature_names: list[str]
    trees: list[Trees]
    zero_is_missing: list[int]  # the features for which it is


def _fields(section: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in section.split("\n"))}


def _numbers(fields: dict[str, str], key: str, dtype: type = np.int64) -> np.ndarray:
    return np.array(fields.get(key, "").split(), dtype)


def _read_tree(fields: dict[str, str], output: int) -> Trees:
    """Its splits come first, and then its leaves."""
    if fields.get("is_linear") == "1":
        raise InputError("LightGBM's linear trees (linear_tree) are not supported.")
    leaves = _numbers(fields, "leaf_value", np.float64)
    kinds = _numbers(fields, "decision_type")
    thresholds = _numbers(fields, "threshold", np.float64)
    if len(leaves) != int(fields["num_leaves"]) or len(kinds) != len(leaves) - 1:
        raise ValueError("a tree's tables differ in length")

    def padded(at_splits: np.ndarray, at_leaves: int = 0) -> np.ndarray:
        return np.concatenate([at_splits, np.full(len(leaves), at_leaves, at_splits.dtype)])

    def children(key: str) -> np.ndarray:
        stored = _numbers(fields, key)
        return padded(np.where(stored < 0, len(kinds) + ~stored, stored), -1)

    categorical = kinds & _CATEGORICAL != 0
    has_default = kinds & (_ZERO_IS_MISSING | _NAN_IS_MISSING) != 0
    missing_left = np.where(has_default, kinds & _DEFAULT_LEFT != 0, thresholds >= 0)  # otherwise, NaN is zero
    tree = Trees(
        left=children("left_child"),
        right=children("right_child"),
        feature=padded(_numbers(fields, "split_feature")),
        threshold=padded(thresholds),
        missing_left=padded(missing_left & ~categorical),
        values=np.concatenate([np.zeros(len(kinds)), leaves])[:, None],
        first_output=output,
    )
    words = _numbers(fields, "cat_threshold")
    starts = _numbers(fields, "cat_boundaries")
    for node in np.flatnonzero(categorical):
        bit_set = int(thresholds[node])
        tree.ranges[int(node)] = truncated(categories_in(words[starts[bit_set] : starts[bit_set + 1]]))
    return tree


def _features_where_zero_is_missing(trees: list[dict[str, str]]) -> list[int]:
    features, kinds = (
        np.array(" ".join(tree.get(key, "") for tree in trees).split(), np.int64)
        for key in ("split_feature", "decision_type")
    )
    zero = kinds & (_ZERO_IS_MISSING | _CATEGORICAL) == _ZERO_IS_MISSING
    if mixed := np.intersect1d(features[zero], features[~zero]).tolist():
        raise InputError(f"Only some splits on feature {mixed[0]} have zero_as_missing, which is not supported.")
    return np.unique(features[zero]).tolist()


def _format(header: dict[str, str]) -> int:
    if "version" not in header:
        raise InputError("The model has no format version, so LightGBM saved it before 2.0.12, the oldest supported.")
    number = int(header["version"].removeprefix("v"))
    if number > NEWEST_FORMAT:
        raise InputError(
            f"The model is in LightGBM's format v{number}, and the newest that neo-compile knows is v{NEWEST_FORMAT}. "
            f"Upgrade neo-compile, or train with LightGBM {NEWEST_RELEASE}."
        )
    return number


def _read(text: str) -> LightgbmFile:
    body, *rest = re.split(r"(?m)^(?:end of trees|feature importances:)$", text, maxsplit=1)
    header, *trees = map(_fields, re.split(r"(?m)^Tree=\d+$", body))
    columns = int(header["max_feature_idx"]) + 1
    version = _format(header)
    outputs = int(header["num_tree_per_iteration"])
    if not rest or not 0 < outputs <= MAX_OUTPUTS or len(trees) % outputs:
        raise ValueError("trees are missing")
    objective, *settings = header.get("objective", "custom").split()
    return LightgbmFile(
        text=text,
        format=version,
        objective=objective,
        objective_settings={key: value for key, _, value in (word.partition(":") for word in settings)},
        averages="average_output" in header,
        columns=columns,
        outputs=outputs,
        feature_names=header["feature_names"].split(" "),
        trees=[_read_tree(tree, number % outputs) for number, tree in enumerate(trees)],
        zero_is_missing=_features_where_zero_is_missing(trees),
    )


def read_text(text: str) -> LightgbmFile:
    text = re.sub(r"\r\n?", "\n", text.lstrip()) + "\n"
    try:
        # Sizes in bytes are only for loading in parallel, and are wrong once line ends have changed.
        return _read(re.sub(r"(?m)^tree_sizes=.*\n", "", text))
    except (LookupError, ValueError, OverflowError) as error:
        raise ValueError("it is truncated, damaged, or not a LightGBM model.") from error
