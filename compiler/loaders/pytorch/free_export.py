"""Exports a Python function of tensors, with the inputs' free dimensions left free."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.loaders.pytorch.data_reads import data_refusal
from compiler.loaders.pytorch.layer_names import keep_own_paths
from compiler.loaders.pytorch.signature import flat_outputs, widened_example


class FixedSizeError(InputError):
    """The model's code works for one size only of some free dimensions."""

    def __init__(self, names: Sequence[str]) -> None:
        listed = " and ".join(map(repr, names))
        super().__init__(f"The model's code needs a fixed size for {listed}. Give it with --input-shape.")
        self.names = names


class _Exported(torch.nn.Module):
    def __init__(self, call: Callable[..., Any], inputs: Sequence[TensorSpec]) -> None:
        super().__init__()
        self.model = call
        self.shapes = [spec.shape for spec in inputs]

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        named: dict[str, Any] = {}
        for tensor, shape in zip(inputs, self.shapes, strict=True):
            for extent, name in zip(tensor.shape, shape, strict=True):
                if isinstance(name, str):
                    torch._check(extent == named.setdefault(name, extent))
        return tuple(flat_outputs(self.model(*inputs)).values())


def export(call: Callable[..., Any], examples: Sequence[Any], inputs: Sequence[TensorSpec]) -> Any:
    """Returns the exported program."""
    free = tuple(
        {axis: torch.export.Dim.AUTO for axis, n in enumerate(spec.shape) if isinstance(n, str)} for spec in inputs
    )
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):
        try:
            program = torch.export.export(
                _Exported(call, inputs),
                tuple(map(widened_example, inputs, examples)),
                dynamic_shapes=(free,),
                strict=False,
            )
        except GuardOnDataDependentSymNode as error:
            raise data_refusal("in its Python code") from error
    values = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    fixed = [
        name
        for slot, spec in zip(program.graph_signature.user_inputs, inputs, strict=True)
        for name, extent in zip(spec.shape, values[slot].shape, strict=True)
        if isinstance(name, str) and (isinstance(extent, int) or extent.node.expr.is_number)
    ]
    if fixed:
        raise FixedSizeError(list(dict.fromkeys(fixed)))
    keep_own_paths(program, "model." + getattr(call, "wrapped", ""))
    return program
