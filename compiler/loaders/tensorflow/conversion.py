"""Runs tf2onnx's stages with our own table of operators, in which anything unlisted is refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
from tf2onnx import handler, tf_loader, tfonnx

from compiler.errors import CompileError, UnsupportedAttributeError, first_line, unsupported_operators
from compiler.loaders.tensorflow.borrowed import BORROWED, PREPARATIONS, SAME_IN_ONNX
from compiler.loaders.tensorflow.control_flow import HANDLERS
from compiler.loaders.tensorflow.dataflow import DATAFLOW, FILL_ROWS, fill_rows
from compiler.loaders.tensorflow.operators import CONVERTERS
from compiler.loaders.tensorflow.operators.spectra import TAKE_COMPLEX
from compiler.loaders.tensorflow.rewrites import FUSED, rewrite, sort_nodes
from compiler.loaders.tensorflow.splicing import OPSET, Declared, splice
from compiler.loaders.tensorflow.startup import tf
from compiler.system.blame import raise_if_ours

_SPLICED = CONVERTERS | {FILL_ROWS: fill_rows}
_CONVERTED = frozenset({*_SPLICED, *HANDLERS, *BORROWED, *SAME_IN_ONNX})
ACCEPTED = _CONVERTED - {FILL_ROWS} | DATAFLOW | FUSED
_REFUSED = "Refused"


@dataclass(frozen=True)
class _Refusal:
    kind: str
    node: str
    reason: str = ""  # empty where the operator as a whole is unsupported


def _needed_nodes(graph: Any) -> Iterator[Any]:
    graph.delete_unused_nodes(graph.outputs)
    sort_nodes(graph)  # deleting leaves them in the order of their addresses
    for node in graph.get_nodes():
        yield node
        for body in (node.get_body_graphs() or {}).values():
            yield from _needed_nodes(body)


class _Converter:
    """A node that cannot be converted leaves a numbered marker, which matters only if the outputs need it."""

    def __init__(self) -> None:
        self._stock = handler.tf_op.create_mapping(OPSET, None)
        self._refusals: list[_Refusal] = []
        self._declared: dict[str, list[Declared]] = {}  # the inputs of each node of the current graph

    def convert(self, graph: Any) -> None:
        graph.set_config(None, OPSET, None)
        self._declared = {node.name: [Declared.of(graph, name) for name in node.input] for node in graph.get_nodes()}
        rewrite(graph)
        self._convert_nodes(graph)

    def _convert_nodes(self, graph: Any) -> None:
        for node in list(graph.get_nodes()):
            if node.need_skip() or node.graph is None:
                continue
            if bodies := node.get_body_graphs():  # the rewriters made it, from TensorFlow 1's operators
                for body in bodies.values():
                    sort_nodes(body)
                    self._convert_nodes(body)
            else:
                self._convert_or_refuse(graph, node)
            node.skip_conversion = True
        sort_nodes(graph)

    def _convert_or_refuse(self, graph: Any, node: Any) -> None:
        refuse = partial(self._refuse, graph, list(node.input), {x: Declared.of(graph, x) for x in node.output})
        kind = node.type
        if kind not in _CONVERTED:
            refuse(_Refusal(kind, node.name))
            return
        try:
            self._convert_node(graph, node)
        except CompileError as error:
            raise_if_ours(error)
            refuse(_Refusal(kind, node.name, error.message))
        except Exception as error:  # tf2onnx's handlers raise every kind, for a form that they do not take
            raise_if_ours(error)
            refuse(_Refusal(kind, node.name, f"this form of it is not supported ({first_line(error)})."))

    def _convert_node(self, graph: Any, node: Any) -> None:
        inputs = self._declared.get(node.name, [])
        if len(inputs) != len(node.input):  # a rewriter made it
            inputs = [Declared.of(graph, name) for name in node.input]
        if node.type not in {*TAKE_COMPLEX, "Identity"} and any(declared.is_complex for declared in inputs):
            raise UnsupportedAttributeError("complex numbers are not supported.")
        if node.type in _SPLICED:
            splice(_SPLICED[node.type], graph, node, inputs)
        elif node.type in HANDLERS:
            HANDLERS[node.type](graph, node)
        elif node.type in BORROWED:
            self._borrow(graph, node)

    def _borrow(self, graph: Any, node: Any) -> None:
        kind = node.type
        if kind in PREPARATIONS:
            PREPARATIONS[kind](graph, node)
        function, settings = self._stock[kind]
        node.type = settings.get("onnx_op", kind)
        function(graph, node, **settings | {"tf_op": kind})

    def _refuse(self, graph: Any, inputs: list[str], outputs: dict[str, Declared], refusal: _Refusal) -> None:
        """A handler may have changed or removed the node before it gave up."""
        for name in outputs:
            if (producer := graph.get_node_by_output_in_current_graph(name)) is not None:
                graph.remove_node(producer.name)
        shapes = [None if declared.shape is None else list(declared.shape) for declared in outputs.values()]
        dtypes = [declared.code for declared in outputs.values()]
        inputs = [name for name in inputs if graph.get_node_by_output(name) is not None]
        marker = f"{_REFUSED}{len(self._refusals)}"
        graph.make_node(marker, inputs, outputs=list(outputs), shapes=shapes, dtypes=dtypes)
        self._refusals.append(refusal)

    def check(self, graph: Any) -> None:
        """Raises for any marker, or list operator, that is left."""
        left = [
            self._refusals[int(node.type.removeprefix(_REFUSED))]
            if node.type.startswith(_REFUSED)
            else _Refusal(node.type, node.name)
            for node in _needed_nodes(graph)
            if not (onnx.defs.has(node.type) or node.is_const() or node.is_graph_input())
        ]
        unsupported = defaultdict(list)
        for refusal in left:
            if not refusal.reason and (refusal.kind not in ACCEPTED or not any(other.reason for other in left)):
                unsupported[refusal.kind].append(refusal.node)
        if unsupported:
            raise unsupported_operators(unsupported)
        for refusal in left:
            if refusal.reason:
                raise UnsupportedAttributeError(f"{refusal.kind} node {refusal.node!r}: {refusal.reason}")


def convert(graph_def: Any, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    """tf2onnx's optimisers are left out: they mostly move transposes, which cost us nothing."""
    converter = _Converter()
    tf_loader.clear_functions()
    with tf.Graph().as_default() as source:
        tf.import_graph_def(graph_def, name="")
        main, functions = tfonnx.graphs_from_tf(source, list(inputs), list(outputs))
    if any(Declared.of(main, name).is_complex for name in outputs):
        raise UnsupportedAttributeError("An output holds complex numbers, which are not supported.")
    for function in functions:  # each comes after those that it calls
        converter.convert(function)
        tf_loader.set_function(function.graph_name, function)
    converter.convert(main)
    converter.check(main)
    return main.make_model("")
