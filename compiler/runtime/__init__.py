"""Runs artifacts, with numpy alone."""

from compiler.runtime.failures import ModelError, Status
from compiler.runtime.generator import Generator, Result
from compiler.runtime.neo_runtime import Model

__all__ = ["Generator", "Model", "ModelError", "Result", "Status"]

# Each imports only earlier ones. Artifacts and exported Triton models carry copies of them.
MODULES = (
    *("failures.py", "library.py", "names.py", "categories.py", "frames.py", "tables.py", "small_calls.py"),
    *("neo_runtime.py", "search_options.py", "tokenising.py", "generator.py", "self_test.py"),
)
