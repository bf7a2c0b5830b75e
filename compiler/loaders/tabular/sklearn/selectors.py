"""Feature selectors, which keep some of the columns."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from compiler.errors import InputError, first_line, is_machine_fault
from compiler.loaders.pickles.stored import Stored, revive
from compiler.loaders.tabular.sklearn.prediction import for_classes
from compiler.loaders.tabular.table import Table


def support(selector: Stored, live: frozenset[str]) -> Any:
    """The columns that it keeps. Most selectors work that out anew each time, so the library is asked."""
    if selector.get("support_") is not None:
        return selector["support_"]
    if selector.name == "SelectFromModel":
        selector.state.setdefault("importance_getter", "auto")  # the only way before version 0.24
    try:
        with warnings.catch_warnings(action="ignore"):
            return revive(selector, live).get_support()
    except Exception as error:  # an estimator of another version may lack anything
        if is_machine_fault(error):
            raise
        raise InputError(
            f"the installed scikit-learn cannot tell which columns it keeps: {first_line(error)}"
        ) from error


def select(selector: Stored, table: Table, live: frozenset[str]) -> Table:
    kept = np.asarray(support(selector, live), bool)
    table.require_columns(len(kept))
    if not kept.any():
        raise InputError("it keeps no column.")
    return table.select(kept)


CONVERTERS = for_classes(
    select,
    {
        "feature_selection._from_model": "SelectFromModel",
        "feature_selection._rfe": "RFE RFECV",
        "feature_selection._sequential": "SequentialFeatureSelector",
        "feature_selection._univariate_selection": "GenericUnivariateSelect SelectFdr SelectFpr SelectFwe SelectKBest "
        "SelectPercentile",
        "feature_selection._variance_threshold": "VarianceThreshold",
    },
)
