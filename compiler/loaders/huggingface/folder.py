"""Finds a Hugging Face model among a job's files. Nothing here needs PyTorch, or reads the weights."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.system.text import decode

CONFIG = "config.json"
MODULES = "modules.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_POINTER = b"version https://git-lfs"
_MAX_JSON_BYTES = 64 << 20


def read_json(path: Path, kind: type = dict) -> Any:
    """A file that is not there reads as empty."""
    if not path.is_file():
        return kind()
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise InputError(f"{path.name!r} is over the limit of {_MAX_JSON_BYTES >> 20} MiB.")
    try:
        content = json.loads(decode(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name!r} is not valid JSON: {error}.") from None
    if not isinstance(content, kind):
        raise InputError(f"{path.name!r} should hold a JSON {'object' if kind is dict else 'list'}.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """In the format that transformers would choose. Empty if there are none."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if shards := set(read_json(folder / f"{name}{_INDEX}").get("weight_map", {}).values()):
            for shard in shards:
                if Path(str(shard)).name != shard or not (folder / shard).is_file():
                    raise InputError(f"{name}{_INDEX} lists the file {shard!r}, which is not beside it.")
            return sorted(folder / shard for shard in shards)
    return []


def refuse_pointers(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            if file.read(len(_POINTER)) == _POINTER:
                raise InputError(f"{path.name!r} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")


def model_folders(files: Sequence[Path]) -> list[Path]:
    """The outermost folders that hold a model. Those inside them hold its checkpoints or its modules."""
    given = set(files)
    names = [name + ending for name in _WEIGHTS for ending in ("", _INDEX)]
    found = {path.parent for path in files if path.name in names and path.with_name(CONFIG) in given}
    found |= {path.parent for path in files if path.name == MODULES and any(path.parent in it.parents for it in found)}
    return sorted(folder for folder in found if not found & set(folder.parents))
