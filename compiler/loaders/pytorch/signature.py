"""A PyTorch model's inputs, which bind by position, and its outputs, which may be nested."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.request.input_config import InputConfig

_EXAMPLE_SIZES = {"leading": 2, "other": 32}


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def ordered_names(config: InputConfig) -> list[str]:
    """The config's order, except that input0, input1, ... go by number: a JSON writer may have sorted them as text."""
    numbers = {name: re.fullmatch(r"input_*(\d+)", name) for name in config.inputs}
    found = {name: int(match[1]) for name, match in numbers.items() if match}
    return sorted(found, key=found.__getitem__) if len(found) == len(numbers) else list(config.inputs)


def example(spec: TensorSpec, like: Sequence[int] | None = None, sample: np.ndarray | None = None) -> Any:
    """A tensor to trace with. Free dimensions take the size in `like`, where there is one."""
    usual = [_EXAMPLE_SIZES["other" if axis else "leading"] for axis in range(len(spec.shape))]
    sizes = like if like is not None and len(like) == len(usual) else usual
    shape = [n if isinstance(n, int) else size for n, size in zip(spec.shape, sizes, strict=True)]
    if sample is not None and sample.size:
        return torch.from_numpy(np.resize(sample, shape).astype(spec.dtype))
    values = np.random.default_rng(0).random(shape) if "float" in spec.dtype else np.ones(shape)
    if spec.dtype == "bool" and shape:  # a mask may mark padding, and a sequence of only padding fails
        values[..., :1] = 0
    return torch.from_numpy(np.asarray(values)).to(getattr(torch, spec.dtype))


def readable_shapes(tensors: Sequence[Any]) -> list[tuple[int | str, ...]]:
    """The shapes of an exported program's inputs. It names a free dimension like s43, which tells a user nothing."""
    names: dict[str, str] = {}
    for number, tensor in enumerate(tensors):
        usual = {4: ("batch", "channels", "height", "width")}.get(tensor.dim(), ("batch", "sequence"))
        for axis, extent in enumerate(tensor.shape):
            if not isinstance(extent, int) and str(extent) not in names:
                is_usual = axis < len(usual) and usual[axis] not in names.values()
                names[str(extent)] = usual[axis] if is_usual else f"size_{number}_{axis}"
    return [tuple(n if isinstance(n, int) else names[str(n)] for n in tensor.shape) for tensor in tensors]


def widened_example(spec: TensorSpec, tensor: Any) -> Any:
    """The example with each free dimension at least 2. An export would take a size of 1 to be fixed."""
    shape = [max(n, 2) if isinstance(name, str) else n for name, n in zip(spec.shape, tensor.shape, strict=True)]
    return tensor.expand(shape).contiguous()


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _leaves(item, (*path, number))
    elif isinstance(value, torch.Tensor):
        if value.is_complex():
            raise InputError("The model returns complex numbers. Return torch.view_as_real of them instead.")
        yield path, value
    elif value is not None:
        raise InputError(f"The model returns a value of type {type(value).__name__}. Only tensors are supported.")


def flat_outputs(result: Any) -> dict[str, Any]:
    """Outputs under a key take its name; the others are output_0, output_1, ..."""
    return {
        ".".join(map(str, path)) if any(isinstance(key, str) for key in path) else f"output_{number}": tensor
        for number, (path, tensor) in enumerate(_leaves(result, ()))
    }


def output_names(result: Any, inputs: Sequence[TensorSpec]) -> list[str]:
    taken = {spec.name for spec in inputs}
    return [f"{name}_" if name in taken else name for name in flat_outputs(result)]
