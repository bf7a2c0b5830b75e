"""Turns a source model into one of reduced precision, with a reference that rounds in the same places."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from compiler.artifact.samples import Inputs
from compiler.errors import InputError
from compiler.ir.sizes import SEED
from compiler.loaders.onnx_reference import open_onnx_reference
from compiler.loaders.source import Reference, SourceModel
from compiler.onnx_tools.own_operators import uses_own_operators
from compiler.precision.bfloat16 import round_weights, with_rounded_data
from compiler.precision.held_out import split_samples
from compiler.precision.int8 import Evidence, quantise
from compiler.precision.products import Product, find_products, simplify
from compiler.precision.support import check_precision, instructions_for
from compiler.request.job import Job
from compiler.targets import Target
from compiler.targets.instructions import PMADDUBSW, VDPBF16PS, VPDPBUSD

MAX_WEIGHT_BYTES = 1 << 30  # the graph holds them twice for a while, and an ONNX message is at most 2 GiB
_LAYERS_NAMED = 12


@dataclass(frozen=True)
class Reduction:
    exact: SourceModel
    reduced: SourceModel
    measuring: list[Inputs]  # samples that did not calibrate it
    float_layers: list[str] = field(default_factory=list)


def _is_quantised(source: SourceModel) -> bool:
    return any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in source.graph.graph.node)


def _check_source(source: SourceModel) -> None:
    if _is_quantised(source):
        raise InputError("The model is quantised, so --precision bfloat16 does not apply to it.")
    if 4 * sum(int(np.prod(tensor.dims)) for tensor in source.graph.graph.initializer) > MAX_WEIGHT_BYTES:
        raise InputError(f"--precision takes models of up to {MAX_WEIGHT_BYTES >> 30} GiB of weights.")
    if any(tensor.name == SEED for tensor in source.graph.graph.initializer):
        raise InputError("--precision does not apply to a model that draws random numbers.")


def _products(model: onnx.ModelProto, target: Target, precision: str) -> list[Product]:
    """An image's few channels are rounded only where an instruction would take them."""
    pads = any(instruction.takes(3, True) for instruction in instructions_for(target.levels[0], precision))
    instruction = VDPBF16PS if precision == "bfloat16" else VPDPBUSD if pads else PMADDUBSW
    products = list(find_products(model, instruction))
    if not products:
        raise InputError(
            f"--precision {precision} applies to float32 convolutions and matrix products with weights, whose channels "
            f"are a multiple of {instruction.count}. This model has none."
        )
    return products


def _reduced(
    source: SourceModel, model: onnx.ModelProto, precision: str, references: Sequence[onnx.ModelProto]
) -> SourceModel:
    """The first of the `references` rounds as the artifact should. Any other shows how far it may stray."""

    def open_reference() -> Reference:
        first, *others = (open_onnx_reference(graph, source.folder) for graph in references)
        return Reference(f"{first.name}, rounding to {precision}", first.run, [other.run for other in others])

    return replace(source, graph=model, open_reference=open_reference, alternative=None)


def _notes(float_layers: Sequence[str], has_samples: bool) -> Iterator[str]:
    if float_layers:
        more = f", and {len(float_layers) - _LAYERS_NAMED} more that the metadata lists"
        named = ", ".join(float_layers[:_LAYERS_NAMED]) + more * (len(float_layers) > _LAYERS_NAMED)
        yield f"To keep the error down, these layers stay in float32: {named}."
    if not has_samples:
        yield "The error was measured on generated inputs. Give --sample-inputs to measure it on your own."


def apply_precision(
    source: SourceModel, job: Job, samples: Sequence[Inputs], target: Target, generate: Callable[[], list[Inputs]]
) -> tuple[SourceModel, Reduction | None]:
    """Returns the model to compile, and how it was reduced. That is None if it had this precision already."""
    precision = str(job.reduced_precision)
    check_precision(target, precision)
    if precision == "int8" and _is_quantised(source):
        return replace(source, notes=[*source.notes, "The model is quantised already, and was left as it is."]), None
    _check_source(source)
    split = split_samples(samples, source.inputs, precision)
    exact = onnx.ModelProto() if uses_own_operators(source.graph) else simplify(source.graph, source.folder)
    if job.error_bound is None:
        model = onnx.ModelProto.FromString(exact.SerializeToString())
        products = _products(model, target, precision)
        round_weights(model, products)
        reduced = _reduced(source, model, precision, [with_rounded_data(model, products), exact])
        return reduced, Reduction(source, reduced, split.measuring)

    products = _products(exact, target, precision)
    evidence = Evidence(split.calibrating or generate(), source.inputs, is_real=bool(samples))
    model, float_layers = quantise(exact, products, evidence, target, job.error_bound)
    reduced = _reduced(source, model, precision, [model])
    reduced = replace(reduced, notes=[*source.notes, *_notes(float_layers, bool(samples))])
    return reduced, Reduction(source, reduced, split.measuring, float_layers)
