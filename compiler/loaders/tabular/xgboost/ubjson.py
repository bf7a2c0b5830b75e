"""Universal Binary JSON. An array of one numeric type is read as a numpy array."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

_NUMBERS = {b"i": ">b", b"U": ">B", b"I": ">h", b"l": ">i", b"L": ">q", b"d": ">f", b"D": ">d"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self.data) - self.at:
            raise EOFError
        self.at += size
        return self.data[self.at - size : self.at]

    def _skips(self, marker: bytes) -> bool:
        found = self.data.startswith(marker, self.at)
        self.at += found
        return found

    def _number(self, marker: bytes) -> Any:
        layout = _NUMBERS[marker]
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _length(self) -> int:
        return self._number(self._take(1))

    def _text(self) -> str:
        return self._take(self._length()).decode(errors="replace")

    def _array(self) -> Any:
        if self._skips(b"$"):
            dtype = np.dtype(_NUMBERS[self._take(1)])
            self._skips(b"#")
            return np.frombuffer(self._take(self._length() * dtype.itemsize), dtype)
        if self._skips(b"#"):
            return [self.value() for _ in range(self._length())]
        items = []
        while not self._skips(b"]"):
            items.append(self.value())
        return items

    def _object(self) -> dict[str, Any]:
        members = {}
        while not self._skips(b"}"):
            key = self._text()
            members[key] = self.value()
        return members

    def value(self) -> Any:
        marker = self._take(1)
        match marker:
            case b"{":
                return self._object()
            case b"[":
                return self._array()
            case b"S":
                return self._text()
        return _CONSTANTS[marker] if marker in _CONSTANTS else self._number(marker)


def read_ubjson(data: bytes) -> Any:
    return _Reader(data).value()
