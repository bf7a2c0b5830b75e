"""Our converters. They replace TVM's where those are wrong, lack an opset, or cannot take free dimensions.

A converter takes an `OnnxNode`, and returns one tensor, or a list of them.
"""

from compiler.importer.converters import (
    arithmetic,
    control,
    conv_transpose,
    indexing,
    linear_algebra,
    microsoft,
    microsoft_attention,
    microsoft_quantised,
    ml,
    ml_trees,
    noise,
    normalisation,
    own,
    padding,
    quantised,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    windows,
)
from compiler.onnx_tools.own_operators import DOMAIN

_GROUPS = [arithmetic, control, conv_transpose, indexing, linear_algebra, noise, normalisation, padding, quantised]
_GROUPS += [recurrent, reductions, resize, sampling, selection, sequences, shapes, signal, windows]
_STANDARD = {kind: converter for group in _GROUPS for kind, converter in group.CONVERTERS.items()}
CONVERTERS = {
    "": _STANDARD,
    "ai.onnx": _STANDARD,
    "ai.onnx.ml": ml.CONVERTERS | ml_trees.CONVERTERS,
    "com.microsoft": microsoft.CONVERTERS | microsoft_attention.CONVERTERS | microsoft_quantised.CONVERTERS,
    DOMAIN: own.CONVERTERS,
}
