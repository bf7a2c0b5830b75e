"""Sizes and other amounts, as options and job files give them. Each function raises ValueError."""

from __future__ import annotations

import math
import re

MIB = 1 << 20
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?) *(?:([kmgt])(i?)b?|(b))?")


def read_size(given: object, bare_unit: int = 1) -> int:
    """In bytes. `25MB` counts in thousands, and `25MiB` or `25Mi` in 1024s."""
    if not (found := _SIZE.fullmatch(str(given).strip().lower()[:64])):
        raise ValueError(f"{given!r:.40} is not a size, such as 25MB or 2GiB")
    number, prefix, binary, in_bytes = found.groups()
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1 if in_bytes else bare_unit
    return round(float(number) * unit)


def read_memory(given: object) -> int:
    """In MiB, which a bare number means too."""
    if (size := read_size(given, MIB)) < MIB:
        raise ValueError(f"{given!r:.40} is less than 1 MiB")
    return size // MIB


def read_amount(given: object) -> float:
    try:
        if 0 <= (number := float(str(given))) < math.inf:
            return number
    except ValueError:
        pass
    raise ValueError(f"{given!r:.40} is not a number from 0 up")


def read_duration(given: object) -> float:
    if not (number := read_amount(given)):
        raise ValueError("it must be more than 0")
    return number


def show_size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
