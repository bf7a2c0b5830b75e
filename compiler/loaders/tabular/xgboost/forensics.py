"""Facts that files from before XGBoost 1.6 do not state, but that the statistics in their trees can prove."""

from __future__ import annotations

import numpy as np

from compiler.loaders.tabular.xgboost.files import BoosterFile
from compiler.loaders.tabular.xgboost.trees import Statistics

_ROUNDING = 2e-6  # relative, of a sum of float32 hessians
_ENOUGH_TREES = 6  # for random samples not to be all of one size by chance


def starts_from_margin(tree: Statistics, margin: float) -> bool:
    """Whether a tree of logistic loss can have been grown on unweighted rows that all had this margin.

    Every row then had the same hessian, so each node holds a whole multiple of it.
    """
    probability = 1 / (1 + np.exp(-margin))
    rows = tree.hessians / (probability * (1 - probability))
    return np.allclose(rows, np.round(rows), rtol=_ROUNDING, atol=0)


def grew_one_at_a_time(file: BoosterFile, margin: float) -> bool:
    """Whether the second tree is proved to be of a later round than the first. `margin` is the base margin."""
    first, second = file.statistics[:2]
    if file.objective in ("binary:logistic", "reg:logistic", "binary:logitraw"):
        return starts_from_margin(first, margin) and not starts_from_margin(second, margin)
    if file.objective not in ("reg:linear", "reg:squarederror") or len(file.statistics) < _ENOUGH_TREES:
        return False
    # A root's hessian counts its rows. Unless they were sampled, the roots of one round have the same weight.
    unsampled = all(tree.hessians[0] == first.hessians[0] for tree in file.statistics)
    return unsampled and bool(abs(first.weights[0] - second.weights[0]) > 1e-4 * np.abs(first.weights).max())
