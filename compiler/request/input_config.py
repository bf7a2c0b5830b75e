"""DataInputConfig: reading it, and reconciling it with the inputs that a model declares."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from compiler.artifact.signature import DTYPES, TensorSpec, show_shape
from compiler.errors import InputError, did_you_mean
from compiler.request.literals import LiteralError, read_literal

MAX_INPUT_ELEMENTS = 1 << 30
MAX_RANK = 32
DIMENSION_NAME = re.compile(r"[^\W\d][\w.\- ]*")
_EXAMPLE = '{"input": [1, 3, 224, 224]}'
_FREE = ("?", "none", "null", "")
_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}

Dimension: TypeAlias = int | str | None  # None is free and has no name


@dataclass(frozen=True)
class PartialSpec:
    """What a config or a model says of one input. None is unknown."""

    shape: tuple[Dimension, ...] | None
    dtype: str | None = None

    def to_json(self) -> Any:
        shape = [-1 if extent is None else extent for extent in self.shape or ()]
        return {"shape": shape, "dtype": self.dtype} if self.dtype else shape


@dataclass(frozen=True)
class InputConfig:
    inputs: dict[str, PartialSpec] = field(default_factory=dict)
    positional: bool = False  # it came as a list, so the names are ours

    def spelled_like(self, names: Collection[str], aliases: Mapping[str, str] | None = None) -> InputConfig:
        """TensorFlow's names mean the same with and without `:0`."""
        known = {alias.removesuffix(":0"): name for alias, name in {**(aliases or {}), **{n: n for n in names}}.items()}
        return InputConfig({known.get(n.removesuffix(":0"), n): s for n, s in self.inputs.items()}, self.positional)

    def without(self, names: Collection[str]) -> InputConfig:
        return InputConfig({name: spec for name, spec in self.inputs.items() if name not in names}, self.positional)

    def to_json(self) -> dict[str, Any]:
        return {name: spec.to_json() for name, spec in self.inputs.items()}


def _unreadable(why: str) -> InputError:
    return InputError(f"Cannot load DataInputConfig: {why}. It should look like {_EXAMPLE}.")


def _dimension(name: str, given: Any) -> Dimension:
    text = str(given).strip()
    if text.lower() in _FREE:
        return None
    try:
        number = float(text)
    except ValueError:
        if isinstance(given, str) and DIMENSION_NAME.fullmatch(text):
            return text
        number = math.nan
    if number > MAX_INPUT_ELEMENTS:
        raise InputError(f"Input {name!r} has the dimension {given!r:.40}, over the limit of {MAX_INPUT_ELEMENTS}.")
    if number.is_integer() and (number >= 1 or number == -1):
        return None if number == -1 else int(number)
    raise InputError(
        f"Input {name!r} has the dimension {given!r:.40} in DataInputConfig. "
        "A dimension is a whole number from 1 up, or -1 or a name to leave it free."
    )


def read_dtype(given: Any, owner: str) -> str:
    dtype = str(getattr(given, "__name__", given)).strip().lower().removeprefix("torch.")
    if (dtype := _TYPE_ALIASES.get(dtype, dtype)) not in DTYPES:
        raise InputError(f"{owner} has the type {dtype!r}. The types are: {', '.join(DTYPES)}.")
    return dtype


def _spec(name: Any, entry: Any) -> PartialSpec:
    if not isinstance(name, str):
        raise _unreadable(f"the input name {name!r} is not text")
    dtype = None
    if isinstance(entry, Mapping):
        if "shape" not in entry or set(entry) - {"shape", "dtype"}:
            raise _unreadable(f"input {name!r} has the keys {list(entry)}, where 'shape' and 'dtype' are expected")
        dtype = None if entry.get("dtype") is None else read_dtype(entry["dtype"], f"Input {name!r}")
        entry = entry["shape"]
    if not isinstance(entry, list | tuple):
        raise _unreadable(f"the shape of {name!r} is {entry!r:.60}, not a list")
    if len(entry) > MAX_RANK:
        raise InputError(f"Input {name!r} has {len(entry)} dimensions, over the limit of {MAX_RANK}.")
    shape = tuple(_dimension(name, extent) for extent in entry)
    _check_size(name, shape)
    return PartialSpec(shape, dtype)


def _check_size(name: str, shape: Sequence[Dimension]) -> None:
    if math.prod(extent for extent in shape if isinstance(extent, int)) > MAX_INPUT_ELEMENTS:
        raise InputError(
            f"Input {name!r} has the shape {show_shape(shape)}, over the limit of {MAX_INPUT_ELEMENTS} elements."
        )


def read_config(given: Any) -> InputConfig:
    """From text, a dict, a list or None."""
    try:
        value = read_literal(given) if isinstance(given, str) else given
    except LiteralError as error:
        raise _unreadable(str(error)) from error
    if value is None:
        return InputConfig()
    if isinstance(value, Mapping):
        return InputConfig({name: _spec(name, entry) for name, entry in value.items()})
    if not isinstance(value, list | tuple):
        raise InputError(f"DataInputConfig is not dictionary or list: {value!r:.60}. It should look like {_EXAMPLE}.")
    return InputConfig({f"input{i}": _spec(f"input{i}", entry) for i, entry in enumerate(value)}, positional=True)


def require_names(config: InputConfig, known: Collection[str] = ()) -> None:
    if config.positional and config.inputs:
        real = f" The model's inputs are: {', '.join(map(repr, known))}." if known else ""
        raise InputError(f"DataInputConfig may be a list only for PyTorch. Name each input, as in {_EXAMPLE}.{real}")


def _check_agreement(name: str, own: PartialSpec, asked: PartialSpec) -> None:
    if asked.dtype and own.dtype and asked.dtype != own.dtype:
        raise InputError(f"Input {name!r} is {asked.dtype} in DataInputConfig, but {own.dtype} in the model.")
    if own.shape is None or asked.shape is None:
        return
    both = f"Input {name!r} has the shape {show_shape(asked.shape)} in DataInputConfig, but {show_shape(own.shape)}"
    if len(own.shape) != len(asked.shape):
        raise InputError(f"{both} in the model: rank {len(asked.shape)} against rank {len(own.shape)}.")
    for axis, (have, want) in enumerate(zip(own.shape, asked.shape, strict=True)):
        if isinstance(have, int) and have != want:
            raise InputError(f"{both} in the model, which fixes axis {axis} at {have}.")


def resolve_inputs(declared: Mapping[str, PartialSpec], config: InputConfig) -> list[TensorSpec]:
    """The model's inputs, in its order. The config fills in what the model leaves open."""
    require_names(config, declared)
    chosen: dict[str, int | str] = {}  # what the config made of the model's dimension names
    for name, asked in config.inputs.items():
        if name not in declared:
            raise InputError(
                f"DataInputConfig names the input {name!r}, which the model does not have. Its inputs are: "
                f"{', '.join(map(repr, declared)) or 'none'}.{did_you_mean(name, list(declared))}"
            )
        _check_agreement(name, declared[name], asked)
        pairs = zip(declared[name].shape or (), asked.shape or (), strict=False)
        chosen |= {have: want for have, want in pairs if isinstance(have, str) and want is not None}

    specs = []
    for name, own in declared.items():
        asked = config.inputs.get(name, PartialSpec(None))
        if (known := own.shape if asked.shape is None else asked.shape) is None:
            raise InputError(f"The model does not give the shape of input {name!r}. Give it, as in {_EXAMPLE}.")
        shape: list[int | str] = []
        unknown = (None,) * len(known)
        for axis, (have, want) in enumerate(zip(own.shape or unknown, asked.shape or unknown, strict=True)):
            if want is None:
                want = chosen.get(have, have) if isinstance(have, str) and asked.shape is None else have
            shape.append(f"{name}[{axis}]" if want is None else want)
        _check_size(name, shape)
        specs.append(TensorSpec(name, own.dtype or asked.dtype or "float32", tuple(shape)))
    return specs


def with_shared_batch(declared: Mapping[str, PartialSpec]) -> dict[str, PartialSpec]:
    """For frameworks that do not name dimensions: a free first axis is the same batch in every input."""
    return {
        name: PartialSpec(("batch", *spec.shape[1:]), spec.dtype) if spec.shape and spec.shape[0] is None else spec
        for name, spec in declared.items()
    }


def config_for(inputs: Sequence[TensorSpec]) -> dict[str, Any]:
    """A config that gives these inputs."""

    def spell(extent: int | str) -> Dimension:
        return extent if isinstance(extent, int) or DIMENSION_NAME.fullmatch(extent) else None

    return {
        spec.name: PartialSpec(tuple(map(spell, spec.shape)), None if spec.dtype == "float32" else spec.dtype).to_json()
        for spec in inputs
    }
