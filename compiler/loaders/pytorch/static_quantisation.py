"""The reference for a statically quantised model, which depends on the library that PyTorch runs it with."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from compiler.loaders.pytorch.modules import open_reference
from compiler.loaders.pytorch.saved_graphs import all_nodes
from compiler.loaders.source import Reference

_EXACT_ENGINE = "qnnpack"


@contextmanager
def _engine(name: str) -> Iterator[None]:
    usual = torch.backends.quantized.engine
    torch.backends.quantized.engine = name
    try:
        yield
    finally:
        torch.backends.quantized.engine = usual


def open_script_reference(module: Any) -> Reference:
    """On x86 without VNNI, the usual library's sums saturate for large inputs. QNNPACK's do not, and nor do ours."""
    graph = module.inlined_graph
    usual = open_reference(module)
    if not any(node.kind() == "aten::quantize_per_tensor" for node in all_nodes(graph)):
        return usual
    with _engine(_EXACT_ENGINE):  # weights are packed for an engine as they are loaded
        other = open_reference(torch.jit.load(io.BytesIO(module.save_to_buffer())))

    def run_exactly(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with _engine(_EXACT_ENGINE):
            return other.run(inputs)

    return replace(usual, variants=[run_exactly])
