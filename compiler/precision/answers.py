"""Measures what reduced precision costs: the error of the outputs, and the answers that change in a classifier's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from compiler.artifact.metadata import Answers

MOST_PLAIN_CLASSES = 64  # a wider last layer, with no softmax after it, may as well give an embedding

_KEEP_ORDER = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "ArrayFeatureExtractor")
_PROBABILITIES = ("Softmax", "LogSoftmax", "Sigmoid")
_LAST_LAYERS = ("Gemm", "MatMul", "GlobalAveragePool")


def _distance(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Of one output, over every case. Where a shape or a NaN differs, all of it is wrong."""
    if any(a.shape != b.shape for a, b in pairs):
        return 1.0
    ours, theirs = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))
    if theirs.dtype.kind != "f":
        return float((ours != theirs).sum() / max(ours.size, 1))
    if ((finite := np.isfinite(theirs)) != np.isfinite(ours)).any():
        return 1.0
    ours, theirs = ours[finite].astype(np.float64), theirs[finite].astype(np.float64)
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))


def largest_error(ours: Sequence[list[np.ndarray]], theirs: Sequence[list[np.ndarray]]) -> float:
    """The relative L2 error of the worst output. Each side holds the outputs of every sample."""
    by_sample = (zip(a, b, strict=True) for a, b in zip(ours, theirs, strict=True))
    return max(map(_distance, zip(*by_sample, strict=True)))


def _last_step(graph: onnx.GraphProto, name: str) -> str:
    """The operator that gives an output its values, leaving out a bias."""
    producers = {output: node for node in graph.node for output in node.output}
    node = producers.get(name)
    while node:
        computed = [producers[operand] for operand in node.input if operand in producers]
        if not computed or not (node.op_type in _KEEP_ORDER or (node.op_type == "Add" and len(computed) == 1)):
            return str(node.op_type)
        node = computed[0]
    return ""


def _answers(step: str, output: np.ndarray) -> np.ndarray | None:
    if step == "ArgMax":
        return output
    if output.ndim not in (1, 2) or not output.size or step not in _PROBABILITIES + _LAST_LAYERS:
        return None
    if step == "Sigmoid":
        return np.asarray((output > 0.5).reshape(len(output), -1))
    return np.asarray(output.argmax(axis=-1)) if output.ndim == 2 and output.shape[1] > 1 else None


def changed_answers(
    graph: onnx.GraphProto, ours: Sequence[list[np.ndarray]], theirs: Sequence[list[np.ndarray]]
) -> Answers | None:
    """Of the first output that looks like a classifier's. Each side holds the outputs of every sample."""
    for i, output in enumerate(graph.output):
        step = _last_step(graph, output.name)
        pairs = [(_answers(step, a[i]), _answers(step, b[i])) for a, b in zip(ours, theirs, strict=True)]
        flags = [a != b for a, b in pairs if a is not None and b is not None and a.shape == b.shape]
        if len(flags) == len(pairs):
            changed = np.concatenate([np.ravel(differs) for differs in flags])
            bounded = step not in _LAST_LAYERS or theirs[0][i].shape[-1] <= MOST_PLAIN_CLASSES
            return Answers(Output=output.name, Changed=int(changed.sum()), Total=changed.size, Bounded=bounded)
    return None
