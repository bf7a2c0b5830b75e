"""From a name to a row."""

from __future__ import annotations

import re

from compiler.errors import InputError, did_you_mean
from compiler.targets.host import host_cpu
from compiler.targets.table import ACCELERATOR_NAMES, DEVICES, PLATFORMS, REFUSALS, Refusal, Target

_INSTANCE_TYPE = re.compile(r"^ML\.([\w-]+)(?:\.(?:\d*X?LARGE|MEDIUM))?$")  # such as ml.c5.xlarge


def all_targets() -> list[Target]:
    return [Target("host", host_cpu(), "This machine"), *DEVICES, *PLATFORMS]


def _refusal(name: str) -> Refusal | None:
    listed = {refusal.name.upper(): refusal for refusal in REFUSALS}
    for accelerator in ACCELERATOR_NAMES:
        if (plain := name.removesuffix(f"_{accelerator}")) != name and plain in (target.name for target in PLATFORMS):
            why = (
                "NNA names no particular accelerator"
                if accelerator == "NNA"
                else f"{plain} has no {accelerator} driver"
            )
            return Refusal(name, why, plain)
        if plain in listed:
            return listed[plain]
    return None


def find_target(name: str) -> Target:
    known = {target.name.upper(): target for target in all_targets()}
    wanted = _INSTANCE_TYPE.sub(r"ML_\1", name.strip().upper())
    if wanted in known:
        return known[wanted]
    if refusal := _refusal(wanted):
        raise InputError(
            f"Unsupported target {name!r}: {refusal.reason}. The nearest target that works is {refusal.nearest}."
        )
    hint = did_you_mean(wanted, {key: target.name for key, target in known.items()}, " Did you mean {}?")
    raise InputError(f"Unsupported target {name!r}.{hint} `neo-compile targets` lists them.")
