"""`neo-compile export-triton`: an artifact becomes one model of a Triton repository.

NAME/config.pbtxt
NAME/1/model.py       triton_model.py
NAME/1/neo_compile/   the modules that it imports, as `serve` runs them
NAME/1/artifact/      the artifact, unpacked
"""

from __future__ import annotations

import filecmp
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from compiler.artifact.row_axis import dimensions
from compiler.errors import InputError
from compiler.runtime import MODULES
from compiler.runtime.failures import ModelError
from compiler.runtime.files import needed_files, read_metadata, unpack
from compiler.serving.folder import model_name

_SOURCE = Path(__file__).resolve().parents[1]
_PACKAGE = "neo_compile"  # not `compiler`, so that an installed copy of another version cannot stand in for it
_MODULES = (
    *(f"runtime/{name}" for name in MODULES),
    "artifact/row_axis.py",
    "serving/failures.py",
    "serving/loading.py",
    "serving/merging.py",
    "serving/sentences.py",
    "system/heap.py",
    "system/retries.py",
)

Spec = Mapping[str, Any]


def _quoted(text: str) -> str:
    """In protobuf's text format, whose octal escapes spell any byte."""
    data = text.encode(errors="surrogateescape")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in data) + '"'


def _batches(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> bool:
    """Whether Triton may gather requests. The model merges them only if its rows are proved independent."""
    if not inputs or any(len(spec["shape"]) < 2 for spec in inputs) or not all(spec["shape"] for spec in outputs):
        return False  # beside the batch's dimension, Triton wants another in every input
    return len({dimensions(spec)[0] for spec in (*inputs, *outputs)}) == 1


def _tensor(kind: str, spec: Spec, batches: bool) -> str:
    dtype, dims = spec["dtype"].upper().replace("FLOAT", "FP"), list(spec["shape"][batches:]) or [1]
    return f"{kind} {{\n  name: {_quoted(spec['name'])}\n  data_type: TYPE_{dtype}\n  dims: {dims}\n}}"


def _signature(metadata: Mapping[str, Any]) -> tuple[Sequence[Spec], Sequence[Spec]]:
    if "Generation" not in metadata:
        return metadata["Model"]["Inputs"], metadata["Model"]["Outputs"]
    if metadata["Generation"]["Takes"] != "text" or not metadata["Generation"]["Text"]:
        raise InputError(
            "A generator in Triton takes tokens and gives text, but this one takes audio or has no tokeniser."
        )
    sentences = {"dtype": "string", "shape": [-1, -1], "dimension_names": ["batch", "sentences"]}
    return [{"name": "INPUT_TEXT_TOKENIZED", **sentences}], [{"name": "OUTPUT_TEXT", **sentences}]


def config_text(name: str, metadata: Mapping[str, Any], max_batch_rows: int, parameters: Mapping[str, Any]) -> str:
    inputs, outputs = _signature(metadata)
    batches = _batches(inputs, outputs)
    most = max(max_batch_rows, inputs[0]["shape"][0]) if batches else 0
    lines = [f"name: {_quoted(name)}", 'backend: "python"', f"max_batch_size: {most}"]
    lines += [_tensor("input", spec, batches) for spec in inputs] + [
        _tensor("output", spec, batches) for spec in outputs
    ]
    lines += ["dynamic_batching {}"] if batches else []
    lines.append("instance_group { count: 1 kind: KIND_CPU }")  # an artifact for a GPU opens it by itself
    for key, value in parameters.items():
        lines += [] if value is None else [f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}']
    return "\n".join(lines) + "\n"


def _copy_module(source: str, destination: Path) -> None:
    text = (_SOURCE / source).read_text("utf-8")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_text(re.sub(r"(?m)^from compiler\.", f"from {_PACKAGE}.", text), "utf-8")


def _write_version(artifact: Path, names: Sequence[str], folder: Path) -> None:
    _copy_module("serving/triton_model.py", folder / "model.py")
    for module in _MODULES:
        _copy_module(module, copy := folder / _PACKAGE / module)
        copy.with_name("__init__.py").touch()
    (unpacked := folder / "artifact").mkdir()
    if artifact.is_file():
        unpack(artifact, unpacked, names)
    else:
        for name in names:
            shutil.copyfile(artifact / name, unpacked / name)


def _holds(folder: Path, staged: Path) -> bool:
    files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    return len(filecmp.cmpfiles(staged, folder, files, shallow=False)[0]) == len(files)


def export_triton(artifact: Path, repository: Path, name: str | None, max_batch_rows: int, **parameters: Any) -> Path:
    """Returns the model's folder, which appears whole. The repository's other models are left alone."""
    name = model_name(artifact) if name is None else name
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        raise InputError(f"{name!r} cannot name a model's folder. Give another with --name.")
    if not artifact.exists():
        raise InputError(f"The artifact {artifact} does not exist.")
    try:
        metadata = read_metadata(artifact)
        if (system := metadata["Requirements"]["System"]) != "Linux":
            raise InputError(f"The artifact was compiled for {system}, but Triton's Python backend needs Linux.")
        repository.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".neo-", dir=repository) as scratch:
            _write_version(artifact, needed_files(metadata), (staged := Path(scratch, "model")) / "1")
            (staged / "config.pbtxt").write_text(config_text(name, metadata, max_batch_rows, parameters))
            if not (folder := repository / name).exists():
                staged.rename(folder)
            elif not _holds(folder, staged):  # its config may have been edited
                raise InputError(f"{folder} exists, and differs. Remove it, or give another name with --name.")
    except ModelError as error:
        raise InputError(str(error)) from error
    except OSError as error:
        raise InputError(f"Cannot export to {repository}: {error.strerror} ({error.filename}).") from error
    return folder
