"""The two files of a Darknet model."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from compiler.errors import InputError, InvalidAttributeError, MissingAttributeError
from compiler.system.text import decode

MAX_CFG_BYTES = 1 << 20
MAX_SETTING = 1 << 24
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+(\.0*)?")
_ALEXEYAB_VERSION = (0, 2, 5)  # pjreddie's fork stopped at 0.2.0


@dataclass
class Section:
    kind: str
    line: int
    options: dict[str, str] = field(default_factory=dict)
    misleading: dict[str, str] = field(default_factory=dict)  # by key, why Darknet reads a line unlike a person

    def text(self, key: str, default: str) -> str:
        if key in self.misleading:
            raise InvalidAttributeError(self.misleading[key])
        return self.options.get(key, default)

    def _parse(self, key: str, form: re.Pattern[str], noun: str, several: bool = False) -> list[float]:
        if key not in self.options:
            raise MissingAttributeError(f"it has no {key!r}.")
        text = self.text(key, "")
        parts = text.split(",") if several else [text.rstrip(",")]
        if not all(form.fullmatch(part) and abs(float(part)) <= MAX_SETTING for part in parts):
            raise InvalidAttributeError(f"{key} is {text!r:.40}, not {noun} up to {MAX_SETTING}.")
        return list(map(float, parts))

    def numbers(self, key: str) -> list[float]:
        return self._parse(key, _NUMBER, "numbers", several=True)

    def integers(self, key: str) -> list[int]:
        return list(map(int, self._parse(key, _WHOLE_NUMBER, "whole numbers", several=True)))

    def number(self, key: str, default: float) -> float:
        return self._parse(key, _NUMBER, "a number")[0] if key in self.options else float(default)

    def integer(self, key: str, default: int, least: int = 1) -> int:
        value = int(self._parse(key, _WHOLE_NUMBER, "a whole number")[0]) if key in self.options else default
        if value < least:
            raise InvalidAttributeError(f"{key} is {value}, and must be at least {least}.")
        return value

    def flag(self, key: str) -> bool:
        return self.integer(key, 0, least=0) != 0

    def strides(self) -> list[int]:
        return [self.integer(key, self.integer("stride", 1)) for key in ("stride_y", "stride_x")]


def _as_darknet_sees(line: str) -> str:
    return re.sub(r"[ \t]", "", line)


def _misreading(line: str, key: str, value: str) -> str | None:
    """What Darknet does, if not what the line seems to say. It knows no capitals, quotes or late comments."""
    its_key, _, its_value = _as_darknet_sees(line).partition("=")
    if its_key != key:
        return "ignores it"
    if key == "activation":
        return None if value in (its_value, "relu") else "runs relu for it"
    if key in ("layers", "from") and its_value.count(",") != value.count(","):
        return "reads on into its comment"
    return None if its_value.lower().startswith(value) else "misreads its value"


def read_cfg(path: Path) -> list[Section]:
    failure = f"Framework cannot load the Darknet model {path.name!r}"
    if path.stat().st_size > MAX_CFG_BYTES:
        raise InputError(f"{failure}: it is over the limit of 1 MiB for a .cfg file.")
    sections: list[Section] = []
    darknet_reads_section = False  # if not, no model was trained by Darknet's reading of its lines
    for number, raw in enumerate(re.split(r"\r\n?|\n", decode(path.read_bytes())), start=1):
        line = re.sub(r"[#;].*|[\s\x1a\"']+", "", raw).lower()
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1], number))
            darknet_reads_section = _as_darknet_sees(raw) == line
        elif equals and sections:
            if key in sections[-1].options:  # Darknet takes the first
                continue
            # A last comma is harmless after anchors. In a list of layers, Darknet takes it for layer 0.
            sections[-1].options[key] = value.rstrip(",") if key == "anchors" else value
            if darknet_reads_section and (misreading := _misreading(raw, key, value)):
                sections[-1].misleading[key] = (
                    f"line {number} is {raw.strip()!r:.60}, but Darknet {misreading}. Write what the model was "
                    "trained with, in lower case, with no quotes and no comment."
                )
        elif line:
            raise InputError(f"{failure}: line {number} is not a [section], a key=value or a comment: {raw!r:.60}")
    if len(sections) < 2 or sections[0].kind not in ("net", "network"):
        raise InputError(f"{failure}: it must have a [net] section, and then layers.")
    if sections[0].misleading.keys() & {"channels", "height", "width"}:  # Darknet cannot load this file at all
        for section in sections:
            section.misleading.clear()
    return sections


class Weights:
    """Hands out the file's values in order. Past its end it goes on counting, and gives zeros that take no memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.used = path, 0
        with path.open("rb") as file:
            head = file.read(16)
        if len(head) < 16:
            raise InputError(f"Framework cannot load {path.name!r}: it is too short to hold a Darknet header.")
        major, minor, revision = struct.unpack_from("<3i", head)
        self.from_alexeyab = (major, minor, revision) == _ALEXEYAB_VERSION
        self.transposed = major > 1000 or minor > 1000  # the matrices of connected layers
        self.start = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16  # "images seen" became wider
        self.bytes = max(0, path.stat().st_size - self.start)
        self.values = np.memmap(path, "<f4", "r", self.start, self.bytes // 4) if self.bytes >= 4 else np.zeros(0, "f4")

    def take(self, *shape: int) -> np.ndarray:
        start, self.used = self.used, self.used + math.prod(shape)
        if self.used > len(self.values):
            return np.zeros((1,) * len(shape), np.float32)
        return np.asarray(self.values[start : self.used]).reshape(shape)

    def rewind(self, cfg: Path) -> None:
        """After a pass over every layer."""
        if self.used * 4 != self.bytes:
            raise InputError(
                f"{cfg.name!r} needs {self.used} weights, but {self.path.name!r} holds {self.bytes // 4}"
                f"{' and a part of one' * bool(self.bytes % 4)}. It is truncated, or belongs to another .cfg file."
            )
        self.used = 0
