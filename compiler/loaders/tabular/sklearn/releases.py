"""The releases of scikit-learn that we know, and whether two of them mean the same by a stored model."""

from __future__ import annotations

import onnx

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.input_columns import InputColumns
from compiler.loaders.tabular.sklearn import boosters
from compiler.loaders.tabular.sklearn.prediction import version_of
from compiler.loaders.tabular.sklearn.steps import convert_model, walk
from compiler.loaders.tabular.table import Table
from compiler.loaders.tabular.versions import parse_version, refuse_newer, show_version

OLDEST = (0, 22)  # before it, the modules had other names
NEWEST = (1, 10)


def refuse_unknown_version(model: Stored) -> None:
    for _, step in walk(model):
        version = version_of(step)
        refuse_newer("scikit-learn", version, NEWEST)
        if version and version < OLDEST:
            raise InputError(
                f"The model was saved by scikit-learn {show_version(version)}; "
                f"the oldest supported is {show_version(OLDEST)}."
            )


def _graph(model: Stored, spec: TensorSpec, inputs: InputColumns) -> onnx.ModelProto:
    writer = OnnxWriter([spec])
    convert_model(model, Table.of_input(writer, inputs))
    return writer.finish([])


def means_the_same_to(model: Stored, spec: TensorSpec, inputs: InputColumns, release: str) -> bool:
    """Whether that release, with the installed boosters, predicts as those that saved the model.

    The converters know each change of meaning. So it does if they make the same graph when told that it saved the file.
    """
    steps = [step for _, step in walk(model)]
    if not all(boosters.is_read_alike(step) for step in steps if step.kind in boosters.CONVERTERS):
        return False
    installed = parse_version(release)[:2]
    others = {step: step["_sklearn_version"] for step in steps if version_of(step)[:2] not in ((), installed)}
    if not others:
        return True
    if installed > NEWEST:
        return False
    as_saved = _graph(model, spec, inputs)
    try:
        for step in others:
            step["_sklearn_version"] = release
        return _graph(model, spec, inputs) == as_saved
    except InputError:  # it lacks an attribute that the release needs
        return False
    finally:
        for step, saved_by in others.items():
            step["_sklearn_version"] = saved_by
