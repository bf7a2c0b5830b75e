"""Turns a source model into one of reduced precision, with a reference that rounds in the same places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from compiler.artifact.samples import Inputs
from compiler.errors import InputError
from compiler.ir.sizes import SEED
from compiler.loaders.onnx_reference import open_onnx_reference
from compiler.loaders.source import Reference, SourceModel
from compiler.onnx_tools.own_operators import uses_own_operators
from compiler.precision.held_out import split_samples
from compiler.precision.int8 import quantise
from compiler.precision.products import find_products, round_data, round_weights, simplify
from compiler.precision.support import check_precision, instructions_for
from compiler.targets import Target
from compiler.targets.instructions import PMADDUBSW

MAX_WEIGHT_BYTES = 1 << 30  # the graph holds them twice for a while, and an ONNX message is at most 2 GiB


@dataclass(frozen=True)
class Reduction:
    exact: SourceModel
    reduced: SourceModel
    measuring: list[Inputs]  # samples that did not calibrate it


def _through_bfloat16(data: str, result: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Cast", [data], [f"{result}/narrow"], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", [f"{result}/narrow"], [result], to=TensorProto.FLOAT),
    ]


def apply_precision(
    source: SourceModel, precision: str, samples: Sequence[Inputs], target: Target
) -> tuple[SourceModel, Reduction | None]:
    """Returns the model to compile, and how it was reduced. That is None if it had this precision already."""
    check_precision(target, precision)
    if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in source.graph.graph.node):
        if precision == "int8":
            return replace(
                source, notes=[*source.notes, "The model is quantised already, and was left as it is."]
            ), None
        raise InputError("The model is quantised, so --precision bfloat16 does not apply to it.")
    if precision == "int8" and not samples:
        raise InputError("--precision int8 needs real inputs to calibrate on. Give some with --sample-inputs.")
    if 4 * sum(int(np.prod(tensor.dims)) for tensor in source.graph.graph.initializer) > MAX_WEIGHT_BYTES:
        raise InputError(f"--precision takes models of up to {MAX_WEIGHT_BYTES >> 30} GiB of weights.")
    if any(tensor.name == SEED for tensor in source.graph.graph.initializer):
        raise InputError("--precision does not apply to a model that draws random numbers.")
    split = split_samples(samples, source.inputs, precision)
    best = instructions_for(target.cpu, precision)[0]
    instruction = PMADDUBSW if best.data == "int16" else best  # the same layers are rounded on every x86 CPU
    exact = None if uses_own_operators(source.graph) else simplify(source.graph, source.folder)
    model = onnx.ModelProto.FromString(exact.SerializeToString() if exact else b"")
    if exact is None or not (products := list(find_products(model, instruction))):
        raise InputError(
            f"--precision {precision} applies to float32 convolutions and matrix products with weights, whose channels "
            f"are a multiple of {instruction.count}. This model has none."
        )
    if precision == "int8":
        quantise(model, products, split.calibrating)
        rounding = model
    else:
        round_weights(model, products, lambda weights, _: (weights.astype("bfloat16").astype("float32"), None))
        rounding = onnx.ModelProto.FromString(model.SerializeToString())  # our kernels round their own data
        round_data(rounding, products, _through_bfloat16)

    def open_reference() -> Reference:
        reference = open_onnx_reference(rounding, source.folder)
        variants = [] if precision == "int8" else [open_onnx_reference(exact, source.folder).run]
        return Reference(f"{reference.name}, rounding to {precision}", reference.run, variants)

    reduced = replace(source, graph=model, open_reference=open_reference, alternative=None)
    return reduced, Reduction(source, reduced, split.measuring)
