"""Every file that a model is read from, found without loading it: for the cache, the sandbox and a cluster."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from compiler.unpack.archive import MAX_ENTRIES, files_in, partners

# In ONNX's encoding, the key "location" and then the length of its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_PACKED = (b"\x1f\x8b", b"PK")
_SAVED_MODEL_FOLDERS = ("variables", "assets", "debug")
_SAVED_MODEL_FILES = ("fingerprint.pb", "keras_metadata.pb")


def _external_data(model: Path) -> Iterator[Path]:
    """A search, since only the worker may parse a model. A chance match can only add a file that is not needed."""
    with suppress(OSError, ValueError), model.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            names = set()
            for found in () if content[:2] in _PACKED else _LOCATION.finditer(content):
                length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(found[1]))
                names.add(Path(os.fsdecode(content[found.end() : found.end() + length])))
                if len(names) > MAX_ENTRIES:
                    break
        inside = (model.parent / name for name in names if not name.is_absolute() and ".." not in name.parts)
        yield from filter(os.path.isfile, inside)


def link_targets(folder: Path) -> list[Path]:
    """What the links in a model's folder point to, and those in the folders that they lead to.

    A link to a folder that holds the model's own is left out, since it would stand for much more than the model.
    """
    root = folder.resolve()
    targets: set[Path] = set()
    pending = [root]
    for _ in range(MAX_ENTRIES):
        if not pending:
            break
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                path = Path(os.path.realpath(entry)) if entry.is_symlink() else Path(entry)
                if entry.is_symlink():
                    if path in targets or root.is_relative_to(path):
                        continue
                    targets.add(path)
                if os.path.isdir(path):
                    pending.append(path)
    return sorted(targets)


def source_files(model: Path) -> list[Path]:
    """They all lie under the model's parent. Empty where the model is missing, or is not a plain file or a folder."""
    if os.path.isdir(model):
        files = files_in(model)
        found = [data for path in files if path.suffix.lower() == ".onnx" for data in _external_data(path)]
        return sorted({*files, *found})  # external data may have a hidden name
    if not os.path.isfile(model):
        return []
    others = {*partners(model), *_external_data(model)}
    if model.stem == "saved_model":
        others.update(*(files_in(model.with_name(name)) for name in _SAVED_MODEL_FOLDERS))
        others.update(filter(os.path.isfile, map(model.with_name, _SAVED_MODEL_FILES)))
    return [model, *sorted(others - {model})]
