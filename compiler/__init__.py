"""Compiles trained models into small, checked, self-contained native libraries."""

import importlib

from compiler.version import VERSION as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from compiler.api import compile_model
    from compiler.errors import CompileError
    from compiler.request.job import CompileResult

__all__ = ["CompileError", "CompileResult", "__version__", "compile_model"]
_HOMES = {"CompileError": "errors", "CompileResult": "request.job", "compile_model": "api"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `compiler.runtime` needs only numpy, and `--help` is quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'compiler' has no attribute {name!r}")
    return getattr(importlib.import_module(f"compiler.{_HOMES[name]}"), name)
