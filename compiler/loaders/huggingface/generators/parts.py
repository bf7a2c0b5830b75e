"""Describes the PyTorch modules that the families have in common."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from compiler.errors import InputError
from compiler.ir.transformer import Linear, Matrix, Norm

_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "silu", "tanh", "sigmoid")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu_python": "gelu",
    "quick_gelu": "gelu_sigmoid",
    "swish": "silu",
}
_ROWS_AT_ONCE = 256


def unsupported(setting: str, value: object) -> InputError:
    return InputError(f"The model's configuration sets {setting} to {value!r:.100}, which is not supported.")


def activation(config: Any, setting: str) -> str:
    name = getattr(config, setting)
    if name not in _ACTIVATIONS:
        raise unsupported(setting, name)
    return _ACTIVATIONS[name]


def array(tensor: Any) -> np.ndarray:
    return tensor.detach().numpy()


def _narrowest_type(tensors: tuple[Any, ...]) -> str:
    """The model was loaded in float32, so this finds the type that its files have."""
    pieces = [piece for tensor in tensors for piece in tensor.detach().split(_ROWS_AT_ONCE)]
    for name in ("bfloat16", "float16"):
        if all(torch.equal(piece, piece.to(getattr(torch, name)).float()) for piece in pieces):
            return name
    return "float32"


def matrix(*tensors: Any) -> Matrix:
    return Matrix(tuple(map(array, tensors)), _narrowest_type(tensors))


def linear(*modules: Any) -> Linear:
    """Several that take the same input become one."""
    biases = [np.zeros(len(it.weight), np.float32) if it.bias is None else array(it.bias) for it in modules]
    has_bias = any(it.bias is not None for it in modules)
    return Linear(matrix(*(it.weight for it in modules)), np.concatenate(biases) if has_bias else None)


def norm(module: Any) -> Norm:
    if isinstance(module, torch.nn.LayerNorm):
        return Norm(array(module.weight), array(module.bias), module.eps, centre=True)
    return Norm(array(module.weight), None, module.variance_epsilon, centre=False)


class Tables:
    """Gives one matrix for an embedding and whatever is tied to it."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, Matrix]] = []

    def __call__(self, module: Any) -> Matrix:
        for weights, found in self._known:
            if torch.equal(weights, module.weight):
                return found
        self._known.append((module.weight, matrix(module.weight)))
        return self._known[-1][1]
