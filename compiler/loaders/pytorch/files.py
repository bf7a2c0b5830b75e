"""Tells PyTorch's kinds of file apart, and looks for code in them, before PyTorch opens them."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.request.input_config import PartialSpec

_EXPORT_ADVICE = (
    "Build the model in Python, load its weights, call model.eval(), and save it with "
    "torch.jit.trace(model, example).save('model.pt') or "
    "torch.export.save(torch.export.export(model, (example,)), 'model.pt2')."
)
_HARMLESS = re.compile(
    r"collections OrderedDict|torch\._tensor _rebuild_from_type_v2|torch Tensor|__builtin__ set|"
    r"torch(\._utils _rebuild_\w+| \w+Storage| Size| device| \w*(float|int|bool)\d*)"
)
_FILE_CALLS = re.compile(rb"\b(torch|ops\.aten)\.(save|from_file)\(")
_STORAGE_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Bool": "bool", "Byte": "uint8"}
_STORAGE_TYPES |= {"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"}
_MAX_SCANNED_BYTES = 256 << 20


def _not_a_program(path: Path, head: bytes) -> InputError:
    whole = b"torch.nn.modules" in head
    what = (
        "a pickled module, which needs its Python class"
        if whole
        else "a state_dict or checkpoint: weights with no code"
    )
    return InputError(f"Framework cannot load {path.name!r}: it is {what}. {_EXPORT_ADVICE}")


def is_exported_program(path: Path) -> bool:
    """False for TorchScript. Anything else is refused."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    if head.startswith(b"\x80"):
        raise _not_a_program(path, head)
    with zipfile.ZipFile(path) as bundle:
        names = {name.partition("/")[2]: name for name in bundle.namelist()}
        exported = "archive_format" in names or "serialized_exported_program.json" in bundle.namelist()
        if not exported and "constants.pkl" not in names and "data.pkl" in names:
            with bundle.open(names["data.pkl"]) as data:
                raise _not_a_program(path, data.read(1 << 16))
        if damaged := bundle.testzip():  # PyTorch does not check
            raise ValueError(f"its entry {damaged!r} is damaged")
    return exported


def _pickled_calls(data: bytes) -> Iterator[str]:
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in ("STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"):
            yield "an object of an arbitrary class"
        elif opcode.name == "GLOBAL" and not _HARMLESS.fullmatch(str(argument)):
            yield str(argument).replace(" ", ".")


def stored_code(bundle: zipfile.ZipFile, exported: bool) -> Iterator[str]:
    """Words for each part of the file that would run Python, load native code or touch files."""
    for entry in bundle.infolist():
        with bundle.open(entry) as file:
            name, head = entry.filename, file.read(4)
            is_tensor = re.search(r"/(data/)?(\d+|(weight|tensor)_\d+)$", name) and head != b"PK\x03\x04"
            data = b"" if is_tensor else head + file.read(_MAX_SCANNED_BYTES)
        if not exported:
            if name.endswith(".py") and _FILE_CALLS.search(data):
                yield f"TorchScript code that reads or writes files, in {name!r}"
        elif "aotinductor" in name or "custom_obj" in name or "opaque_obj" in name:
            yield f"native code or a pickled object, {name!r}"
        elif head == b"PK\x03\x04":
            with zipfile.ZipFile(io.BytesIO(data)) as inner:
                yield from stored_code(inner, exported)
        elif data.startswith(b"\x80"):
            yield from (f"a pickle, {name!r}, that calls {call}" for call in _pickled_calls(data))


class _ShapesOnly(pickle.Unpickler):
    """Reads each tensor as its shape and type. Nothing that the pickle names is imported."""

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda dtype, offset, shape, *rest: PartialSpec(tuple(map(int, shape)), dtype)
        return _STORAGE_TYPES.get(name.removesuffix("Storage")) if name.endswith("Storage") else lambda *x: x and x[0]


def traced_inputs(path: Path) -> list[PartialSpec]:
    """What `forward` was traced with. PyTorch records that from 2.0 on."""
    with zipfile.ZipFile(path) as bundle, suppress(pickle.UnpicklingError, LookupError, TypeError, StopIteration):
        with bundle.open(next(name for name in bundle.namelist() if name.endswith("/traced_inputs.pkl"))) as file:
            found = list(_ShapesOnly(file).load()["forward"])
            return found if all(isinstance(spec, PartialSpec) for spec in found) else []
    return []
