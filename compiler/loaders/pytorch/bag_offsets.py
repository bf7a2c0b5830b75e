"""Finds the inputs that are an EmbeddingBag's offsets. They must rise from 0, and PyTorch may crash if they do not."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compiler.ir.sizes import SizeRule, Symbol
from compiler.loaders.source import Offsets, SourceModel

_ENDS_TOO = 7  # the place of include_last_offset among the operator's arguments


class _Watcher(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self.names = {tensor.data_ptr(): name for name, tensor in inputs.items()}
        self.found: dict[str, Offsets] = {}

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if "embedding_bag" in operator.name() and (name := self.names.get(arguments[2].data_ptr())):
            ids, offsets = arguments[1:3]
            ends_too = len(arguments) > _ENDS_TOO and arguments[_ENDS_TOO]
            self.found[name] = Offsets(self.names.get(ids.data_ptr()), ends_too)
            offsets.copy_(torch.linspace(0, len(ids), len(offsets)))
        return operator(*arguments, **keywords or {})


def run_example(call: Callable[..., Any], examples: Mapping[str, Any]) -> tuple[Any, dict[str, Offsets]]:
    """Returns the result, and the inputs that are offsets. Their examples are made valid."""
    copies = {name: tensor.clone() for name, tensor in examples.items()}
    watcher = _Watcher(copies)
    may_have_any = any(x.dim() == 1 and not x.is_floating_point() for x in copies.values())
    with torch.no_grad(), torch.jit.optimized_execution(False), watcher if may_have_any else nullcontext():
        result = call(*copies.values())
    for name in watcher.found:
        examples[name].copy_(copies[name])
    return result, watcher.found


def with_offsets(found: Mapping[str, Offsets], source: SourceModel) -> SourceModel:
    counts = [(spec.shape[0], found[spec.name]) for spec in source.inputs if spec.name in found]
    rules = [
        SizeRule(Symbol(0, n).size, 1 + it.ends_too, False, "an EmbeddingBag") for n, it in counts if isinstance(n, str)
    ]
    return replace(source, offsets=found, size_rules=[*source.size_rules, *rules])
