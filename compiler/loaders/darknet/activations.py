"""The activation that ends a Darknet layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.darknet.files import Section

_ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda w, x: x,
    "leaky": lambda w, x: w.LeakyRelu(x, alpha=0.1),
    "relie": lambda w, x: w.LeakyRelu(x, alpha=0.01),
    "relu": lambda w, x: w.Relu(x),
    "relu6": lambda w, x: w.Clip(x, 0.0, 6.0),  # Darknet has it only on a GPU
    "elu": lambda w, x: w.Elu(x),
    "tanh": lambda w, x: w.Tanh(x),
    "logistic": lambda w, x: w.Sigmoid(x),
    "mish": lambda w, x: w.Mish(x),
    "swish": lambda w, x: w.Mul(x, w.Sigmoid(x)),
}
_LAYERS_WITH_SWISH_AND_MISH = ("convolutional", "conv", "shortcut")


def activate(writer: Any, section: Section, x: Any, default: str) -> Any:
    name = section.text("activation", default)
    if name == "silu":
        raise UnsupportedAttributeError(
            "Darknet does not know the activation 'silu', and runs relu instead. Write relu if Darknet trained the "
            "model, and swish if a program that knows silu did."
        )
    if name not in _ACTIVATIONS:
        raise UnsupportedAttributeError(f"the activation {name!r} is not supported.")
    if name in ("swish", "mish") and section.kind not in _LAYERS_WITH_SWISH_AND_MISH:
        raise UnsupportedAttributeError(f"the activation {name!r} is not supported here, where Darknet gives zeros.")
    return _ACTIVATIONS[name](writer, x)
