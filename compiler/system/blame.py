"""Decides whether an exception that a broad handler caught can be laid at the model's door.

A library may raise anything for a model that it cannot take, so the exception's type is not enough. What counts too is
whose code raised it.
"""

from __future__ import annotations

import re
import sys
import traceback
from itertools import takewhile
from types import FrameType, ModuleType

from compiler.errors import CompileError, as_compile_error, is_machine_fault

_PACKAGE = __name__.partition(".")[0]
_NEVER_FROM_DATA = (NameError, ImportError, AssertionError, SystemError)
_UNCHECKED_VALUE = (AttributeError, TypeError, LookupError, ArithmeticError)
_WRONG_CALL = re.compile(r"\(\) (takes|missing|got) ")


def _top_module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    """Whether the frame belongs to a package, to Python's own library, or to native or generated code."""
    in_package = bool(frame.f_globals.get("__package__"))
    return in_package or _top_module(frame) in sys.stdlib_module_names or not frame.f_code.co_filename.endswith(".py")


def _is_misspelt(error: Exception) -> bool:
    """Whether the code asks for an attribute or passes arguments that no file's content could make right."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, ModuleType)
    return isinstance(error, TypeError) and bool(_WRONG_CALL.search(str(error)))


def _is_ours(error: Exception, parsing: bool) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    called = list(takewhile(lambda frame: _top_module(frame) != _PACKAGE, reversed(frames)))  # the innermost first
    if called:
        importing = called[-1].f_code.co_name == "<module>" or _top_module(called[-1]) == "importlib"
        return importing or not any(map(_is_library, called))
    if isinstance(error, _NEVER_FROM_DATA) or _is_misspelt(error):
        return True
    return isinstance(error, _UNCHECKED_VALUE) and not parsing


def raise_if_ours(error: Exception, parsing: bool = False) -> None:
    """Raises the error to report if `error` is a fault of ours, of the installation or of the machine.

    Every broad handler calls this before it blames the model or carries on. `parsing` says that our own code was
    reading a file's unchecked content, where a missing key or a value of the wrong type means a damaged file.
    """
    if isinstance(error, CompileError):
        if not error.users_fault:
            raise error
    elif is_machine_fault(error) or _is_ours(error, parsing):
        raise as_compile_error(error) from error
