"""An XGBoost model as a graph that gives what `Booster.predict` does, in the version that saved it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import InputError, first_line
from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.allowed import qualified
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.input_columns import Coded
from compiler.loaders.tabular.table import Table, features_of, one_target_flat
from compiler.loaders.tabular.versions import Version, parse_version
from compiler.loaders.tabular.xgboost.files import NEWEST, BoosterFile, read_booster
from compiler.loaders.tabular.xgboost.objectives import base_margins, link_of
from compiler.loaders.tabular.xgboost.rounds import trees_up_to_best
from compiler.request.compiler_options import CompilerOptions
from compiler.system.blame import raise_if_ours

WRAPPERS = qualified(
    {"xgboost.sklearn": "XGBModel XGBClassifier XGBRegressor XGBRanker XGBRFClassifier XGBRFRegressor"}
)


def installed_version() -> Version:
    import xgboost

    return parse_version(xgboost.__version__)


def _changes(file: BoosterFile) -> list[Version]:
    """The releases that changed how this file's booster is stored or evaluated."""
    has_categories = any(tree.ranges for tree in file.trees)
    has_vectors = any(tree.values.shape[1] > 1 for tree in file.trees)
    concerns = {
        (1, 6): file.weights is not None,  # gblinear counts its rounds, and one without any is taken for unfitted
        (1, 7, 3): has_categories,  # codes out of range
        (3, 2): has_vectors,  # leaves have a table of their own
        (3, 3): (file.has_tree_weights and file.version >= (3, 3)) or (has_vectors and has_categories),
    }
    return [version for version, concerned in concerns.items() if concerned]


@dataclass
class XgboostModel:
    file: BoosterFile
    tree_limit: int | None = None  # how many to use; by default, all
    missing: float = np.nan

    @staticmethod
    def from_pickle(stored: Stored) -> XgboostModel:
        """A wrapper stops at its best iteration and has its own mark for missing values, as its `predict` does."""
        booster = stored["_Booster"] if stored.kind in WRAPPERS else stored
        if not isinstance(booster, Stored):
            raise InputError("it has not been fitted.")
        file = read_booster(bytes(booster["handle"]))
        file.feature_names = file.feature_names or list(booster.get("feature_names") or ())
        if file.version < (1, 0) and (limit := booster.get("best_ntree_limit")):
            file.attributes["best_ntree_limit"] = str(limit)
        if booster is stored:
            return XgboostModel(file)
        if file.version < (1, 4):  # these count each output's trees, and not rounds
            limit = int(stored.get("best_ntree_limit") or 0) * file.outputs or None
        else:
            limit = trees_up_to_best(file)
        missing = stored.get("missing")
        return XgboostModel(file, limit, np.nan if missing is None else float(missing))

    @property
    def columns(self) -> int:
        return self.file.columns

    @property
    def feature_names(self) -> list[str]:
        return self.file.feature_names

    @property
    def library(self) -> str:
        return self.file.library

    @property
    def categories(self) -> dict[int, Coded]:
        return self.file.categories

    def columns_read(self) -> set[int]:
        return (
            features_of(self.file.trees[: self.tree_limit]) if self.file.weights is None else set(range(self.columns))
        )

    def apply_options(self, options: CompilerOptions) -> None:
        parallel = options.num_parallel_tree
        if parallel and not (parallel.isdecimal() and int(parallel) > 0):
            raise InputError(f"The compiler option num_parallel_tree is {parallel!r:.40}; it should be 1 or more.")
        if options.best_iteration and self.tree_limit is None:
            self.tree_limit = trees_up_to_best(self.file, int(parallel) if parallel else None)

    def notes(self) -> list[str]:
        notes = self._notes_on_rounds()
        if any(coded.values is None for coded in self.categories.values()):
            notes.append(
                "The file does not list its categories, so give their codes, or a frame with the same categories."
            )
        if any(coded.cut for coded in self.categories.values()):
            notes.append(
                "XGBoost before 3.4 cuts short categories that are not ASCII. They are matched by what is left."
            )
        return notes

    def _notes_on_rounds(self) -> list[str]:
        count = len(self.file.trees)
        best = self.tree_limit or trees_up_to_best(self.file, parallel_trees=1) or count
        if best >= count:
            return []
        if self.tree_limit:
            return [f"The first {best} of {count} trees are used, up to the model's best_iteration."]
        return [
            f"All {count} trees are used, as Booster.predict does. The compiler option "
            f'{{"best_iteration": true}} stops at the model\'s best_iteration, {self.file.best_iteration}.'
        ]

    def margins(self, table: Table) -> Wire:
        o, file = table.writer, self.file
        base = base_margins(file, file.version)
        table = table.cast("float32")
        for mark in {self.missing, 0.0 if table.sparse else np.nan}:
            table = table if np.isnan(mark) else table.where_missing(o.Equal(table.wire, float(mark)))
        if file.weights is not None:
            present = table.holding(o.Where(o.IsNaN(table.wire), 0.0, table.wire))
            return present.times(file.weights[:-1], file.weights[-1] + base)
        return table.through(file.trees[: self.tree_limit], base)

    def predict(self, table: Table) -> Wire:
        link = link_of(self.file.objective, self.file.version)
        return one_target_flat(table.writer, link.to_prediction(table.writer, self.margins(table)))

    def means_the_same_to(self, version: Version) -> bool:
        """Whether that version of XGBoost, if it loads the file, predicts as the one that saved it."""
        file = self.file
        if version[:2] > NEWEST or any((file.version < change) != (version < change) for change in _changes(file)):
            return False
        theirs, ours = (link_of(file.objective, v).to_prediction for v in (version, file.version))
        return theirs is ours and np.array_equal(base_margins(file, version), base_margins(file, file.version))

    def open_library(self) -> tuple[str, Callable[[np.ndarray], Any]] | None:
        """The installed XGBoost, unless it cannot load the model or would misread it."""
        import xgboost

        file, installed = self.file, installed_version()
        if file.loadable is None or not self.means_the_same_to(installed):
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(file.loadable))
                rounds = booster.num_boosted_rounds()
        except xgboost.core.XGBoostError as error:
            raise_if_ours(error)
            if file.version[:2] == installed[:2]:
                raise InputError(f"Framework cannot load the XGBoost model: {first_line(error)}") from error
            return None
        if self.tree_limit is None or self.tree_limit >= len(file.trees):
            span = (0, 0)
        elif file.round_starts:
            span = (0, file.round_starts.index(self.tree_limit))
        else:  # in a file from before 1.6, it takes each round to have one tree for each output
            span = (0, self.tree_limit * rounds // len(file.trees))

        def run(rows: np.ndarray) -> Any:
            if file.weights is None:  # unlike a DMatrix, this takes infinities
                return booster.inplace_predict(
                    rows, iteration_range=span, missing=self.missing, validate_features=False
                )
            return booster.predict(xgboost.DMatrix(rows, missing=self.missing, nthread=1), validate_features=False)

        return f"XGBoost {xgboost.__version__}", run
