"""Neo's CompilerOptions."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from compiler.errors import InputError
from compiler.request.frameworks import Framework
from compiler.request.literals import LiteralError, read_literal
from compiler.targets import Device, Target

_TENSORFLOW = (Framework.TENSORFLOW, Framework.TENSORFLOW2)
# The frameworks that each applies to. Elsewhere it is ignored, so that a job that was written for Neo still runs.
_OPTIONS: dict[str, tuple[Framework, ...]] = {
    "dtype": (Framework.PYTORCH,),
    "output_names": _TENSORFLOW,
    "signature_def_key": _TENSORFLOW,
    "best_iteration": (Framework.XGBOOST,),
    "num_parallel_tree": (Framework.XGBOOST,),
    "darknet_outputs": (Framework.DARKNET,),
    **dict.fromkeys(
        ("mcpu", "mattr", "gpu-code", "cuda-ver", "ANDROID_PLATFORM", "winograd"), ()
    ),  # these go by the target
    **dict.fromkeys(("trt-ver", "JETPACK_VERSION", "class_labels", "precision_mode", "PLATFORM"), ()),
}
_OLDEST_ANDROID, _OLDEST_CUDA = 21, 9


def _spelling(key: Any) -> str:
    return str(key).strip().lower().replace("_", "-")


def read_options(given: Any) -> dict[str, Any]:
    """From text, a dict or None. Keys come back as Neo spells them."""
    try:
        value = read_literal(given) if isinstance(given, str) else given
    except LiteralError as error:
        raise InputError(f"Cannot load CompilerOptions: {error}.") from error
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"CompilerOptions must be a JSON object, not {value!r:.60}.")
    known = {_spelling(key): key for key in _OPTIONS}
    options = {}
    for given_key, setting in value.items():
        if (key := known.get(_spelling(given_key))) is None:
            near = difflib.get_close_matches(_spelling(given_key), known, n=1)
            hint = f" Did you mean {known[near[0]]!r}?" if near else ""
            raise InputError(f"CompilerOptions has the unknown key {given_key!r}.{hint}")
        options[key] = setting
    allows_winograd(options)
    return options


def allows_winograd(options: Mapping[str, Any]) -> bool:
    word = str(options.get("winograd", True)).strip().lower()
    if word not in ("true", "false", "1", "0", "on", "off"):
        raise InputError(f"The compiler option winograd is {options['winograd']!r:.40}; it should be true or false.")
    return word in ("true", "1", "on")


def _number(options: Mapping[str, Any], key: str, pattern: str, example: str, least: int = 0) -> int | None:
    if key not in options:
        return None
    if not (found := re.fullmatch(pattern, str(options[key]).strip().lower())) or int(found[1]) < least:
        raise InputError(f"The compiler option {key} is {options[key]!r:.40}; it should be {example}.")
    return int(found[1])


def cpu_options(options: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """mcpu, and mattr as signed names."""
    given = options.get("mattr") or []
    words = re.findall(r"[^\s,]+", ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given))
    mattr = [word.lower() if word[0] in "+-" else f"+{word.lower()}" for word in words]
    return str(options.get("mcpu") or "").strip().lower() or None, mattr


def _for_target(target: Target) -> set[str]:
    cuda = {"gpu-code", "cuda-ver"} if target.gpu and target.gpu.device is Device.CUDA else set()
    android = {"ANDROID_PLATFORM"} if target.cpu.architecture.system == "Android" else set()
    return {"mcpu", "mattr", "winograd", *cuda, *android}


def with_options(target: Target, options: Mapping[str, Any]) -> Target:
    """All but mcpu and mattr, which need LLVM."""
    options = {key: value for key, value in options.items() if key in _for_target(target)}
    levels = f"an API level from {_OLDEST_ANDROID} up"
    _number(options, "ANDROID_PLATFORM", r"(?:android-)?(\d{2})", levels, _OLDEST_ANDROID)  # one build serves them all
    code = _number(options, "gpu-code", r"(?:sm_?|compute_)?(\d{2,3})", "like 'sm_72'")
    version = _number(options, "cuda-ver", r"(\d{1,2})(\.\d+)*", f"like '10.2', from {_OLDEST_CUDA}.0 up", _OLDEST_CUDA)
    if gpu := target.gpu:
        return replace(target, gpu=replace(gpu, code=code or gpu.code, cuda_version=version or gpu.cuda_version))
    return target


def notes_on(options: Mapping[str, Any], framework: Framework, target: Target) -> list[str]:
    idle = [key for key in options if framework not in _OPTIONS[key] and key not in _for_target(target)]
    return [f"The compiler option {key!r} has no effect on this job." for key in idle]
