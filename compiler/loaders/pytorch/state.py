"""Refuses a model whose answer depends on its earlier calls. An artifact remembers nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.errors import InputError
from compiler.loaders.pytorch.saved_graphs import all_nodes
from compiler.loaders.pytorch.signature import flat_outputs
from compiler.runtime.names import show_names

_CALLS = 3


def _versions(module: Any) -> dict[str, Any]:
    return {name: (tensor.data_ptr(), tensor._version) for name, tensor in module.named_buffers()}


def _assigned(module: Any) -> list[str]:
    graph = getattr(module, "inlined_graph", None)
    return [node.s("name") for node in all_nodes(graph) if node.kind() == "prim::SetAttr"] if graph else []


def state_refusal(names: Sequence[str]) -> InputError:
    shown = show_names(list(dict.fromkeys(names)))
    return InputError(
        f"The model keeps state between calls, in {shown}, and an artifact keeps none. "
        "Make the state an argument of forward, return its next value, and pass that to the next call."
    )


def written_buffers(program: Any) -> list[str]:
    """Those that an exported program writes to, itself or through a view."""
    signature = program.graph_signature
    owners = {node: signature.inputs_to_buffers.get(node.name) for node in program.graph.nodes}
    written = list(signature.buffers_to_mutate.values())
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema and schema.returns and (alias := schema.returns[0].alias_info):
            owners[node] = owners.get(node.args[0])
            written += [owners[node]] if alias.is_write and owners[node] else []
    return written


def refuse_state(module: Any, call: Callable[..., Any], examples: Sequence[Any]) -> None:
    """A model that only keeps a cache or a count gives the same answers, and passes."""

    def answer(factor: int) -> list[Any]:
        with torch.no_grad(), torch.jit.optimized_execution(False), torch.random.fork_rng(devices=[]):
            result = call(*(x * factor if x.is_floating_point() else x.clone() for x in examples))
            return [tensor.clone() for tensor in flat_outputs(result).values()]

    before = _versions(module)
    if not before and not _assigned(module):
        return
    first = answer(1)
    changed = [name for name, version in _versions(module).items() if before.get(name) != version] + _assigned(module)
    for _ in range(_CALLS if changed else 0):
        answer(2)
        if not all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in zip(first, answer(1), strict=True)):
            raise state_refusal(changed)
