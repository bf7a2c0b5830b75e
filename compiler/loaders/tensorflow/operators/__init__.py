"""Our own conversions of TensorFlow's operators. They import no TensorFlow, so the TFLite loader shares them.

A converter takes the writer, the node's attributes and its inputs. Its results are then cast to the node's types.
"""

from collections.abc import Callable
from typing import Any

from compiler.loaders.tensorflow.operators import (
    arithmetic,
    images,
    indexing,
    matrices,
    quantising,
    reductions,
    scattering,
    spectra,
    windows,
)

_GROUPS = [arithmetic, images, indexing, matrices, quantising, reductions, scattering, spectra, windows]
CONVERTERS: dict[str, Callable[..., Any]] = {kind: each for group in _GROUPS for kind, each in group.CONVERTERS.items()}
