"""Reads every version of model.bin. Arrays are views of the file, so a damaged size allocates nothing."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

from compiler.errors import InputError

NEWEST_VERSION = 6
_TYPES = dict(enumerate(("float32", "int8", "int16", "int32", "float16", "bfloat16")))
_TYPES_BY_WIDTH = {4: "float32", 2: "int16", 1: "int8"}  # before version 4
_MOST_AXES = 8


@dataclass(frozen=True)
class ModelFile:
    version: int
    specification: str
    revision: int
    variables: dict[str, np.ndarray]  # an alias is the same array as what it names


class _Reader:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.data = np.memmap(path, np.uint8, "r").view(np.ndarray) if path.stat().st_size else np.zeros(0, np.uint8)
        self.at = 0

    def damaged(self, why: str) -> InputError:
        return InputError(f"Framework cannot load the CTranslate2 model {self.name!r}: it is damaged, since {why}.")

    def take(self, count: int) -> np.ndarray:
        if self.at + count > len(self.data):
            raise self.damaged(f"it ends at byte {len(self.data):,}, inside what starts at byte {self.at:,}")
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self, form: str) -> int:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(form)).data)[0]

    def text(self) -> str:
        return self.take(self.number("H")).tobytes().partition(b"\0")[0].decode(errors="replace")

    def variable(self, name: str, version: int) -> np.ndarray:
        shape = [self.number("I") for _ in range(self.number("B"))]
        kind = self.number("B")
        dtype = (_TYPES if version >= 4 else _TYPES_BY_WIDTH).get(kind)
        size = self.number("I") * (1 if version >= 4 else kind)
        if (
            dtype is None
            or len(shape) > _MOST_AXES
            or 0 in shape
            or size != math.prod(shape) * np.dtype(dtype).itemsize
        ):
            raise self.damaged(f"the type, shape and size of {name!r:.80} disagree")
        return self.take(size).view(dtype).reshape(shape)


def read_model_file(path: Path) -> ModelFile:
    reader = _Reader(path)
    version = reader.number("I")
    if not 1 <= version <= NEWEST_VERSION:
        raise InputError(
            f"{path.name!r} has version {version} of CTranslate2's format. The known ones are 1 to {NEWEST_VERSION}."
        )
    specification, revision = (reader.text(), reader.number("I")) if version >= 2 else ("TransformerBase", 1)
    variables = {}
    for _ in range(reader.number("I")):
        name = reader.text()
        variables[name] = reader.variable(name, version)
    for _ in range(reader.number("I") if version >= 3 else 0):
        alias, name = reader.text(), reader.text()
        if name not in variables:
            raise reader.damaged(f"{alias!r:.80} stands for {name!r:.80}, which is not there")
        variables[alias] = variables[name]
        if f"{name}_scale" in variables:
            variables.setdefault(f"{alias}_scale", variables[f"{name}_scale"])
    if reader.at != len(reader.data):
        raise reader.damaged(f"it goes on after its last variable, at byte {reader.at:,}")
    return ModelFile(version, specification, revision, variables)
