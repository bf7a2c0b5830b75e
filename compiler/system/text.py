"""Turns the bytes of files and requests into text."""

from __future__ import annotations

import codecs
import math

# In order of preference. PowerShell writes UTF-16, and Excel and older editors Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_OPENING_BYTES = 1 << 16


class NotTextError(UnicodeError):
    def __str__(self) -> str:
        return "it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252"


def decode_and_name(data: bytes) -> tuple[str, str]:
    """The text without its byte-order mark, and Python's name for its encoding."""
    from charset_normalizer import from_bytes  # here, so that `--help` does not wait for it

    # The library's scores are made for prose, and would take a short UTF-8 cell such as "5€" for Windows-1252.
    # So it scores as little as it can, and we take the first encoding that it finds valid.
    valid = from_bytes(data, 1, 1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    if not valid:
        raise NotTextError
    match = min(valid, key=lambda match: _ENCODINGS.index(match.encoding))
    return str(match), codecs.lookup(match.encoding).name


def decode(data: bytes, stated: str | None = None) -> str:
    """`stated` is the encoding that a user or a protocol gives."""
    return data.decode(stated).removeprefix("\ufeff") if stated else decode_and_name(data)[0]


def whole_characters(start: bytes) -> bytes:
    """A file's first bytes, cut where no character is split in any of the encodings."""
    ends = range(len(start) // 4 * 4, 0, -4)
    return start[: next((end for end in ends if start[end - 2 : end].isascii()), 0)]


def opening_text(data: bytes) -> str:
    """How a file starts, to tell its format by. It is empty for a file that is not text."""
    try:
        return decode(data if len(data) < _OPENING_BYTES else whole_characters(data[:_OPENING_BYTES]))
    except NotTextError:
        return ""
