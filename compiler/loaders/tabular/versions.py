"""The versions of the libraries that write tabular models."""

from __future__ import annotations

import re
from typing import TypeAlias

from compiler.errors import InputError

Version: TypeAlias = tuple[int, ...]


def parse_version(text: str) -> Version:
    """The leading numbers: "1.3.0.post0" is (1, 3, 0), and "1.10.dev0" is (1, 10)."""
    numbers = re.match(r"\d+(\.\d+){0,2}", text)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def show_version(version: Version) -> str:
    return ".".join(map(str, version))


def refuse_newer(library: str, saved_by: Version, newest: Version) -> None:
    """A minor release may give the same fields a new meaning, and nothing in the file would show it."""
    if saved_by[:2] > newest:
        raise InputError(
            f"The model was saved by {library} {show_version(saved_by)}, and the newest version that neo-compile "
            f"knows is {show_version(newest)}. Upgrade neo-compile, or train with {library} {show_version(newest)}."
        )
