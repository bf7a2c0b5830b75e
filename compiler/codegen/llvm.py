"""What LLVM is told of a CPU, and what it knows of those that the options mcpu and mattr name."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm.target import codegen

from compiler.errors import InputError, did_you_mean
from compiler.targets import Cpu
from compiler.targets.cpus import FAMILIES

_LLVM_SPELLING = {"bmi1": "bmi", "vfpv3": "vfp3d16", "vfpv4": "vfp4"}
_AARCH64_SPELLING = {"fp16": "fullfp16"}
# Asking for one of these asks for the first row to have it: every such CPU has the rest.
_HEADLINES = (
    "avx2",
    "avx512f",
    "avxvnni",
    "avx512vnni",
    "avx512bf16",
    "amx-int8",
    "amx-bf16",
    "dotprod",
    "bf16",
    "i8mm",
)


def llvm_target(cpu: Cpu) -> Any:
    names = {"kind": "llvm", "mtriple": cpu.architecture.llvm_triple, "mcpu": cpu.llvm_name}
    optional = dict.fromkeys(f"+{instruction.feature}" for instruction in cpu.dot_products if instruction.feature)
    return tvm.target.Target(names | {"mattr": [*cpu.llvm_features, *optional], **dict(cpu.architecture.llvm_settings)})


def _features(cpu: Cpu) -> set[str]:
    return set(codegen.llvm_get_cpu_features(llvm_target(cpu)))


def _unknown(option: str, name: str, known: Collection[str], cpu: Cpu) -> InputError:
    hint = did_you_mean(name, known)
    return InputError(f"The compiler option {option} has {name!r}, which is unknown for {cpu.architecture.name}.{hint}")


def _spelled(cpu: Cpu, feature: str) -> str:
    return (_LLVM_SPELLING | (_AARCH64_SPELLING if cpu.architecture.name == "aarch64" else {})).get(feature, feature)


def _check_attributes(cpu: Cpu, attributes: Sequence[str], models: Sequence[str]) -> None:
    unseen, known = {attribute[1:] for attribute in attributes}, set()
    for model in ("", *reversed(models)):  # LLVM lists features only by CPU
        known |= _features(replace(cpu, llvm_name=model) if model else cpu)
        if unseen <= known:
            return
    raise _unknown("mattr", min(unseen - known), known, cpu)


def choose_cpu(cpu: Cpu, mcpu: str | None, mattr: Sequence[str]) -> Cpu:
    """The best of our rows whose instructions that CPU has, so that the check at load covers all that is used."""
    models = list(codegen.llvm_get_cpu_archlist(llvm_target(cpu)))
    if mcpu and mcpu not in models:
        raise _unknown("mcpu", mcpu, models, cpu)
    attributes = [attribute[0] + _spelled(cpu, attribute[1:]) for attribute in mattr]
    _check_attributes(cpu, attributes, models)

    rows, added = FAMILIES[cpu.architecture.name], []
    for name in (attribute[1:] for attribute in attributes if attribute[0] == "+"):
        row = next((row for row in reversed(rows) if name in _HEADLINES and name in row.features), None)
        added += [f"+{_spelled(cpu, feature)}" for feature in row.features] if row else []
    named = replace(cpu, llvm_name=mcpu, llvm_features=()) if mcpu else cpu
    own = [] if mcpu else [f"+{_spelled(cpu, feature)}" for feature in cpu.features]
    present = _features(
        replace(named, dot_products=(), llvm_features=(*named.llvm_features, *own, *added, *attributes))
    )
    for row in rows:
        if all(_spelled(cpu, feature) in present for feature in row.features):
            same = set(row.features) == set(cpu.features)
            return cpu if same else row.under(cpu.architecture)
    needed = ", ".join(rows[-1].features)
    raise InputError(f"The CPU that mcpu and mattr describe lacks {needed}, which {cpu.architecture.name} code needs.")
