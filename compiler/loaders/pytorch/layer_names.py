"""Names an exported program's operators after the modules that hold them, for profiles and messages."""

from __future__ import annotations

import ast
import re
from contextlib import AbstractContextManager
from typing import Any

import onnx
import torch
from torch.fx import traceback

_SCRIPT_PATH = "neo_module"


def in_module_of(node: Any) -> AbstractContextManager[Any]:
    """Marks what is exported meanwhile with the path of a TorchScript node's module."""
    path = re.sub(r"\([^)]*\)|\.?UNKNOWN_INSTANCE", "", node.getModuleHierarchy())
    return traceback.annotate({_SCRIPT_PATH: path})


def keep_own_paths(program: Any, wrappers: str) -> None:
    """`wrappers` is the part of each path that our own modules add."""
    for node in program.graph.nodes:
        if stack := node.meta.get("nn_module_stack"):
            path, _ = list(stack.values())[-1]
            own = node.meta.get("custom", {}).get(_SCRIPT_PATH) or f"{path}.".removeprefix(wrappers).rstrip(".")
            node.meta["nn_module_stack"] = {own: (own, torch.nn.Module.__name__)}


def name_layers(model: onnx.ModelProto) -> None:
    """As in `encoder.layer.0.output.dense/linear_5`."""
    for node in model.graph.node:
        for entry in node.metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                node.name = "/".join(filter(None, ast.literal_eval(entry.value)[-2:]))
