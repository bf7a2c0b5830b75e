"""Our conversions of the PyTorch operators that its exporters get wrong, by their names in ATen.

A conversion takes a `Writer` and all of the operator's arguments by position. A tensor comes as a `Term`, and anything
that is fixed as a Python value. It gives a `Term` for each result, or `NotImplemented` for a case that it leaves to the
exporter.
"""

from compiler.loaders.pytorch.operators import (
    assignment,
    bags,
    division,
    functions,
    indexing,
    networks,
    pooling,
    promotion,
    reductions,
    regions,
)

CONVERSIONS = (
    assignment.CONVERSIONS
    | bags.CONVERSIONS
    | division.CONVERSIONS
    | functions.CONVERSIONS
    | indexing.CONVERSIONS
    | networks.CONVERSIONS
    | pooling.CONVERSIONS
    | reductions.CONVERSIONS
    | regions.CONVERSIONS
)

# Only the TorchScript exporter needs these, and its own conversion stands where a type is not known.
SCRIPT_CONVERSIONS = (
    assignment.SCRIPT_CONVERSIONS | indexing.SCRIPT_CONVERSIONS | promotion.CONVERSIONS | reductions.SCRIPT_CONVERSIONS
)

# Only the exporter of programs needs these. A name may end in one overload's.
PROGRAM_CONVERSIONS = (
    assignment.PROGRAM_CONVERSIONS
    | indexing.PROGRAM_CONVERSIONS
    | networks.PROGRAM_CONVERSIONS
    | pooling.PROGRAM_CONVERSIONS
    | promotion.PROGRAM_CONVERSIONS
)

# The TorchScript exporter loses what these write, so a model that has one is retraced.
SCRIPT_FAULTS = {"embedding_renorm_"}

# The exporter of programs and PyTorch's own decompositions both get these wrong.
REFUSED = {
    "logcumsumexp",
    "multi_margin_loss",
    "special_erfcx",
    "special_log_ndtr",
    "multilabel_margin_loss",
    "multilabel_margin_loss_forward",
    "_unsafe_masked_index",
}

# The exporter of programs gets these wrong, so they go through PyTorch's own decompositions.
PROGRAM_FAULTS = {
    "addr",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
}
