"""Wraps `two_block_steps.s` in a function of LLVM's, which a kernel can call."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from string import Template

from tvm import tirx
from tvm.tirx.script import builder as T

from compiler.kernels import vectors as v
from compiler.kernels.builder import Registers
from compiler.kernels.vectors import Expr, Index

ROWS = 6
PANEL = 16
WORDS = 4  # of the depth
_TOTALS = range(ROWS * PANEL // 4)
_ARGUMENTS = ("weights", "offset", *(f"row{i}" for i in range(ROWS)))
_PARTS = {"smmla": "16b", "bfmmla": "8h"}
_VECTOR = "<4 x i32>"


def _assembly(instruction: str) -> str:
    """As a string of LLVM's, in which operands have numbers. The arguments follow the totals, out and then in."""
    numbers = {name: f"${number}" for number, name in enumerate(_ARGUMENTS, start=2 * len(_TOTALS))}
    source = re.sub(r"//.*\n", "", Path(__file__).with_suffix(".s").read_text())
    text = Template(source).substitute(numbers, instruction=instruction, parts=_PARTS[instruction])
    return text.replace("\\", "\\\\").replace("\n", "\\0A")


def definition(instruction: str) -> AbstractContextManager[object]:
    """What a kernel must be inside, once, to use `add_products`."""
    results = "{" + ", ".join(_VECTOR for _ in _TOTALS) + "}"
    arguments = ", ".join(f"i64 %{name}" for name in _ARGUMENTS)
    totals = ", ".join(f"{_VECTOR} %old{i}" for i in _TOTALS)
    constraints = [*(f"={{v{i}}}" for i in _TOTALS), *map(str, _TOTALS), *("r" for _ in _ARGUMENTS)]
    constraints += [*(f"~{{v{i}}}" for i in range(len(_TOTALS), 32)), "~{memory}"]
    lines = [
        f"define void @neo_two_block_steps(ptr %totals, {arguments}) alwaysinline {{",
        *(f"%at{i} = getelementptr {_VECTOR}, ptr %totals, i64 {i}" for i in _TOTALS),
        *(f"%old{i} = load {_VECTOR}, ptr %at{i}" for i in _TOTALS),
        f'%new = call {results} asm "{_assembly(instruction)}", "{",".join(constraints)}"({totals}, {arguments})',
        *(f"%new{i} = extractvalue {results} %new, {i}" for i in _TOTALS),
        *(f"store {_VECTOR} %new{i}, ptr %at{i}" for i in _TOTALS),
        "ret void }",
    ]
    return T.attr(0, "pragma_import_llvm", "\n".join(lines))


def add_products(totals: Registers, weights: Expr, rows: Sequence[Expr], offset: Index) -> None:
    """`weights` and `rows` are addresses, and the `offset` into the rows is in bytes."""
    T.evaluate(tirx.call_extern("void", "neo_two_block_steps", totals.address(), weights, v.index(offset), *rows))
