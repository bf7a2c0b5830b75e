"""The functions of Neo's loader factory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.detect import detect_framework, other_framework_hint
from compiler.loaders.registry import get_model_loader_for_framework
from compiler.request.frameworks import TITLES, Framework, find_framework
from compiler.request.input_config import read_config, require_names
from compiler.request.job import PathLike
from compiler.unpack import handover
from compiler.unpack.archive import extract, files_in


def _folder(given: PathLike | None) -> Path:
    from compiler import loaders  # callers of the original redirect it by assigning to DOWNLOAD_DIR

    return Path(loaders.DOWNLOAD_DIR if given is None else given)


def find_archive(output_directory: PathLike | None = None, sidecar: bool = True) -> str:
    """The path of the one archive in the folder. With `sidecar`, waits for the start marker first."""
    folder = _folder(output_directory)
    if not sidecar:
        return str(handover.only_archive(folder))
    handover.wait_for_start(folder)
    archive = handover.only_archive(folder)
    handover.require_inside(archive, folder)
    return str(archive)


def extract_model_artifacts(
    archive: PathLike | None = None, output_directory: PathLike | None = None, sidecar: bool = True
) -> list[str]:
    """Extracts into the folder, and returns the files' paths, without hidden ones. A bad archive leaves nothing."""
    folder = _folder(output_directory)
    source = Path(find_archive(folder, sidecar) if archive is None else archive)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".neo-", dir=folder) as staging:
            listed = [path.relative_to(staging) for path in extract(source, Path(staging))]
            names = [path.relative_to(staging) for path in files_in(Path(staging))]
            for name in names:
                place = (folder / name).parent.resolve() / name.name
                if place == source.resolve() or not place.is_relative_to(folder.resolve()):
                    raise InputError(f"The archive's entry {str(name)!r} would overwrite {place}.")
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot extract into {folder}: {error.strerror}.") from error
    return [str(folder / name) for name in listed]


def get_framework() -> Framework:
    """From the FRAMEWORK environment variable."""
    if not (name := os.environ.get("FRAMEWORK", "").strip()):
        raise InputError(f"FRAMEWORK is not set. The frameworks are: {', '.join(Framework)}.")
    return find_framework(name)


def validate_input_shape(framework: Framework | str, input_shape: Any) -> dict[str, Any]:
    """A config as a dict of shapes. An input that was given a type stays a dict of `shape` and `dtype`."""
    config = read_config(input_shape)
    if find_framework(framework) is not Framework.PYTORCH:
        require_names(config)
    return config.to_json()


def choose_loader(files: Sequence[Path], framework: Framework | None, data_shape: Any) -> AbstractModelLoader:
    if framework and (hint := other_framework_hint(files, framework)):
        raise InputError(f"No model file found for {TITLES[framework]}.{hint}")
    return get_model_loader_for_framework(framework or detect_framework(files))(files, data_shape)


def load_model(model_artifacts: Iterable[PathLike] | None = None, input_shape: Any = None) -> AbstractModelLoader:
    """What is not given comes from the shared folder, INPUT_SHAPE and FRAMEWORK, or else from the model itself."""
    framework = get_framework() if os.environ.get("FRAMEWORK", "").strip() else None
    config = read_config(os.environ.get("INPUT_SHAPE") if input_shape is None else input_shape)
    if isinstance(model_artifacts, str | os.PathLike):
        model_artifacts = [model_artifacts]
    files = extract_model_artifacts() if model_artifacts is None else model_artifacts
    loader = choose_loader([Path(path) for path in files], framework, config)
    loader.load_model()
    return loader
