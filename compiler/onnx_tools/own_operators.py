"""The operators that we add to ONNX for the graphs that we write, defined in numpy."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from compiler.ir import forest

DOMAIN = "neo"
COUPLING_TURNS, COUPLING_ERROR = 100, 0.005  # libsvm's


class Forest(OpRun):
    """Inputs: the rows, and a `forest.Forest`'s arrays."""

    op_domain = DOMAIN

    def _run(self, rows: np.ndarray, *tables: np.ndarray) -> tuple[np.ndarray]:
        return (forest.Forest(*tables).predict(rows),)


class Require(OpRun):
    """Gives `x`, and fails the run unless every flag is true."""

    op_domain = DOMAIN

    def _run(self, x: np.ndarray, flags: np.ndarray) -> tuple[np.ndarray]:
        if not flags.all():
            raise ValueError("the model refuses one of these values")
        return (x,)


class Couple(OpRun):
    """The probabilities p that minimise p Q p, for each row's Q, by libsvm's iteration and with its early stop."""

    op_domain = DOMAIN

    def _run(self, matrices: np.ndarray) -> tuple[np.ndarray]:
        classes = matrices.shape[1]
        result = np.full(matrices.shape[:2], 1 / classes, matrices.dtype)
        for q, p in zip(matrices, result, strict=True):
            for _ in range(max(COUPLING_TURNS, classes)):
                if not np.abs(q @ p - p @ q @ p).max() >= COUPLING_ERROR / classes:
                    break
                for t in range(classes):
                    p[t] += (p @ q @ p - q[t] @ p) / q[t, t]
                    p /= p.sum()
        return (result,)


def uses_own_operators(model: onnx.ModelProto) -> bool:
    return any(entry.domain == DOMAIN for entry in model.opset_import)


def evaluator(model: onnx.ModelProto) -> Any:
    return ReferenceEvaluator(model, new_ops=[Forest, Require, Couple])
