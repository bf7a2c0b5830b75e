"""Loads TVM without PyTorch, which it would otherwise import if installed: that takes seconds and 300 MB."""

from __future__ import annotations

import importlib
import sys


def load_tvm() -> None:
    """Only for the worker, where no tensor ever passes between the two."""
    hide = "torch" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm.relax.frontend.onnx")
    finally:
        if hide:
            del sys.modules["torch"]
