"""Joins the modules of `compiler/runtime` into the one `neo_runtime.py` that an artifact carries."""

from __future__ import annotations

import ast
from pathlib import Path

from compiler import runtime


def _is_internal(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith(("compiler.", "__future__"))


def standalone_runtime() -> str:
    """The modules share one namespace there, so no two may define one name."""
    parts = [f'"""{runtime.__doc__}"""\n\nfrom __future__ import annotations\n']
    for name in runtime.MODULES:
        text = Path(runtime.__file__).with_name(name).read_text("utf-8")
        docstring, *statements = ast.parse(text).body
        dropped = [docstring, *filter(_is_internal, statements)]
        numbers = {line for it in dropped for line in range(it.lineno, (it.end_lineno or it.lineno) + 1)}
        kept = (line for number, line in enumerate(text.splitlines(keepends=True), 1) if number not in numbers)
        parts.append(f"\n# ---- {name} ----\n\n" + "".join(kept).lstrip())
    return "".join(parts)
