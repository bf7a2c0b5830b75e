"""Refuses the random operators that a loader has not already written as arithmetic on a seed."""

from __future__ import annotations

from typing import NoReturn

from compiler.errors import UnsupportedOperatorError
from compiler.importer.onnx_node import OnnxNode
from compiler.loaders.onnx_random import OLDEST_OPSET, RANDOM_KINDS


def refuse(node: OnnxNode) -> NoReturn:
    raise UnsupportedOperatorError(
        f"{node} draws random numbers. That is supported only in an ONNX file of opset {OLDEST_OPSET} or later, "
        "outside loops and branches. Make the noise an input of the model."
    )


CONVERTERS = dict.fromkeys(RANDOM_KINDS, refuse)
