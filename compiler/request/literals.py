"""Reads the JSON-like text of configs and options, in the forms that guides, shells and editors leave it."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compiler.system.text import decode

MAX_CHARACTERS = 1 << 18
FILE_NAME = re.compile(r"[\s\ufeff]*@(.*)", re.DOTALL)  # whatever `read_literal` would take for one
_WORDS = {"null": None, "true": True, "false": False}
_PLAIN = str.maketrans({0x201C: '"', 0x201D: '"', 0x2018: "'", 0x2019: "'", 0xA0: " ", 0x2212: "-"})


class LiteralError(ValueError):
    pass


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    pairs = list(pairs)
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise LiteralError(f"the key {repeated[0]!r} appears twice")
    return dict(pairs)


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=word):  # a shell may have eaten the quotes
            return _WORDS.get(word, word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return _unique(zip(map(_value, keys), map(_value, values), strict=True))
    raise SyntaxError


def _parse(text: str) -> Any:
    problem = ""
    unescaped = re.sub(r"\\+([\"'])", r"\1", text)
    for attempt in dict.fromkeys([text, unescaped, unescaped.translate(_PLAIN)]):
        try:
            return json.loads(attempt, object_pairs_hook=_unique)
        except LiteralError:
            raise
        except (ValueError, RecursionError) as error:
            problem = problem or str(error)
        try:
            with warnings.catch_warnings(action="ignore"):
                return _value(ast.parse(attempt, mode="eval").body)
        except LiteralError:
            raise
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
    if len(text) > 2 and text[0] == text[-1] in "\"'" and text[1] in "{[(":
        return _parse(text[1:-1])
    raise LiteralError(f"{text[:80]!r} is not valid JSON ({problem})")


def read_literal(text: str) -> Any:
    """`@path` reads a file. Blank text gives None."""
    text = text.lstrip("\ufeff").strip()
    if text.startswith("@"):
        try:
            with Path(text[1:]).expanduser().open("rb") as file:
                text = decode(file.read(4 * MAX_CHARACTERS + 4)).strip().rstrip("\x1a")
        except (OSError, RuntimeError, ValueError) as error:
            raise LiteralError(f"cannot read {text[1:]!r} ({getattr(error, 'strerror', error)})") from error
        if not text:
            raise LiteralError("the file is empty")
    if len(text) > MAX_CHARACTERS:
        raise LiteralError(f"it is longer than the limit of {MAX_CHARACTERS} characters")
    value = _parse(text) if text else None
    # Text that was encoded twice, as in a job file.
    return _parse(value.strip()) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
