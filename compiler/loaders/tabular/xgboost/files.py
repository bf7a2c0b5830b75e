"""XGBoost's formats: JSON, UBJSON, the legacy binary format, and the forms that they take inside a pickle.

They are read here, and not by the installed XGBoost, which drops or reinterprets what other versions wrote.
"""

from __future__ import annotations

import json
import re
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.ir.trees import Trees
from compiler.loaders.tabular.input_columns import Coded
from compiler.loaders.tabular.versions import Version, refuse_newer, show_version
from compiler.loaders.tabular.xgboost.categories import read_categories
from compiler.loaders.tabular.xgboost.legacy import read_legacy
from compiler.loaders.tabular.xgboost.trees import Statistics, read_statistics, read_trees
from compiler.loaders.tabular.xgboost.ubjson import read_ubjson
from compiler.system.text import decode, opening_text

NEWEST = (3, 5)
MAX_OUTPUTS = 1 << 20
_CONFIG_OFFSET = b"CONFIG-offset:"  # XGBoost 1.0 to 1.5 pickle a legacy model, then its settings
_MODEL_KEY = re.compile(rb'"Model":(?=\{)|L\0{7}\x05Model(?=\{)')
_DAMAGE = (EOFError, LookupError, TypeError, AttributeError, ValueError, OverflowError, struct.error)


@dataclass
class BoosterFile:
    version: Version  # of the XGBoost that saved it; a legacy file has no patch number
    objective: str
    columns: int
    outputs: int
    base_score: np.ndarray  # for each output
    attributes: dict[str, str]
    feature_names: list[str]
    loadable: bytes | None  # the model as JSON or UBJSON, for the installed XGBoost
    weights: np.ndarray | None = None  # of gblinear: [columns + 1, outputs], with the bias last
    trees: list[Trees] = field(default_factory=list)
    has_tree_weights: bool = False  # DART's; the leaves are already multiplied by them
    round_starts: list[int] = field(default_factory=list)  # each round's first tree, then the count; from 2.0
    parallel_trees: int | None = None  # num_parallel_tree, which before 1.6 is only among a pickle's settings
    statistics: list[Statistics] = field(default_factory=list)  # of each tree, before 1.6
    categories: dict[int, Coded] = field(default_factory=dict)

    @property
    def best_iteration(self) -> int | None:
        best = self.attributes.get("best_iteration")
        return None if best is None else int(best)

    @property
    def library(self) -> str:
        return f"XGBoost {show_version(self.version) if self.version >= (1, 0) else '0.x'}"


def _inner_booster(booster: dict[str, Any]) -> dict[str, Any]:
    """Before 3.3, DART is a wrapper around a booster of trees."""
    return booster.get("gbtree", booster)


def _add_trees(file: BoosterFile, booster: dict[str, Any], settings: dict[str, Any]) -> None:
    model = _inner_booster(booster)["model"]
    weights = booster.get("weight_drop", model.get("weight_drop", ()))
    file.trees = read_trees(model, weights, file.version)
    file.has_tree_weights = len(weights) > 0
    file.round_starts = list(map(int, model.get("iteration_indptr", ())))
    if file.version >= (1, 6):
        file.parallel_trees = int(model["gbtree_model_param"]["num_parallel_tree"])
        return
    file.statistics = list(map(read_statistics, model["trees"]))
    if settings:
        training = _inner_booster(settings["learner"]["gradient_booster"])["gbtree_train_param"]
        file.parallel_trees = int(training["num_parallel_tree"])


def _interpret(document: dict[str, Any], settings: dict[str, Any], loadable: bytes | None) -> BoosterFile:
    version = tuple(map(int, (settings or document)["version"]))
    refuse_newer("XGBoost", version, NEWEST)
    learner = document["learner"]
    shape = learner["learner_model_param"]
    outputs = max(int(shape["num_class"]), int(shape.get("num_target", 1)), 1)
    if outputs > MAX_OUTPUTS:
        raise InputError(f"The model has {outputs} outputs, over the limit of {MAX_OUTPUTS}.")
    file = BoosterFile(
        version=version,
        objective=str(learner["objective"]["name"]),
        columns=int(shape["num_feature"]),
        outputs=outputs,
        base_score=np.broadcast_to(np.array(shape["base_score"].strip("[]").split(","), np.float32), outputs),
        attributes=dict(learner["attributes"]),
        feature_names=list(learner.get("feature_names", ())),
        loadable=loadable,
    )
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        file.weights = np.array(booster["model"]["weights"], np.float32).reshape(file.columns + 1, outputs)
    else:
        _add_trees(file, booster, settings)
        file.categories = read_categories(_inner_booster(booster)["model"], learner.get("feature_types", ()), version)
    return file


def _read_modern(document: dict[str, Any], data: bytes) -> BoosterFile:
    if "Model" not in document:
        return _interpret(document, {}, data)
    key = _MODEL_KEY.search(data)  # a pickle's settings may name a GPU, or be too old to load
    return _interpret(document["Model"], document["Config"], data[key.end() : data.rindex(b"}")] if key else None)


def _read(data: bytes) -> BoosterFile:
    if data.startswith(_CONFIG_OFFSET):
        (length,) = struct.unpack_from("<q", data, len(_CONFIG_OFFSET))
        body = data[len(_CONFIG_OFFSET) + 8 :]
        return _interpret(read_legacy(body[:length]), json.loads(body[length:]), None)
    if re.match(r'\s*\{\s*"', opening_text(data)):
        text = decode(data)
        document = json.loads(text)
        compact = data.startswith(b'{"') and b'":{"' in data[:20]
        return _read_modern(document, data if compact else json.dumps(document, separators=(",", ":")).encode())
    if re.match(rb"\{(L\0{7}|[iU]).(learner|Config)", data, re.DOTALL):
        return _read_modern(read_ubjson(data), data)
    return _interpret(read_legacy(data), {}, None)


def read_booster(data: bytes) -> BoosterFile:
    if re.match(rb'(\xef\xbb\xbf)?\s*(booster\[0\]|\[\s*\{\s*"nodeid")', data):
        raise InputError("This is a dump from dump_model(), which XGBoost cannot load. Save it with save_model().")
    try:
        return _read(data)
    except _DAMAGE as error:
        raise ValueError("it is empty, truncated, damaged, or not an XGBoost model.") from error
