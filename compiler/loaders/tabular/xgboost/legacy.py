"""The binary format that XGBoost wrote up to 3.0, read into the layout of its JSON format."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np

# Each structure ends in space that XGBoost reserved.
_LEARNER = struct.Struct("<fIii4xIII104x")
_TREES = struct.Struct("<ii152x")
_TREE = struct.Struct("<4xi140x")
_LINEAR = struct.Struct("136x")
_COUNT = struct.Struct("<Q")
_NODE = np.dtype([("parent", "<i4"), ("left", "<i4"), ("right", "<i4"), ("split", "<u4"), ("value", "<f4")])
_STATISTICS = np.dtype([("gain", "<f4"), ("hessian", "<f4"), ("weight", "<f4"), ("leaves", "<i4")])
_DEFAULT_LEFT = 1 << 31  # a bit of a node's `split`; the others hold the feature


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.file = io.BytesIO(data)

    def fields(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.file.read(layout.size))

    def array(self, dtype: Any, count: int) -> np.ndarray:
        if count < 0:
            raise EOFError
        return np.frombuffer(self.file.read(count * np.dtype(dtype).itemsize), dtype, count)

    def vector(self, dtype: str) -> np.ndarray:
        (count,) = self.fields(_COUNT)
        return self.array(dtype, count)

    def text(self) -> str:
        return self.vector("u1").tobytes().decode(errors="replace")

    def attributes(self) -> dict[str, str]:
        (count,) = self.fields(_COUNT)
        return {self.text(): self.text() for _ in range(count)}

    def tree(self) -> dict[str, np.ndarray]:
        (count,) = self.fields(_TREE)
        nodes = self.array(_NODE, count)
        statistics = self.array(_STATISTICS, count)
        return {
            "left_children": nodes["left"],
            "right_children": nodes["right"],
            "split_indices": nodes["split"] & (_DEFAULT_LEFT - 1),
            "default_left": nodes["split"] >= _DEFAULT_LEFT,
            "split_conditions": nodes["value"],
            "sum_hessian": statistics["hessian"],
            "base_weights": statistics["weight"],
        }

    def model(self, booster: str, version: list[int]) -> dict[str, Any]:
        if booster == "gblinear":
            self.fields(_LINEAR)
            return {"weights": self.vector("<f4")}
        count, parallel = self.fields(_TREES)
        trees = [self.tree() for _ in range(count)]
        return {
            "gbtree_model_param": {"num_parallel_tree": parallel} if version >= [1, 6] else {},
            "trees": trees,
            "tree_info": self.array("<i4", count),
            "weight_drop": self.vector("<f4") if booster == "dart" and count else [],
        }


def read_legacy(data: bytes) -> dict[str, Any]:
    """The version has no patch number, and is 0.0 for every release before 1.0."""
    reader = _Reader(data.removeprefix(b"binf"))
    base_score, columns, classes, has_attributes, major, minor, targets = reader.fields(_LEARNER)
    objective = reader.text()
    booster = reader.text()
    if booster not in ("gbtree", "dart", "gblinear"):
        raise KeyError(booster)
    model = reader.model(booster, [major, minor])
    shape = {"base_score": repr(base_score), "num_feature": columns, "num_class": classes, "num_target": targets}
    learner = {
        "learner_model_param": shape,
        "objective": {"name": objective},
        "gradient_booster": {"name": booster, "model": model},
        "attributes": reader.attributes() if has_attributes else {},
    }
    return {"version": [major, minor], "learner": learner}
