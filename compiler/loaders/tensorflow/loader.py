"""Frozen graphs and SavedModels, from TensorFlow 1 and 2."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from compiler.errors import InputError
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.source import Reference, SourceModel
from compiler.loaders.tensorflow.freezing import freeze
from compiler.loaders.tensorflow.graph_defs import (
    feeding,
    find_outputs,
    node_name,
    reaching_outside,
    tensor_name,
    with_callees,
)
from compiler.loaders.tensorflow.startup import tf
from compiler.loaders.tensorflow.to_onnx import Frozen, cut_out, declared_spec, to_onnx
from compiler.request.frameworks import Framework
from compiler.request.input_config import InputConfig, PartialSpec, resolve_inputs, with_shared_batch
from compiler.system.text import decode

Run = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]
_NOT_GRAPHS = ("keras_metadata.pb", "fingerprint.pb", "tfhub_module.pb")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_CHECKPOINT_ADVICE = (
    "A checkpoint holds weights, not a model that can be served. Restore it, then export a SavedModel with "
    "tf.saved_model.save (or, in TensorFlow 1, tf.saved_model.simple_save), or freeze the graph."
)


def _parse(path: Path) -> Any:
    """A SavedModel or a GraphDef, in binary or text, whatever the file is called."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    data = path.read_bytes()
    for kind in (SavedModel, tf.compat.v1.GraphDef):
        for read in (kind.FromString, lambda data, kind=kind: text_format.Parse(decode(data), kind())):
            with suppress(DecodeError, UnicodeError, text_format.ParseError):
                message = read(data)
                graphs = [meta.graph_def for meta in message.meta_graphs] if kind is SavedModel else [message]
                if any(node.op for graph in graphs for node in graph.node):
                    return message
    raise ValueError("it is truncated, damaged, or neither a GraphDef nor a SavedModel")


def _session_runner(frozen: Frozen) -> Run:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen.graph, name="")
    one_thread = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    session, fetches = tf.compat.v1.Session(graph=graph, config=one_thread), list(frozen.outputs.values())
    return lambda inputs: list(map(np.asarray, session.run(fetches, {frozen.inputs[n]: x for n, x in inputs.items()})))


def _slot(node: Any, name: str) -> PartialSpec:
    """What the graph says of a tensor that is fed."""
    index, attributes = int(tensor_name(name).rpartition(":")[2]), node.attr
    if node.op.startswith("IteratorGetNext"):
        return declared_spec(name, attributes["output_types"].list.type[index], None)
    dtype = next((attributes[key].type for key in ("dtype", "DstT", "T") if key in attributes), tf.float32)
    # Old graphs write an unknown shape as a scalar's.
    known = node.op.startswith("Placeholder") and "shape" in attributes and attributes["shape"].shape.dim
    return declared_spec(name, dtype, attributes["shape"].shape if known else None)


class TensorflowModelLoader(AbstractModelLoader):
    framework = Framework.TENSORFLOW

    def _graph_file(self) -> Path:
        found = [path for path in self._with_suffix(".pb", ".pbtxt") if path.name not in _NOT_GRAPHS]
        saved = [path for path in found if path.stem == "saved_model"]
        if len(saved) > 1 and len({path.parent.parent for path in saved}) == 1:
            versions = [path for path in saved if path.parent.name.isdecimal()]  # TensorFlow Serving takes the newest
            saved = [max(versions, key=lambda path: int(path.parent.name))] if len(versions) == len(saved) else saved
        if not found and any(".ckpt" in path.name or path.suffix in (".index", ".meta") for path in self._files):
            raise InputError(f"No model file found for TensorFlow. {_CHECKPOINT_ADVICE}")
        return self._only(saved or found, ".pb or .pbtxt")

    def _refuse_unsafe(self, nodes: Sequence[Any], checkpoints_too: bool = True) -> None:
        if found := reaching_outside(nodes, checkpoints_too):
            self._require_trust(found)

    def _output_names(self) -> list[str]:
        return list(self._settings.options.output_names)

    def _read(self) -> SourceModel:
        path = self._graph_file()
        with self._loading(path):
            message = _parse(path)
        with self._loading(path, parsing=False):
            if hasattr(message, "meta_graphs"):
                files = [file for file in self._files if file.is_relative_to(path.parent)]
                frozen, declared, config, run = self._saved_model(message, path)
            else:
                files, run = [path], None
                frozen, declared, config = self._frozen_graph(message)
            inputs = resolve_inputs(with_shared_batch(declared), config)
            frozen = cut_out(frozen, inputs)
            self._refuse_unsafe(with_callees(frozen.graph, frozen.graph.node))
        name = f"TensorFlow {tf.__version__}"
        graph = to_onnx(frozen, inputs, "TensorFlow")
        return SourceModel(graph, path.parent, inputs, files, lambda: Reference(name, run or _session_runner(frozen)))

    def _frozen_graph(self, graph: Any) -> tuple[Frozen, dict[str, PartialSpec], InputConfig]:
        """A config may name any tensor as an input, which cuts off what comes before it."""
        nodes, chosen = {node.name: node for node in graph.node}, self._output_names()
        outputs = chosen or find_outputs(graph)
        if not outputs or not set(map(node_name, outputs)) <= nodes.keys():
            self._refuse_unsafe(graph.node)
            raise InputError(f"The graph does not have the outputs {chosen}. Its ends are: {find_outputs(graph)}.")
        named = {node_name(name): name for name in self._config.inputs if node_name(name) in nodes}
        live = feeding(graph, outputs, named)
        if any(node.op in _VARIABLES for node in live):
            raise InputError(f"The graph has variables, so it is not frozen. {_CHECKPOINT_ADVICE}")
        slots = [node for node in live if node.name in named or node.op in ("Placeholder", "IteratorGetNext")]
        declared = {(name := named.get(node.name, node.name)): _slot(node, name) for node in slots}
        return (
            Frozen(graph, {name: name for name in declared}, {name: name for name in outputs}),
            declared,
            self._config,
        )

    def _signature(self, meta: Any) -> str:
        keys = sorted(key for key in meta.signature_def if not key.startswith("__"))
        usual = "serving_default" if "serving_default" in keys or len(keys) != 1 else keys[0]
        key = self._settings.options.signature_def_key or usual
        if key not in keys:
            advice = "Choose one with the compiler option signature_def_key." if keys else "Save it with signatures=."
            raise InputError(f"The SavedModel has no signature {key!r}; it has {keys}. {advice}")
        return key

    def _saved_model(self, message: Any, path: Path) -> tuple[Frozen, dict[str, PartialSpec], InputConfig, Run | None]:
        meta = next((m for m in message.meta_graphs if "serve" in m.meta_info_def.tags), message.meta_graphs[0])
        graph, key, tags = meta.graph_def, self._signature(meta), list(meta.meta_info_def.tags)
        slots, results = (
            dict(sorted(side.items())) for side in (meta.signature_def[key].inputs, meta.signature_def[key].outputs)
        )
        config = self._config.spelled_like(slots, {info.name: name for name, info in slots.items()})
        declared = {name: declared_spec(name, info.dtype, info.tensor_shape) for name, info in slots.items()}
        outputs = {name: info.name for name, info in results.items()}
        if chosen := self._output_names():
            keys = {spelling: name for name, tensor in outputs.items() for spelling in (tensor, node_name(tensor))}
            keys |= {spelling: name for name in outputs for spelling in (name, f"{name}:0")}
            if meta.HasField("object_graph_def") and not set(chosen) <= keys.keys():
                raise InputError(f"The signature {key!r} does not have the outputs {chosen}. It has {list(outputs)}.")
            outputs = {keys.get(name, name): outputs.get(keys.get(name, ""), name) for name in chosen}

        # Loading runs the restore and init operators, so they are checked first, with all that the signature runs.
        starters = [
            info.name
            for name, signature in meta.signature_def.items()
            if name.startswith("__")
            for info in signature.outputs.values()
        ]
        starters += [
            name
            for key_, names in meta.collection_def.items()
            if key_.endswith("_op")
            for name in names.node_list.value
        ]
        self._refuse_unsafe(with_callees(graph, feeding(graph, [*outputs.values(), *filter(None, starters)])))
        restoring = with_callees(graph, feeding(graph, filter(None, [meta.saver_def.restore_op_name])))
        self._refuse_unsafe([node for node in restoring if not node.op.startswith("Restore")])

        if meta.HasField("object_graph_def"):
            self._refuse_unsafe([node for function in graph.library.function for node in function.node_def], False)
            frozen, run = _load_version_2(path, tags, key, list(outputs))
            return frozen, declared, config, run
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.compat.v1.saved_model.load(session, tags, str(path.parent), clear_devices=True)
            ends = [node_name(tensor) for tensor in (*outputs.values(), *(info.name for info in slots.values()))]
            constant = tf.compat.v1.graph_util.convert_variables_to_constants(
                session, session.graph.as_graph_def(), ends
            )
        return Frozen(constant, {name: info.name for name, info in slots.items()}, outputs), declared, config, None


def _load_version_2(path: Path, tags: list[str], key: str, outputs: list[str]) -> tuple[Frozen, Run]:
    try:
        loaded = tf.saved_model.load(str(path.parent), tags)
    except AttributeError:  # the optimizer of a model from Keras 2 revives only once that is imported
        import tf_keras  # noqa: F401

        loaded = tf.saved_model.load(str(path.parent), tags)
    function = loaded.signatures[key]
    frozen = freeze(function, sorted(function.structured_input_signature[1]), sorted(function.structured_outputs))

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        results = loaded.signatures[key](**{name: tf.constant(array) for name, array in inputs.items()})
        return [np.asarray(results[name]) for name in outputs]

    return Frozen(frozen.graph, frozen.inputs, {name: frozen.outputs[name] for name in outputs}), run
