"""Runs a converted graph in ONNX Runtime, which checks a conversion far sooner than a compile does."""

from compiler.loaders import get_model_loader_for_framework
from compiler.loaders.base import read_source
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.source import LoadSettings


def convert_files(folder, framework, files, config):
    """Returns a function from the input `data` to the outputs."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    loader = get_model_loader_for_framework(framework)([folder / name for name in files], config)
    reference = open_converted_reference(read_source(loader, LoadSettings()).graph, framework)
    return lambda data: reference.run({"data": data})
