"""Reads a -symbol.json file, in every form since before MXNet 0.9."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.errors import InputError, InvalidAttributeError, MissingAttributeError, UnsupportedAttributeError
from compiler.system.text import decode

MAX_SYMBOL_BYTES = 64 << 20
MAX_SETTING = 2**31 - 1
NEWEST_VERSION = (1, 9, 1)
_UNMARKED_VERSION = 800  # files name their version from 0.9 on
_REQUIRED = object()
_ITEMS = re.compile(r"[^\s,()\[\]]+")

# Their other inputs are labels, which only training reads.
LOSSES = (
    "SoftmaxOutput",
    "Softmax",
    "LinearRegressionOutput",
    "LogisticRegressionOutput",
    "MAERegressionOutput",
    "SVMOutput",
)


@dataclass
class Node:
    op: str
    name: str
    attributes: dict[str, str]
    inputs: list[tuple[int, int]]  # a node's number, and which of its outputs
    version: tuple[int, int, int]  # of the MXNet that wrote the file

    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.attributes.get(key, "None")
        if value != "None":
            return value
        if default is _REQUIRED:
            raise MissingAttributeError(f"it has no {key!r}.")
        return default

    def flag(self, key: str, default: bool = False) -> bool:
        text = str(self.text(key, default)).lower()
        if text not in ("0", "1", "false", "true"):
            raise InvalidAttributeError(f"{key} is {text!r:.40}, not true or false.")
        return text in ("1", "true")

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        return float(self.text(key, default))

    def numbers(self, key: str, default: list[float]) -> list[float]:
        return [float(part) for part in _ITEMS.findall(self.text(key, "")) or default]

    def integers(self, key: str, default: Any = _REQUIRED) -> Any:
        """Reads `(3, 3)`, `[3L]` and `3`. A `None` inside stays None; an empty tuple counts as absent."""
        parts = _ITEMS.findall(self.text(key, ""))
        if not parts:
            return self.text(key) and [] if default is _REQUIRED else default
        values = [None if part == "None" else int(part.removesuffix("L")) for part in parts]
        if any(abs(value or 0) > MAX_SETTING for value in values):
            raise InvalidAttributeError(f"{key} is {self.text(key)!r:.60}, which is too large.")
        return values

    def integer(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.integers(key, default if default is _REQUIRED else [default])[0]

    def axes(self, key: str, rank: int) -> list[int]:
        """The axes that an attribute names, counted from the front. It may name none."""
        named = self.integers(key, [])
        if not all(-rank <= axis < rank for axis in named):
            raise InvalidAttributeError(f"{key} is {self.text(key)!r:.60}, but its input has {rank} axes.")
        return sorted({axis % rank for axis in named})

    def choice(self, key: str, choices: Any, default: Any = _REQUIRED) -> str:
        if (value := self.text(key, default)) not in choices:
            raise UnsupportedAttributeError(f"{key}={value!r:.40} is not supported.")
        return value


@dataclass
class Symbol:
    nodes: list[Node]
    heads: list[tuple[int, int]]

    def live(self) -> list[int]:
        """The nodes that the heads need, in order."""
        needed = {number for number, _ in self.heads}
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(source for source, _ in self.nodes[number].inputs)
        return sorted(needed)


def _references(entries: Any, limit: int) -> list[tuple[int, int]]:
    references = [(int(entry[0]), int(entry[1])) for entry in entries]
    if not all(0 <= number < limit and output >= 0 for number, output in references):
        raise ValueError("it refers to a node that does not come earlier")
    return references


def _version(document: dict[str, Any]) -> tuple[int, int, int]:
    _, number = document.get("attrs", {}).get("mxnet_version", ("int", _UNMARKED_VERSION))
    version = (int(number) // 10000, int(number) // 100 % 100, int(number) % 100)
    if version > NEWEST_VERSION:
        theirs, ours = (".".join(map(str, parts)) for parts in (version, NEWEST_VERSION))
        raise InputError(f"The model was saved by MXNet {theirs}, and the newest version that we know is {ours}.")
    return version


def read_symbol(path: Path) -> Symbol:
    if path.stat().st_size > MAX_SYMBOL_BYTES:
        raise ValueError("it is over the limit of 64 MiB for a symbol file")
    document = json.loads(decode(path.read_bytes()))
    if not isinstance(document, dict) or not document.get("nodes") or not document.get("heads"):
        raise ValueError("it has no nodes or no heads")
    version = _version(document)
    nodes = []
    for number, entry in enumerate(document["nodes"]):
        attributes = {k: str(v).strip() for key in ("attr", "param", "attrs") for k, v in entry.get(key, {}).items()}
        inputs = _references(entry.get("inputs", []), number)
        op = str(entry["op"])
        nodes.append(Node(op, str(entry["name"]), attributes, inputs[:1] if op in LOSSES else inputs, version))
    return Symbol(nodes, _references(document["heads"], len(nodes)))
