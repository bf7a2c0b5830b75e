"""Quantises a model's products, each by the fastest scheme that keeps the whole model's error down."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from compiler.artifact.samples import Inputs
from compiler.artifact.signature import TensorSpec
from compiler.errors import GateError
from compiler.precision.calibration import Seen, calibrate
from compiler.precision.products import Group, Product, group_products
from compiler.precision.rewiring import Choice, with_schemes
from compiler.precision.schemes import LOUD_CHANNELS, Rounding, Scheme
from compiler.precision.search import choose_schemes
from compiler.precision.weights import channel_factors
from compiler.targets import Target

GOAL = 0.35  # of the bound, since other data will do worse than the few samples that the search can afford
MIN_SPLIT_CHANNELS = 16 * LOUD_CHANNELS


@dataclass(frozen=True)
class Evidence:
    """The inputs on which the schemes are chosen."""

    samples: Sequence[Inputs]
    specs: Sequence[TensorSpec]
    is_real: bool  # they are the user's, and were not generated

    @property
    def is_typical(self) -> bool:
        """Generated ids come from the model's own tables, but generated floats say little about real ones."""
        return self.is_real or not any(spec.dtype.startswith("float") for spec in self.specs)


def _schemes(group: Group, evidence: Evidence, is_shared: bool, target: Target) -> list[Scheme]:
    has_16_bits = not group.is_image and all(cpu.best_for("int16") for cpu in target.levels)
    is_wide = not group.is_image and group.products[0].channels >= MIN_SPLIT_CHANNELS
    allowed = {
        Scheme.FIXED: evidence.is_real and group.is_image,  # a matrix's rows are measured at almost no cost
        Scheme.ROW_8: bool(group.products) and (evidence.is_typical or not has_16_bits),
        Scheme.SPLIT_8: is_wide and evidence.is_typical and not is_shared,
        Scheme.ROW_16: has_16_bits,
        Scheme.FLOAT: True,
    }
    return [scheme for scheme in Scheme if allowed[scheme]]


def _rounding(group: Group, seen: Seen, evidence: Evidence, is_shared: bool, target: Target) -> Rounding:
    """Weights that also serve other data are not fitted to this, so that they are still stored once."""
    peaks = seen.peaks if evidence.is_real and not is_shared else None
    factors = None if group.is_image else channel_factors([it.by_output() for it in group.products], peaks)
    for_bytes = filter(None, (cpu.best_for("uint8") for cpu in target.levels))
    limits_pairs = any(it.largest_pair for it in for_bytes)
    return Rounding(group, seen, factors, evidence.is_typical and not is_shared, limits_pairs)


def quantise(
    model: onnx.ModelProto, products: list[Product], evidence: Evidence, target: Target, bound: float
) -> tuple[onnx.ModelProto, list[str]]:
    """Returns the rounded model, and the layers that had to stay in float32."""
    groups = group_products(model, products)
    readers = Counter(product.weights.name for product in products)
    choices = []
    for group, seen in zip(groups, calibrate(model, groups, evidence.samples), strict=True):
        is_shared = any(readers[product.weights.name] > 1 for product in group.products)
        choices.append(
            Choice(_rounding(group, seen, evidence, is_shared, target), _schemes(group, evidence, is_shared, target))
        )
    schemes = choose_schemes(model, choices, evidence.samples, evidence.specs, GOAL * bound)
    exact = [group for group, scheme in zip(groups, schemes, strict=True) if scheme is Scheme.FLOAT]
    results = {product.node.output[0] for group in exact for product in group.products}
    layers = [product.layer for product in products if product.node.output[0] in results]
    if len(layers) == len(products):
        raise GateError(
            f"No layer can be rounded to int8 with the error safely within the limit of {bound:.3g} (--max-error). "
            "Keep the model in float32, give more or better samples, or raise the limit. No artifact was written."
        )
    return with_schemes(model, choices, schemes), list(dict.fromkeys(layers))
