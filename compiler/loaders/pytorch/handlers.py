"""Builds a model with the `model_fn` of SageMaker's `inference.py`. That runs the archive's own code."""

from __future__ import annotations

import contextlib
import inspect
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from compiler.errors import InputError, first_line
from compiler.system.blame import raise_if_ours

_SCRIPT = "inference.py"


def find_handler(files: Sequence[Path]) -> Path | None:
    scripts = [path for path in files if path.name == _SCRIPT and b"model_fn" in path.read_bytes()]
    return min(scripts, key=lambda path: len(path.parts), default=None)


def model_folder(script: Path) -> Path:
    return script.parent.parent if script.parent.name == "code" else script.parent


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def build_model(script: Path) -> Any:
    try:
        with _importing_from(script.parent):
            model_fn = runpy.run_path(str(script), run_name="inference")["model_fn"]
            wants_context = len(inspect.signature(model_fn).parameters) > 1
            model = model_fn(str(model_folder(script)), *[None] * wants_context)
    except ModuleNotFoundError as error:
        raise InputError(f"{_SCRIPT} needs the package {error.name!r}. Install it beside neo-compile.") from error
    except Exception as error:
        raise_if_ours(error)
        raise InputError(f"model_fn in {_SCRIPT} failed with {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model_fn in {_SCRIPT} returns a {type(model).__name__}. It must return one torch.nn.Module.")
    return (model.module if isinstance(model, torch.nn.DataParallel) else model).eval()
