"""Turns a source model into one of reduced precision, with a reference that rounds in the same places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from compiler.artifact.samples import Inputs
from compiler.errors import InputError
from compiler.ir.sizes import SEED
from compiler.loaders.onnx_reference import open_onnx_reference
from compiler.loaders.source import Reference, SourceModel
from compiler.onnx_tools.own_operators import uses_own_operators
from compiler.precision.held_out import split_samples
from compiler.precision.int8 import quantise
from compiler.precision.products import Product, find_products, round_data, round_weights, simplify
from compiler.precision.support import instructions_for
from compiler.targets import Cpu
from compiler.targets.instructions import PMADDUBSW

MAX_WEIGHT_BYTES = 1 << 30  # the graph holds them twice for a while, and an ONNX message is at most 2 GiB


@dataclass(frozen=True)
class Reduction:
    exact: SourceModel
    reduced: SourceModel
    measuring: list[Inputs]  # samples that did not calibrate it


def _through(precision: str, data: str, result: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Cast", [data], [f"{result}/narrow"], to=TensorProto.DataType.Value(precision.upper())),
        helper.make_node("Cast", [f"{result}/narrow"], [result], to=TensorProto.FLOAT),
    ]


def _fits_float16(product: Product) -> bool:
    """Whether its weights neither overflow, nor are all so small that they would lose digits."""
    limits = np.finfo(np.float16)
    return bool(limits.smallest_normal <= np.abs(numpy_helper.to_array(product.weights)).max() <= limits.max)


def _suitable_products(model: onnx.ModelProto, precision: str, cpu: Cpu) -> list[Product]:
    if precision == "float16":
        products = list(filter(_fits_float16, find_products(model, lambda channels, plain: channels > 1 or plain)))
        condition = "lie within float16's range"
    else:
        best = instructions_for(cpu, precision)[0]
        instruction = PMADDUBSW if best.data == "int16" else best  # the same layers are rounded on every x86 CPU
        products = list(find_products(model, instruction.takes))
        condition = f"have a multiple of {instruction.count} channels"
    if not products:
        raise InputError(
            f"--precision {precision} applies to float32 convolutions and matrix products with weights that "
            f"{condition}. This model has none."
        )
    return products


def apply_precision(
    source: SourceModel, precision: str, samples: Sequence[Inputs], cpu: Cpu
) -> tuple[SourceModel, Reduction | None]:
    """Returns the model to compile, and how it was reduced. That is None if it had this precision already."""
    if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in source.graph.graph.node):
        if precision == "int8":
            return replace(
                source, notes=[*source.notes, "The model is quantised already, and was left as it is."]
            ), None
        raise InputError(f"The model is quantised, so --precision {precision} does not apply to it.")
    if precision == "int8" and not samples:
        raise InputError("--precision int8 needs real inputs to calibrate on. Give some with --sample-inputs.")
    if 4 * sum(int(np.prod(tensor.dims)) for tensor in source.graph.graph.initializer) > MAX_WEIGHT_BYTES:
        raise InputError(f"--precision takes models of up to {MAX_WEIGHT_BYTES >> 30} GiB of weights.")
    if any(tensor.name == SEED for tensor in source.graph.graph.initializer):
        raise InputError("--precision does not apply to a model that draws random numbers.")
    split = split_samples(samples, source.inputs, precision)
    exact = None if uses_own_operators(source.graph) else simplify(source.graph, source.folder)
    model = onnx.ModelProto.FromString(exact.SerializeToString() if exact else b"")
    products = _suitable_products(model, precision, cpu)
    assert exact is not None
    if precision == "int8":
        quantise(model, products, split.calibrating)
        rounding = model
    else:
        round_weights(model, products, lambda weights, _: (weights.astype(precision).astype("float32"), None))
        rounding = onnx.ModelProto.FromString(model.SerializeToString())  # our kernels round their own data
        round_data(rounding, products, partial(_through, precision))

    def open_reference() -> Reference:
        reference = open_onnx_reference(rounding, source.folder)
        variants = [] if precision == "int8" else [open_onnx_reference(exact, source.folder).run]
        return Reference(f"{reference.name}, rounding to {precision}", reference.run, variants)

    reduced = replace(source, graph=model, open_reference=open_reference, alternative=None)
    return reduced, Reduction(source, reduced, split.measuring)
