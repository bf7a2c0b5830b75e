"""A LightGBM model, in its text format, as a graph that gives what `Booster.predict` does."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.ir.trees import Trees
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.allowed import qualified
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.lightgbm_categories import AMBIGUOUS, pandas_categories
from compiler.loaders.tabular.lightgbm_files import ZERO, read_text
from compiler.loaders.tabular.table import Table, features_of, one_target_flat
from compiler.request.compiler_options import CompilerOptions

WRAPPERS = qualified({"lightgbm.sklearn": "LGBMModel LGBMClassifier LGBMRegressor LGBMRanker"})
_REGRESSIONS = ("regression", "regression_l1", "huber", "fair", "quantile", "quantile_l2", "mape")
_RAW = ("custom", "lambdarank", "rank_xendcg")


def _exactly(tree: Trees, sparse: bool) -> Trees:
    """Moves thresholds out of the band that is zero in a dense row."""
    near = (tree.threshold >= -ZERO) & (tree.threshold < ZERO) & (not sparse)
    strict = near & (tree.threshold < 0)
    return replace(tree, strict=strict, threshold=np.where(near, np.where(strict, -ZERO, ZERO), tree.threshold))


def _transformed(o: OnnxWriter, y: Wire, objective: str, settings: Mapping[str, str]) -> Wire:
    match objective:
        case "binary" | "multiclassova":
            return o.Sigmoid(o.Mul(y, float(settings["sigmoid"])))
        case "cross_entropy" | "xentropy":
            return o.Sigmoid(y)
        case "cross_entropy_lambda" | "xentlambda":
            return _log1p(o, o.Exp(y))
        case "multiclass":
            return o.Softmax(y, axis=1)
        case "poisson" | "gamma" | "tweedie":
            return o.Exp(y)
    if objective not in (*_REGRESSIONS, *_RAW):
        raise InputError(f"the objective {objective!r} is not supported.")
    return o.Mul(y, o.Abs(y)) if "sqrt" in settings else y


def _log1p(o: OnnxWriter, x: Wire) -> Wire:
    """For positive values. Adding 1 would lose the digits of a small one."""
    return o.Where(o.Less(x, 1e-8), x, o.Log(o.Add(x, 1.0)))


class LightgbmModel:
    def __init__(self, text: str, rounds: int = 0) -> None:
        """`rounds` is how many to use, if positive."""
        self.file = read_text(text)
        self.rounds = max(rounds, 0)
        self.columns = self.file.columns
        self.feature_names = self.file.feature_names
        self.library = f"LightGBM's format v{self.file.format}"
        self.categories = pandas_categories(self.file.text, self.feature_names, ())
        self.trees = self.file.trees[: self.rounds * self.file.outputs or None]

    @staticmethod
    def from_pickle(stored: Stored) -> LightgbmModel:
        booster = stored["_Booster"] if stored.kind in WRAPPERS else stored
        if not isinstance(booster, Stored):
            raise InputError("it has not been fitted.")
        return LightgbmModel(booster.get("_handle", "handle"), booster.get("best_iteration", default=0))

    def apply_options(self, options: CompilerOptions) -> None:
        if options.category_columns:
            self.categories = pandas_categories(self.file.text, self.feature_names, options.category_columns)

    def notes(self) -> list[str]:
        if any(coded.problem for coded in self.categories.values()):
            return [f"The artifact takes only arrays of codes, and no tables, since {AMBIGUOUS}."]
        return []

    def columns_read(self) -> set[int]:
        return features_of(self.trees)

    def _is_final_average(self) -> bool:
        """Before 2.2.3 a random forest's leaves hold predictions, and the objective does not transform their mean."""
        file = self.file
        if not file.averages or file.format > 2:
            return False
        if file.objective in (*_REGRESSIONS, *_RAW) and "sqrt" not in file.objective_settings:
            return False
        if not re.search(r"(?m)^end of parameters", file.text):  # which 2.2.0 added
            return True
        if "sqrt" not in file.objective_settings and any((tree.values < 0).any() for tree in file.trees):
            return False
        raise InputError(
            f"a random forest with the objective {file.objective!r} changed its meaning in LightGBM 2.2.3, and this "
            "file of 2.2 does not show which release saved it. Train it with 2.3 or later."
        )

    def predict(self, table: Table) -> Wire:
        return self.from_margins(table.writer, self.margins(table))

    def margins(self, table: Table) -> Wire:
        o, file = table.writer, self.file
        if file.zero_is_missing:
            band = np.where(np.isin(np.arange(table.columns), file.zero_is_missing), ZERO, -1).astype(table.dtype)
            table = table.where_missing(o.LessOrEqual(o.Abs(table.wire), band))
        return table.through([_exactly(tree, table.sparse) for tree in self.trees], np.zeros(file.outputs))

    def from_margins(self, o: OnnxWriter, y: Wire) -> Wire:
        file = self.file
        if file.averages:
            y = o.Div(y, float(len(self.trees) // file.outputs))
        if not self._is_final_average():
            y = _transformed(o, y, file.objective, file.objective_settings)
        return one_target_flat(o, y)

    def open_library(self) -> tuple[str, Callable[[np.ndarray], Any]] | None:
        """The installed LightGBM, unless it cannot load the model or would misread it."""
        import lightgbm

        file = self.file
        is_retired = file.objective == "quantile_l2" or (
            file.objective == "huber" and "sqrt" in file.objective_settings
        )
        if is_retired or self._is_final_average():
            return None
        booster = lightgbm.Booster(model_str=file.text)

        def run(rows: np.ndarray) -> Any:
            return booster.predict(rows, num_iteration=self.rounds, num_threads=1)

        return f"LightGBM {lightgbm.__version__}", run
