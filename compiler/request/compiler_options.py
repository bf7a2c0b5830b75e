"""Reads Neo's CompilerOptions into a record, and applies those that change the target."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from compiler.errors import InputError, did_you_mean
from compiler.request.frameworks import Framework
from compiler.request.literals import LiteralError, read_literal
from compiler.targets import Device, Target

_TENSORFLOW = (Framework.TENSORFLOW, Framework.TENSORFLOW2)
_TARGET_OPTIONS = ("mcpu", "mattr", "gpu-code", "cuda-ver", "ANDROID_PLATFORM", "winograd")
# The frameworks that each applies to. Elsewhere it is ignored, so that a job that was written for Neo still runs.
_OPTIONS: dict[str, tuple[Framework, ...]] = {
    "dtype": (Framework.PYTORCH,),
    "output_names": _TENSORFLOW,
    "signature_def_key": _TENSORFLOW,
    "best_iteration": (Framework.XGBOOST,),
    "num_parallel_tree": (Framework.XGBOOST,),
    "category_columns": (Framework.LIGHTGBM,),
    "darknet_outputs": (Framework.DARKNET,),
    **dict.fromkeys(_TARGET_OPTIONS, ()),
    **dict.fromkeys(("trt-ver", "JETPACK_VERSION", "class_labels", "precision_mode", "PLATFORM"), ()),
}
_OLDEST_ANDROID, _OLDEST_CUDA = 21, 9


@dataclass(frozen=True)
class CompilerOptions:
    """A job's options. A loader checks the values of its own, since under another framework they are ignored."""

    given: Mapping[str, object] = field(default_factory=dict)  # under Neo's spelling, as compiled.meta records them
    dtype: str | None = None
    output_names: tuple[str, ...] = ()
    signature_def_key: str | None = None
    best_iteration: bool = False
    num_parallel_tree: str = ""
    category_columns: tuple[str, ...] = ()
    darknet_outputs: str = "decoded"
    mcpu: str | None = None
    mattr: tuple[str, ...] = ()  # each starts with + or -
    winograd: bool = True

    @property
    def for_loaders(self) -> dict[str, object]:
        """The given options that can change how a model is loaded."""
        return {key: value for key, value in self.given.items() if key not in _TARGET_OPTIONS}


def _spelling(key: object) -> str:
    return str(key).strip().lower().replace("_", "-")


def _respelled(given: object) -> dict[str, object]:
    try:
        value = read_literal(given) if isinstance(given, str) else given
    except LiteralError as error:
        raise InputError(f"Cannot load CompilerOptions: {error}.") from error
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"CompilerOptions must be a JSON object, not {value!r:.60}.")
    known = {_spelling(key): key for key in _OPTIONS}
    for key in value:
        if _spelling(key) not in known:
            raise InputError(f"CompilerOptions has the unknown key {key!r}.{did_you_mean(_spelling(key), known)}")
    return {known[_spelling(key)]: setting for key, setting in value.items()}


def _items(value: object) -> list[str]:
    """Reads a list, or text whose items are separated by commas."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(str, value))
    return [item.strip() for item in str(value).split(",")] if value else []


def read_options(given: object) -> CompilerOptions:
    """Reads the options from text, a dict or None."""
    options = _respelled(given)
    winograd = str(options.get("winograd", True)).strip().lower()
    if winograd not in ("true", "false", "1", "0", "on", "off"):
        raise InputError(f"The compiler option winograd is {options['winograd']!r:.40}; it should be true or false.")
    dtype = options.get("dtype")
    features = re.findall(r"[^\s,]+", ",".join(_items(options.get("mattr"))).lower())
    return CompilerOptions(
        given=options,
        dtype=str(getattr(dtype, "__name__", dtype)) if dtype else None,
        output_names=tuple(_items(options.get("output_names"))),
        signature_def_key=str(options["signature_def_key"]) if "signature_def_key" in options else None,
        best_iteration=str(options.get("best_iteration")).lower() in ("true", "1"),
        num_parallel_tree=str(options.get("num_parallel_tree", "")).strip(),
        category_columns=tuple(_items(options.get("category_columns"))),
        darknet_outputs=str(options.get("darknet_outputs", "decoded")).lower(),
        mcpu=str(options.get("mcpu") or "").strip().lower() or None,
        mattr=tuple(feature if feature[0] in "+-" else f"+{feature}" for feature in features),
        winograd=winograd in ("true", "1", "on"),
    )


def _number(options: Mapping[str, object], key: str, pattern: str, example: str, least: int = 0) -> int | None:
    if key not in options:
        return None
    found = re.fullmatch(pattern, str(options[key]).strip().lower())
    if not found or int(found[1]) < least:
        raise InputError(f"The compiler option {key} is {options[key]!r:.40}; it should be {example}.")
    return int(found[1])


def _for_target(target: Target) -> set[str]:
    cuda = {"gpu-code", "cuda-ver"} if target.gpu and target.gpu.device is Device.CUDA else set()
    android = {"ANDROID_PLATFORM"} if target.cpu.architecture.system == "Android" else set()
    return {"mcpu", "mattr", "winograd", *cuda, *android}


def with_options(target: Target, options: CompilerOptions) -> Target:
    """Applies the options for Android and CUDA. Those for the CPU need LLVM, so the worker applies them."""
    given = {key: value for key, value in options.given.items() if key in _for_target(target)}
    levels = f"an API level from {_OLDEST_ANDROID} up"
    _number(given, "ANDROID_PLATFORM", r"(?:android-)?(\d{2})", levels, _OLDEST_ANDROID)  # one build serves them all
    code = _number(given, "gpu-code", r"(?:sm_?|compute_)?(\d{2,3})", "like 'sm_72'")
    version = _number(given, "cuda-ver", r"(\d{1,2})(\.\d+)*", f"like '10.2', from {_OLDEST_CUDA}.0 up", _OLDEST_CUDA)
    if gpu := target.gpu:
        return replace(target, gpu=replace(gpu, code=code or gpu.code, cuda_version=version or gpu.cuda_version))
    return target


def notes_on(options: CompilerOptions, framework: Framework, target: Target) -> list[str]:
    idle = [key for key in options.given if framework not in _OPTIONS[key] and key not in _for_target(target)]
    return [f"The compiler option {key!r} has no effect on this job." for key in idle]
