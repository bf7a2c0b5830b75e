"""A classifier's classes, in the order of its probabilities."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.loaders.pickles.stored import Stored


def are_names(classes: np.ndarray) -> bool:
    return classes.dtype.kind not in "biuf"


def listed_classes(classes: np.ndarray) -> list[Any]:
    return list(map(str, classes)) if are_names(classes) else classes.tolist()


def wrapper_classes(wrapper: Stored) -> np.ndarray:
    """Of XGBoost's or LightGBM's scikit-learn classifier."""
    return np.asarray(wrapper.get("_classes", "classes_", default=np.arange(wrapper.get("n_classes_") or 2)))
