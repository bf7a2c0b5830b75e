"""What every format ends in: arrays of the types and shapes that the model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.artifact.row_axis import dimensions
from compiler.artifact.signature import show_shape
from compiler.runtime.failures import ModelError
from compiler.runtime.tables import as_type
from compiler.serving.failures import bad_input
from compiler.serving.loading import Loaded
from compiler.serving.merging import Arrays

Spec = Mapping[str, Any]


def names_of(specs: Sequence[Spec]) -> list[str]:
    return [spec["name"] for spec in specs]


def by_name(given: Mapping[str, Any], specs: Sequence[Spec]) -> list[Any]:
    if set(given) != set(names := names_of(specs)):
        raise bad_input(f"The model's inputs are {names}, but the request has {list(given)!s:.300}.")
    return [given[name] for name in names]


def only_input(specs: Sequence[Spec], form: str) -> Spec:
    if len(specs) != 1:
        advice = "Send a JSON object or an .npz file, with one array by each name."
        raise bad_input(f"The model has the inputs {names_of(specs)}, but {form} holds only one. {advice}")
    return specs[0]


def takes_integers(spec: Spec) -> bool:
    return not spec["dtype"].startswith("float")


def from_numbers(spec: Spec, numbers: Any) -> np.ndarray:
    """From nested lists of Python's numbers, in which NaN is a missing value."""
    if not takes_integers(spec):
        try:
            return np.array(numbers, np.float64)
        except OverflowError:
            raise bad_input(f"Input {spec['name']!r} has a number that is too large for {spec['dtype']}.") from None
    exact = np.array(numbers, object)
    low, high = (0, 1) if spec["dtype"] == "bool" else (np.iinfo(spec["dtype"]).min, np.iinfo(spec["dtype"]).max)
    for value in exact.ravel().tolist():
        if not low <= value <= high or value != int(value):
            shown = "a missing value" if value != value else f"{value!r:.40}"
            raise bad_input(f"Input {spec['name']!r} takes {spec['dtype']}, which cannot hold {shown}.")
    return exact.astype(spec["dtype"])


def fit_all(model: Loaded, values: Sequence[np.ndarray]) -> Arrays:
    any_rows = model.axis is not None
    is_wide = model.tables.has_wide_entry and model.tables.is_wide({model.inputs[0]["name"]: np.atleast_2d(values[0])})
    specs = [spec | {"dtype": "float64"} for spec in model.inputs] if is_wide else model.inputs
    try:
        return [_fit(spec, array, any_rows) for spec, array in zip(specs, values, strict=True)]
    except ModelError as error:
        raise bad_input(str(error)) from None


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(shape) == len(wanted) and all(want in (-1, n) for n, want in zip(shape, wanted, strict=True))


def _fit(spec: Spec, array: np.ndarray, any_rows: bool) -> np.ndarray:
    """One row may come without its first axis."""
    wanted = [-1, *spec["shape"][1:]] if any_rows else spec["shape"]
    if not _fits(array.shape, wanted):
        if not _fits((1, *array.shape), wanted):
            takes = ["rows", *dimensions(spec)[1:]] if any_rows else dimensions(spec)
            shapes = f"{show_shape(array.shape)}, but the model takes {show_shape(takes)}"
            raise bad_input(f"Input {spec['name']!r} has shape {shapes}.")
        array = array[None]
    if takes_integers(spec) or array.dtype.kind not in "fiub":
        return as_type(spec["name"], array, np.dtype(spec["dtype"]))
    try:
        with np.errstate(over="raise"):
            return array.astype(spec["dtype"], order="C", copy=False)
    except FloatingPointError:
        raise bad_input(f"Input {spec['name']!r} has a number that is too large for {spec['dtype']}.") from None
