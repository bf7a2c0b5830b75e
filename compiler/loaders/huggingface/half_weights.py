"""A folder's 16-bit weights are exported as float32. This gives them back their width."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_MOST_SHARE = 0.75  # of the exported weights' size; files that are smaller than this hold 16-bit numbers


def _narrowed(weights: np.ndarray) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        candidates = (weights.astype(dtype) for dtype in ("bfloat16", "float16"))
        return next((it for it in candidates if np.array_equal(it.astype(np.float32), weights)), None)


def restore_width(graph: onnx.GraphProto, files: Sequence[Path]) -> None:
    """Only matrices that 16 bits hold exactly are changed."""
    floats = [it for it in graph.initializer if it.data_type == TensorProto.FLOAT and not it.external_data]
    if sum(path.stat().st_size for path in files) > _MOST_SHARE * sum(4 * np.prod(it.dims) for it in floats):
        return
    for tensor in floats:
        name = tensor.name
        narrow = _narrowed(numpy_helper.to_array(tensor)) if len(tensor.dims) > 1 and np.prod(tensor.dims) > 1 else None
        if narrow is not None:
            tensor.CopyFrom(numpy_helper.from_array(narrow, f"{name}/stored"))
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], name, to=TensorProto.FLOAT))
