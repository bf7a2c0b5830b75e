"""The loader factory, and one loader per framework."""

from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.factory import (
    extract_model_artifacts,
    find_archive,
    get_framework,
    load_model,
    validate_input_shape,
)
from compiler.loaders.registry import FRAMEWORK_TO_MODEL_LOADER, get_model_loader_for_framework
from compiler.request.defaults import DOWNLOAD_DIR
from compiler.request.frameworks import Framework
from compiler.unpack.handover import COMPILATION_START

__all__ = [
    "COMPILATION_START",
    "DOWNLOAD_DIR",
    "FRAMEWORK_TO_MODEL_LOADER",
    "AbstractModelLoader",
    "Framework",
    "extract_model_artifacts",
    "find_archive",
    "get_framework",
    "get_model_loader_for_framework",
    "load_model",
    "validate_input_shape",
]
