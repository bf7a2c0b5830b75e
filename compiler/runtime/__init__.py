"""Runs artifacts, with numpy alone."""

from compiler.runtime.neo_runtime import Model, ModelError, Status

__all__ = ["Model", "ModelError", "Status"]
