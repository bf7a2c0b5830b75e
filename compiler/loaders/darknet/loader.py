"""Darknet models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError, unsupported_operators
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.darknet.files import Section, Weights, read_cfg
from compiler.loaders.darknet.heads import HEADS, decode
from compiler.loaders.darknet.layers import LAYERS, check_options
from compiler.loaders.darknet.network import Feature, Network
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.onnx_writer import OnnxWriter
from compiler.loaders.source import SourceModel
from compiler.request.frameworks import Framework
from compiler.request.input_config import PartialSpec, resolve_inputs


class _NoWriter:
    """Lets the layers be walked only to count their weights."""

    def __getattr__(self, _: str) -> Callable[..., None]:
        return lambda *operands, **attributes: None


def _label(number: int, section: Section) -> str:
    return f"{section.kind}_{number}"


def _walk(net: Network, layers: list[Section], writer: OnnxWriter, decoded: bool) -> list[tuple[str, Any]]:
    """Returns the heads' outputs or, in a classifier, the last layer's."""
    heads = []
    name, wire = "", net.image.wire
    flat = False
    for number, section in enumerate(layers):
        label = _label(number, section)
        with writer.layer(label, f"Line {section.line},"):
            check_options(section)
            if section.kind in HEADS:
                heads.append((label, decode(net, section) if decoded else net.last.wire))
            output = LAYERS[section.kind](net, section)
        net.features.append(output)
        if output:
            name, wire = label, output.wire
            flat = section.kind.startswith("conn") or (flat and section.kind.startswith(("soft", "dropout")))
    return heads or [(name, net.writer.Flatten(wire) if flat else wire)]


class DarknetModelLoader(AbstractModelLoader):
    framework = Framework.DARKNET

    def _input(self, header: Section) -> TensorSpec:
        """The cfg's height and width are only what it was trained at, so a config may choose others."""
        with OnnxWriter([]).layer("net", f"Line {header.line},"):
            channels = header.integer("channels", 3)
            size = [header.integer(key, 0, least=0) or None for key in ("height", "width")]
        name = next(iter(self._config.inputs), "data")
        shape = (None, channels, None, None) if self._config.inputs else (1, channels, *size)
        (spec,) = resolve_inputs({name: PartialSpec(shape, "float32")}, self._config)
        if not all(isinstance(extent, int) for extent in spec.shape[1:]):
            raise InputError(f"A Darknet model needs a fixed height and width, as in {{{name!r}: [1, 3, 416, 416]}}.")
        return spec

    def _read(self) -> SourceModel:
        form = self._settings.options.darknet_outputs
        if form not in ("raw", "decoded"):
            raise InputError(f"The compiler option darknet_outputs is {form!r}; it must be 'decoded' or 'raw'.")
        cfg, weights_file = self._only_file(".cfg"), self._only(self._with_suffix(".weights"), ".weights")
        with self._loading(cfg):
            (header, *layers), weights = read_cfg(cfg), Weights(weights_file)
        unsupported = defaultdict(list)
        for number, section in enumerate(layers):
            if section.kind not in LAYERS:
                unsupported[f"[{section.kind}]"].append(_label(number, section))
        if unsupported:
            raise unsupported_operators(unsupported)

        spec = self._input(header)
        writer = OnnxWriter([spec])
        image = Feature(writer.inputs[spec.name], *map(int, spec.shape[1:]))
        _walk(Network(_NoWriter(), weights, image), layers, writer, decoded=False)
        weights.rewind(cfg)
        graph = writer.finish(_walk(Network(writer, weights, image), layers, writer, form == "decoded"))
        reference = partial(open_converted_reference, graph, "Darknet")
        return SourceModel(graph, cfg.parent, [spec], [cfg, weights_file], reference)
