"""Finds where a model reads its data's values as numbers or sizes. Retracing would fix those at the example's."""

from __future__ import annotations

import operator
from typing import Any

import torch

from compiler.errors import InputError
from compiler.loaders.pytorch.saved_graphs import all_nodes

# These read an operand's memory directly, so a trace shows nothing of it. The number is that operand's place.
_UNSEEN_READS = {
    "prim::tolist": 0,
    "aten::tensor_split": 1,
    "aten::_reshape_from_tensor": 1,
    "aten::_pack_padded_sequence": 1,
    "aten::_pad_packed_sequence": 1,
}
_STORED = ("prim::Constant", "prim::GetAttr")


class DataReadError(InputError):
    """The model's code depends on its data's values."""


def data_refusal(name: object) -> InputError:
    return DataReadError(
        "The PyTorch model branches on, or takes a size from, the values of its "
        f"data ({name}). Rewrite that part with torch.where, or compile the two sides apart."
    )


def refuse_unseen_reads(module: Any) -> None:
    """Of a TorchScript module."""
    graph = module.inlined_graph  # its nodes live only as long as it does
    for node in all_nodes(graph):
        place = _UNSEEN_READS.get(node.kind())
        if place is None:
            continue
        operand = node.inputsAt(place)
        if isinstance(operand.type(), torch.TensorType) and operand.node().kind() not in _STORED:
            raise data_refusal(node.kind().replace("::", "."))


def _reads_values(node: Any) -> bool:
    if node.target == torch.ops.aten.index.Tensor:  # a mask selects as many elements as it has true ones
        return any(index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in node.args[1])
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    gives_number = any("Tensor" not in str(result.type) for result in node.target._schema.returns)
    return gives_number or bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*node.target.tags})


def _shares_memory(node: Any) -> bool:
    """With its first operand: it is a view, one of a list of views, or the result of writing in place."""
    if isinstance(node.target, torch._ops.OpOverload):
        return any(result.alias_info for result in node.target._schema.returns)
    return node.target is operator.getitem


def refuse_traced_reads(graph: Any) -> None:
    """Of an FX graph. Tracing wraps sizes in tensors and reads them back, which is harmless."""
    owners: dict[Any, Any] = {}  # of each node's memory, since data that is written into a view reaches the whole
    from_data: set[Any] = set()
    for node in graph.nodes:
        owners[node] = owners[node.args[0]] if _shares_memory(node) else node
        if node.op == "placeholder" or any(owners[operand] in from_data for operand in node.all_input_nodes):
            from_data.add(owners[node])
            if _reads_values(node):
                raise data_refusal(node.target)
