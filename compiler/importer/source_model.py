"""The import stage."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace

import tvm

from compiler.errors import InputError
from compiler.importer.onnx_to_relax import import_onnx
from compiler.importer.relax_to_graph import relax_to_graph
from compiler.ir.empty_sizes import dimensions_to_allow_empty
from compiler.ir.graph import Graph
from compiler.ir.sizes import SizeRule, Symbol
from compiler.loaders.source import SourceModel


def _import(source: SourceModel) -> tuple[tvm.IRModule, Graph]:
    module = import_onnx(source.graph, source.inputs, source.folder, broadcasts_free=source.broadcasts_free)
    graph = relax_to_graph(module)
    may_be_empty = dimensions_to_allow_empty(graph)
    if may_be_empty and not source.broadcasts_free:
        with suppress(InputError):  # some operator needs one of them to be at least 1
            general = import_onnx(source.graph, source.inputs, source.folder, may_be_empty)
            return general, relax_to_graph(general)
    return module, graph


def _squeezed_axes(source: SourceModel, module: tvm.IRModule, graph: Graph) -> dict[str, list[int]]:
    """A later layer may put back an axis that `squeeze` dropped. Importing again without that axis shows which do."""
    found: dict[str, list[int]] = {}
    for extent in json.loads(str(module["main"].attrs["left_by_squeeze"])):
        places = [[axis for axis, n in enumerate(value.shape) if str(n) == extent] for _, value in graph.outputs]
        if not any(places):
            continue
        with suppress(InputError):  # the source fails too, where that size is 1
            other = import_onnx(source.graph, source.inputs, source.folder, taken_as_one=extent)
            for (name, value), axes, result in zip(graph.outputs, places, other["main"].ret_ty.fields, strict=True):
                if axes and result.ndim == len(value.shape) - len(axes):
                    found[name] = sorted({*found.get(name, ()), *axes})
    return found


def import_source(source: SourceModel) -> tuple[SourceModel, tvm.IRModule, Graph]:
    """Returns the conversion that was used, with its Relax module and its graph."""
    try:
        module, graph = _import(source)
        return replace(source, squeezed_axes=_squeezed_axes(source, module, graph)), module, graph
    except InputError as error:
        if source.alternative is None:
            raise
        try:
            return import_source(source.alternative())
        except InputError:
            raise error from None


def broadcasting_form(source: SourceModel, module: tvm.IRModule) -> SourceModel | None:
    """The model again, for runs in which a free dimension is 1 and meets a larger. None if no free dimension can."""
    ties = json.loads(str(module["main"].attrs["free_ties"]))
    pairs = [[side if isinstance(side, int) else Symbol(0, side).size for side in tie] for tie in ties]
    rules = [SizeRule((a - 1) * (b - 1) * (a - b), 0, True, "sizes that broadcast") for a, b in pairs]
    return replace(source, broadcasts_free=True, size_rules=rules) if rules else None
