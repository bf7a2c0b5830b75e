"""Emits a dot-product instruction: it multiplies vectors of packed words, and adds each word's products to a total."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from string import Template

from tvm import tirx
from tvm.tirx.script import builder as T

from compiler.kernels import vectors as v
from compiler.kernels.vectors import Expr
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct, Form

# By the number of lanes: the feature that x86 needs for that width, and LLVM's names for two instructions.
_X86_FEATURES = {4: None, 8: "avx2", 16: "avx512bw"}
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def _intrinsic(name: str, result: Expr, *arguments: Expr) -> Expr:
    """Calls LLVM's intrinsic, whose type is that of `result`."""
    return tirx.call_llvm_pure_intrin(str(result.ty), f"llvm.{name}", *arguments)


def _as_parts(words: Expr, dtype: str, count: int) -> Expr:
    return tirx.reinterpret(v.vector_type(dtype, v.lanes_of(words) * count), words)


def _pmaddwd(data: Expr, weights: Expr, total: Expr) -> Expr:
    halves = (_as_parts(words, "int16", 2) for words in (data, weights))
    return tirx.Add(total, _intrinsic(f"x86.{_PMADDWD[v.lanes_of(total)]}", total, *halves))


def _pmaddubsw(data: Expr, weights: Expr, total: Expr) -> Expr:
    lanes = v.lanes_of(total)
    ones = v.constant(1, "int16", 2 * lanes)
    pairs = _intrinsic(f"x86.{_PMADDUBSW[lanes]}", ones, _as_parts(data, "int8", 4), _as_parts(weights, "int8", 4))
    return tirx.Add(total, _intrinsic(f"x86.{_PMADDWD[lanes]}", total, pairs, ones))


def _vpdpbusd(data: Expr, weights: Expr, total: Expr) -> Expr:
    name = f"x86.avx512.vpdpbusd.{32 * v.lanes_of(total)}"
    return _intrinsic(name, total, total, _as_parts(data, "int8", 4), _as_parts(weights, "int8", 4))


def _vpdpwssd(data: Expr, weights: Expr, total: Expr) -> Expr:
    name = f"x86.avx512.vpdpwssd.{32 * v.lanes_of(total)}"
    return _intrinsic(name, total, total, _as_parts(data, "int16", 2), _as_parts(weights, "int16", 2))


def _smmla(data: Expr, weights: Expr, total: Expr) -> Expr:
    return _intrinsic("aarch64.neon.smmla", total, total, _as_parts(data, "int8", 4), _as_parts(weights, "int8", 4))


def _sdot(data: Expr, weights: Expr, total: Expr) -> Expr:
    return _intrinsic("aarch64.neon.sdot", total, total, _as_parts(weights, "int8", 4), _as_parts(data, "int8", 4))


def _bfloat16_dot(data: Expr, weights: Expr, total: Expr) -> Expr:
    """TVM cannot spell LLVM's bfloat type, so this calls the function that `definitions` provides."""
    return tirx.call_pure_extern(str(total.ty), "neo_bfloat16_dot", total, data, weights)


_EMITTERS: dict[str, Callable[[Expr, Expr, Expr], Expr]] = {
    "pmaddwd": _pmaddwd,
    "pmaddubsw": _pmaddubsw,
    "vpdpbusd": _vpdpbusd,
    "vpdpwssd": _vpdpwssd,
    "vdpbf16ps": _bfloat16_dot,
    "sdot": _sdot,
    "smmla": _smmla,
    "bfdot": _bfloat16_dot,
    "bfmmla": _bfloat16_dot,
}
_BFLOAT16_ON_ARM = {"bfdot": "aarch64.neon.bfdot.v4f32.v8bf16", "bfmmla": "aarch64.neon.bfmmla"}


def is_native(instruction: DotProduct, cpu: Cpu, lanes: int) -> bool:
    if instruction.name not in (own.name for own in cpu.dot_products):
        return False
    if instruction.name not in _EMITTERS:
        return False
    if cpu.architecture.name == "aarch64":
        return lanes == 4
    return lanes in _X86_FEATURES and _X86_FEATURES[lanes] in (None, *cpu.features)


def definitions(instruction: DotProduct | None, cpu: Cpu, lanes: int) -> AbstractContextManager[object]:
    """What a kernel must be inside, once, to use `multiply_add`."""
    if not instruction or instruction.data != "bfloat16" or not is_native(instruction, cpu, lanes):
        return nullcontext()
    name = _BFLOAT16_ON_ARM.get(instruction.name, f"x86.avx512bf16.dpbf16ps.{32 * lanes}")
    source = Template(Path(__file__).with_name("bfloat16_dot.ll").read_text())
    return T.attr(0, "pragma_import_llvm", source.substitute(name=name, lanes=lanes, parts=2 * lanes))


def _part(word: Expr, number: int, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return v.reinterpret(word & v.like(-1 << 16, word) if number else word << v.like(16, word), "float32")
    shifted = word >> v.like(number * (16 if dtype == "int16" else 8), word)
    return v.convert(v.convert(shifted, dtype), "int32")


def _in_parts(instruction: DotProduct, data: Expr, weights: Expr, total: Expr) -> Expr:
    for number in range(instruction.count):
        product = tirx.Mul(_part(data, number, instruction.data), _part(weights, number, instruction.weights))
        total = v.bind(tirx.Add(total, product))
    return total


def multiply_add(instruction: DotProduct, cpu: Cpu, data: Expr, weights: Expr, total: Expr) -> Expr:
    """On a CPU without the instruction, as when another target's kernels are checked here, it is done in parts."""
    if is_native(instruction, cpu, v.lanes_of(total)):
        return _EMITTERS[instruction.name](data, weights, total)
    if instruction.form is not Form.BLOCKS:
        return _in_parts(instruction, data, weights, total)
    for word in (0, 1):  # each operand is two rows of two words, and the totals are their four products
        rows = v.bind(tirx.Shuffle([data], [word, word, word + 2, word + 2]))
        columns = v.bind(tirx.Shuffle([weights], [word, word + 2] * 2))
        total = _in_parts(instruction, rows, columns, total)
    return total
