"""Converts a model that is live Python: a module, or a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compiler.artifact.signature import TensorSpec
from compiler.loaders.pytorch import to_onnx
from compiler.loaders.pytorch.free_export import export
from compiler.loaders.pytorch.signature import flat_outputs
from compiler.loaders.pytorch.size_rules import size_rules
from compiler.loaders.source import Reference, SourceModel


def open_reference(call: Callable[..., Any], name: str = f"PyTorch {torch.__version__}") -> Reference:
    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            result = call(*(torch.from_numpy(array.copy()) for array in inputs.values()))
        return [tensor.detach().numpy().copy() for tensor in flat_outputs(result).values()]

    torch.set_num_threads(1)
    return Reference(name, run)


def convert_module(
    call: Callable[..., Any], inputs: list[TensorSpec], examples: Sequence[Any], outputs: Sequence[str]
) -> SourceModel:
    """The caller fills in the model's files."""
    with to_onnx.converting():
        program = export(call, examples, inputs)
        rules = size_rules(program, inputs)
        graph = to_onnx.from_program(program, inputs, outputs)
    return SourceModel(graph, Path(), inputs, [], lambda: open_reference(call), size_rules=rules)
