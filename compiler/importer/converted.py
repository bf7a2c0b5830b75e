"""A model that has been loaded and imported, ready to be built for any target. Importing this does not load TVM."""

from __future__ import annotations

import gc
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.artifact.samples import Inputs
from compiler.errors import InputError
from compiler.importer.tvm_startup import load_tvm
from compiler.ir.graph import Graph
from compiler.loaders.source import SourceModel
from compiler.request.frameworks import Framework
from compiler.runtime.loaded import BROADCASTING_ENTRY
from compiler.system.dumps import dump

if TYPE_CHECKING:
    from compiler.precision.reduce import Reduction


def import_model(source: SourceModel) -> tuple[SourceModel, Any, Graph]:
    load_tvm()
    from compiler.importer.source_model import import_source

    return import_source(source)


@dataclass
class Converted:
    framework: Framework
    samples: list[Inputs]
    reduction: Reduction | None
    source: SourceModel
    _module: Any  # in Relax
    _graph: Graph | None
    entries: dict[str, Converted] = field(default_factory=dict)  # those after the first
    more_targets: bool = False  # whether another target will need a graph after the next one

    def add_broadcasting_entry(self) -> None:
        """Without it, such a run is refused."""
        from compiler.importer.source_model import broadcasting_form

        form = broadcasting_form(self.source, self._module)
        with suppress(InputError):
            if form:
                self.entries[BROADCASTING_ENTRY] = Converted(self.framework, [], None, *import_model(form))

    def without(self, entry: str) -> Converted:
        if entry not in self.entries:
            return self
        return replace(self, entries={name: it for name, it in self.entries.items() if name != entry}, _graph=None)

    def take_graph(self, dumps: Path | None) -> Graph:
        """Returns a graph for one target alone, since the passes rewrite it in place."""
        from compiler.importer.relax_to_graph import relax_to_graph

        graph = self._graph
        self._graph = None
        if graph is None:
            gc.collect()  # frees the previous target's graph
            graph = relax_to_graph(self._module)
        graph.size_rules = self.source.size_rules
        graph.squeezed_axes = self.source.squeezed_axes
        dump(dumps, "1-relax.txt", self._module)
        dump(dumps, "2-imported.txt", graph)
        if not self.more_targets:
            self._module = None  # it holds a copy of the weights
        return graph
