"""Tells a file's framework from its first bytes. Nothing here runs, unpickles or fully parses a file."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from compiler.errors import InputError
from compiler.loaders.huggingface.folder import CONFIG, model_folders
from compiler.loaders.pickles.compression import decompressed
from compiler.request.frameworks import TITLES, Framework
from compiler.system.blame import raise_if_ours
from compiler.system.text import opening_text

_HEAD_BYTES = 1 << 16
_NAMES_SHOWN = 8

_LEGACY_XGBOOST = rb".{136}.\0{7}[a-z]+:[a-z_]+.\0{7}(gbtree|gblinear|dart)"
_FIRST_GLOBAL = rb"(\x80[\x02-\x05](\x95.{8})?(c|\x8c.|X....)|ccopy_?reg\n_reconstructor\n.{2,4}\(c)"

_CATBOOST = rb"CBM1|" + _FIRST_GLOBAL + rb'catboost\.|\s*\{\s*"(features_info|ctr_data|model_info|oblivious_trees)"'
_CTRANSLATE2 = rb"\x01\0\0\0..\0\0.\0transformer/|[\x02-\x20]\0\0\0.\0(Transformer|Whisper|Wav2Vec2)\w*\0"
# The first pattern that matches from the file's start decides.
_SIGNATURES = (
    (rb"\x89HDF\r\n", Framework.KERAS),
    (rb"....TFL3", Framework.TFLITE),
    (rb"\x12\x01\0{14}", Framework.MXNET),
    (rb'\s*\{\s*"nodes"\s*:\s*\[\s*\{\s*"op"', Framework.MXNET),
    (rb"(\s|[#;][^\n]*\n)*\[\s*(?i:net(work)?)\s*\]", Framework.DARKNET),
    (rb'binf|CONFIG-offset:|\s*\{.{0,24}(learner|Config)["\{]', Framework.XGBOOST),
    (rb"\s*tree\s+version=v\d", Framework.LIGHTGBM),
    (_CTRANSLATE2, Framework.CTRANSLATE2),
    (_LEGACY_XGBOOST, Framework.XGBOOST),
    (rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", Framework.PYTORCH),
    (_FIRST_GLOBAL + rb"xgboost\.", Framework.XGBOOST),
    (_FIRST_GLOBAL + rb"lightgbm\.", Framework.LIGHTGBM),
    (_FIRST_GLOBAL + rb"sklearn\.", Framework.SKLEARN),
    (rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", Framework.ONNX),
)
# These formats have no magic number, so the name has to agree.
_WITH_SUFFIX = {
    ".pb": (rb"\x08\x01\x12|\x0a", Framework.TENSORFLOW),
    ".pbtxt": (rb"\s*(node\s*\{|saved_model_schema_version)", Framework.TENSORFLOW),
}
_PICKLED = {Framework.XGBOOST, Framework.LIGHTGBM, Framework.SKLEARN}
_ZIP_ENTRIES = {
    "data.pkl": Framework.PYTORCH,
    "archive_format": Framework.PYTORCH,
    "model.weights.h5": Framework.KERAS,
    "schema.json": Framework.SKLEARN,
}
_SUFFIXES = {
    Framework.ONNX: (".onnx",),
    Framework.PYTORCH: (".pt", ".pth", ".pt2"),
    Framework.TENSORFLOW: (".pb", ".pbtxt", ".index", ".ckpt"),
    Framework.KERAS: (".h5", ".hdf5", ".keras"),
    Framework.TFLITE: (".tflite",),
    Framework.MXNET: (".params",),
    Framework.DARKNET: (".cfg", ".weights"),
    Framework.SKLEARN: (".joblib", ".skops", ".pkl", ".pickle"),
    Framework.XGBOOST: (".ubj", ".bst", "xgboost-model"),
}


def _zip_framework(path: Path) -> Framework | None:
    try:
        with zipfile.ZipFile(path) as bundle:
            names = {name.rpartition("/")[2] for name in bundle.namelist() if name.count("/") <= 1}
    except (zipfile.BadZipFile, zlib.error, ValueError, NotImplementedError):
        return None
    if any(name.lower().endswith(suffixes) for name in names - _ZIP_ENTRIES.keys() for suffixes in _SUFFIXES.values()):
        return None  # an archive that holds a model
    return next((framework for name, framework in _ZIP_ENTRIES.items() if name in names), None)


def _head(path: Path) -> bytes:
    """Of a compressed pickle, the pickle's."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            file.seek(0)
            try:
                inner = decompressed(file, _HEAD_BYTES)
            except ImportError:  # lz4 comes with an extra, and this file may not be the model
                return head
            except Exception as error:  # each decompressor has its own errors
                raise_if_ours(error, parsing=True)
                return head
    except OSError as error:
        raise_if_ours(error)
        return b""
    return inner if re.match(_FIRST_GLOBAL, inner, re.DOTALL) else head


def is_pickle(path: Path) -> bool:
    """Or a skops file. A legacy XGBoost model starts with a float, so its first bytes can be anything."""
    head = _head(path)
    return not re.match(_LEGACY_XGBOOST, head, re.DOTALL) and bool(re.match(rb"\x80[\x02-\x05]|c\w+\n|\(|PK\x03", head))


def looks_like(path: Path) -> Framework | None:
    head = _head(path)
    if head.startswith(b"PK\x03\x04"):
        return _zip_framework(path)
    by_suffix = [rule] if (rule := _WITH_SUFFIX.get(path.suffix.lower())) else []
    as_utf8 = opening_text(head).encode()
    for pattern, framework in (*_SIGNATURES, *by_suffix):
        if re.match(pattern, head, re.DOTALL) or re.match(pattern, as_utf8, re.DOTALL):
            return framework
    return None


def is_model(path: Path) -> bool:
    """By its content or, since it may be damaged, by its name."""
    is_named = any(path.suffix.lower() in suffixes for suffixes in _SUFFIXES.values())
    return is_named or looks_like(path) is not None or bool(re.match(_CATBOOST, _head(path), re.DOTALL))


def list_names(files: Sequence[Path]) -> str:
    if not files:
        return "its files (there are none)"
    root = os.path.commonpath([path.absolute().parent for path in files])
    names = ", ".join(repr(os.path.relpath(path, root)) for path in files[:_NAMES_SHOWN])
    return names + (f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else "")


def is_pytorch_program(path: Path) -> bool:
    """Whether it is TorchScript or an exported program, and not weights alone."""
    try:
        with zipfile.ZipFile(path) as bundle:
            return any(name.endswith(("/constants.pkl", "/archive_format")) for name in bundle.namelist())
    except (zipfile.BadZipFile, OSError):
        return False


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" or is_pytorch_program(path)


def _candidates(files: Sequence[Path]) -> dict[Framework, Path]:
    """Files that are also named like models outrank the rest, such as pickled training arguments."""
    found = [(path, kind) for path in files if (kind := looks_like(path))]
    named = [(path, kind) for path, kind in found if path.suffix.lower() in _SUFFIXES.get(kind, ())]
    for folder in model_folders(files):
        # Other formats inside it are copies or its training's leftovers, unless one was put beside it to be compiled.
        exports = [(path, kind) for path, kind in named if path.parent == folder]
        return {kind: path for path, kind in exports if _is_export(path)} or {Framework.HUGGINGFACE: folder / CONFIG}
    return {kind: path for path, kind in named or found}


def refuse_catboost(files: Sequence[Path]) -> None:
    for path in files:
        if re.match(_CATBOOST, _head(path), re.DOTALL):
            raise InputError(
                f"{path.name!r} is a CatBoost model, which is not supported. Save it with "
                "model.save_model('model.onnx', format='onnx'), and compile that file."
            )


def other_framework_hint(files: Sequence[Path], asked: Framework) -> str:
    """Empty unless the files hold only other frameworks' models."""
    found = _candidates(files)
    if not found:
        refuse_catboost(files)
    if model_folders(files):  # its copies in other formats may be asked for
        copies = {looks_like(path) for path in files if looks_like(path) is not Framework.PYTORCH or _is_export(path)}
        if asked is Framework.HUGGINGFACE or asked in copies:
            return ""
    suffixes = [suffix for kind, known in _SUFFIXES.items() if TITLES[kind] == TITLES[asked] for suffix in known]
    unrecognised = [path for path in files if path.suffix.lower() in suffixes and looks_like(path) is None]
    if not found or unrecognised or TITLES[asked] in (TITLES[kind] for kind in found):
        return ""
    kind, path = next(iter(found.items()))
    if {asked, kind} <= _PICKLED and is_pickle(path):  # a wrapper belongs to two libraries
        return ""
    return f" {path.name!r} looks like a model from {TITLES[kind]}: set the framework to {kind}."


def detect_framework(files: Sequence[Path]) -> Framework:
    found = _candidates(files)
    if not found:
        refuse_catboost(files)
    # A damaged model is best explained by its own loader.
    named = {kind: path for path in files for kind, suffixes in _SUFFIXES.items() if path.suffix.lower() in suffixes}
    found = found or {kind: path for kind, path in named.items() if path.name != "setup.cfg"}
    names = {path.name for path in files}
    if not found and "model.bin" in names and any("_vocabulary." in name for name in names):
        return Framework.CTRANSLATE2
    if len(found) > 1:
        kinds = " and ".join(f"{TITLES[kind]} ({path.name!r})" for kind, path in found.items())
        raise InputError(f"There are models from several frameworks: {kinds}. Name the framework to compile.")
    if not found:
        only_weights = any(path.suffix == ".safetensors" for path in files)
        hint = f" Safetensors are only weights: give the whole Hugging Face folder, with its {CONFIG}." * only_weights
        raise InputError(f"No model file found among {list_names(files)}.{hint}")
    return next(iter(found))
