"""The import stage."""

from __future__ import annotations

from contextlib import suppress

import tvm

from compiler.errors import InputError
from compiler.importer.onnx_to_relax import import_onnx
from compiler.importer.relax_to_graph import relax_to_graph
from compiler.ir.empty_sizes import dimensions_to_allow_empty
from compiler.ir.graph import Graph
from compiler.loaders.source import SourceModel


def _import(source: SourceModel) -> tuple[tvm.IRModule, Graph]:
    module = import_onnx(source.graph, source.inputs, source.folder)
    graph = relax_to_graph(module)
    may_be_empty = dimensions_to_allow_empty(graph)
    if may_be_empty:
        with suppress(InputError):  # some operator needs one of them to be at least 1
            general = import_onnx(source.graph, source.inputs, source.folder, may_be_empty)
            return general, relax_to_graph(general)
    return module, graph


def import_source(source: SourceModel) -> tuple[SourceModel, tvm.IRModule, Graph]:
    """Returns the conversion that was used, with its Relax module and its graph."""
    try:
        return source, *_import(source)
    except InputError as error:
        if source.alternative is None:
            raise
        try:
            return import_source(source.alternative())
        except InputError:
            raise error from None
