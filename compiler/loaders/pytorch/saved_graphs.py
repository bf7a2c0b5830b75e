"""Looks into a saved graph for what tracing wrote into it: the device, and training mode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from compiler.errors import InputError

_DROPOUTS = {f"aten::{kind}dropout{end}" for kind in ("", "feature_", "alpha_", "feature_alpha_") for end in ("", "_")}
_BATCH_NORM_NOTE = (
    "The model was traced in training mode, so batch norm uses each batch's own statistics, as it does in PyTorch. "
    "Call model.eval() before tracing it."
)


def all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from all_nodes(inner)


def move_to_cpu(module: Any) -> None:
    """`map_location` moves the weights, but a graph that was traced on a GPU also names the device."""
    for part in module.modules():
        for name in part._c._method_names():
            for node in all_nodes(part._c._get_method(name).graph):
                if node.kind() == "prim::Constant" and node.output().type().kind() == "DeviceObjType":
                    node.s_("value", "cpu")


def training_notes(module: Any) -> list[str]:
    """`eval()` cannot undo training mode in a traced graph, where it is a constant."""
    graph, notes = module.inlined_graph, []
    for node in all_nodes(graph):
        if node.kind() in _DROPOUTS and node.inputsAt(2).toIValue() is True and node.inputsAt(1).toIValue():
            raise InputError(
                "The model was traced in training mode, so its dropout makes every result random. "
                "Call model.eval() before tracing it."
            )
        if node.kind() == "aten::batch_norm" and node.inputsAt(5).toIValue() is True:
            notes += [_BATCH_NORM_NOTE] if node.inputsAt(3).type().kind() != "NoneType" else []
    return notes[:1]


def refuse_training_mode(program: Any) -> None:
    """Of an exported program, where it is a constant too."""
    for node in program.graph.nodes:
        name = str(node.target)
        dropout = "dropout" in name and len(node.args) > 2 and node.args[1] and node.args[2] is True
        batch_norm = "batch_norm" in name and len(node.args) > 5 and node.args[3] is not None and node.args[5] is True
        if dropout or batch_norm:
            raise InputError(
                f"The model was exported in training mode ({name}). Call model.eval() before exporting it."
            )
