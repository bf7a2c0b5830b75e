"""Fills in the kernels' templates, which are the files in `c/`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Template

from compiler.ir.sizes import Size


@dataclass(frozen=True)
class Schedule:
    """A kernel's statements, and how many groups of threads run them."""

    body: str
    groups: Size


@cache
def template(name: str) -> str:
    source = (Path(__file__).parent / "c" / name).read_text()
    return re.sub(r"(?s)/\*.*?\*/", "", source)


def fill(file: str, **values: object) -> str:
    texts = {name: int(value) if isinstance(value, bool) else value for name, value in values.items()}
    return Template(template(f"{file}.cl")).substitute(texts)
