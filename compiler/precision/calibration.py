"""Runs a model on samples, to see the range of the tensors that may be rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compiler.artifact.samples import Inputs
from compiler.errors import InputError, first_line
from compiler.onnx_tools.session import open_session
from compiler.precision.products import Group
from compiler.system.blame import raise_if_ours
from compiler.targets.host import usable_threads

MAX_SAMPLES = 512


@dataclass(frozen=True)
class Seen:
    """Of one tensor, by channel, over the samples."""

    lows: np.ndarray
    highs: np.ndarray
    means: np.ndarray
    rows: float  # how many values each channel has, in an average sample

    @property
    def peaks(self) -> np.ndarray:
        return np.asarray(np.maximum(self.highs, -self.lows))


def _add_probes(graph: onnx.GraphProto, group: Group, prefix: str) -> list[str]:
    def add(kind: str, *operands: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(kind, operands, [f"{prefix}/{len(graph.node)}"], **attributes))
        return str(graph.node[-1].output[0])

    shape = [0, 0, -1] if group.is_image else [1, -1, group.products[0].channels]
    planes = add("Reshape", group.data, add("Constant", value=numpy_helper.from_array(np.array(shape))))
    planes = planes if group.is_image else add("Transpose", planes, perm=[0, 2, 1])
    lows = add("Neg", add("GlobalMaxPool", add("Neg", planes)))
    ends = [lows, add("GlobalMaxPool", planes), add("GlobalAveragePool", planes)]
    ends.append(add("Cast", add("Size", planes), to=onnx.TensorProto.FLOAT))
    graph.output.extend(helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None) for end in ends)
    return ends


def calibrate(model: onnx.ModelProto, groups: Sequence[Group], samples: Sequence[Inputs]) -> list[Seen]:
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    ends = [end for group in groups for end in _add_probes(probe.graph, group, "neo_probe")]
    try:
        session = open_session(probe.SerializeToString(), threads=usable_threads())
        runs = [session.run(ends, sample) for sample in samples[:MAX_SAMPLES]]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise_if_ours(error)
        raise InputError(f"The model cannot be calibrated on these samples: {first_line(error)}") from error
    seen = []
    for number, group in enumerate(groups):
        lows, highs, means = (np.concatenate([run[4 * number + i][..., 0] for run in runs]) for i in range(3))
        if not all(np.isfinite(values).all() for values in (lows, highs, means)):
            raise InputError(f"The samples make {group.data!r} NaN or infinite, so it cannot be quantised.")
        rows = np.mean([run[4 * number + 3] for run in runs]) / means.shape[1]
        seen.append(Seen(lows.min(axis=0, initial=0), highs.max(axis=0, initial=0), means.mean(axis=0), float(rows)))
    return seen
