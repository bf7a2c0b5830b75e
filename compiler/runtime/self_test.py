"""Repeats on the device the check that was made when compiling, and measures errors for that check."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.runtime.failures import ModelError
from compiler.runtime.generator import Generator
from compiler.runtime.neo_runtime import CHECK_FILE, MAIN_ENTRY, Model, read_metadata

_SMALLEST_SCALE = 1e-3  # of an output's largest element, or of 1 where that is larger


def element_errors(actual: np.ndarray, expected: np.ndarray, slack: Any = 0.0) -> np.ndarray:
    """Each element's error beyond `slack`, relative to its own size plus the output's typical size.

    Integers must be within their slack, and NaN and infinity must appear in the same places.
    """
    same = (actual == expected) | ((actual != actual) & (expected != expected)) | np.isinf(slack)
    if expected.dtype.kind != "f":
        close = (np.asarray(slack) > 0) & (np.abs(actual.astype(np.float64) - expected) <= slack)
        return np.where(same | close, 0.0, np.inf)
    size = np.abs(expected.astype(np.float64))
    ordinary = size[np.isfinite(size) & (size > 0)]
    floor = _SMALLEST_SCALE * min(float(ordinary.max(initial=0)), 1.0)
    underflow = 1e-4 if expected.dtype == np.float16 else 1e-34  # below this, too few digits are left to compare
    typical = max(float(np.median(ordinary)) if ordinary.size else 0.0, floor, underflow)
    with np.errstate(invalid="ignore"):
        errors = np.maximum(np.abs(actual.astype(np.float64) - expected) - slack, 0) / (size + typical)
    return np.where(same, 0.0, np.where(np.isnan(errors), np.inf, errors))


def stored_cases(folder: Path, metadata: Mapping[str, Any]) -> Iterator[tuple[list[Any], list[Any], list[Any], str]]:
    """Yields each case of check.npz: its inputs, its expected outputs, their extra tolerances, and its entry."""
    inputs, outputs = (range(len(metadata["Model"][kind])) for kind in ("Inputs", "Outputs"))
    with np.load(folder / CHECK_FILE) as check:
        for case in range(int(check["samples"])):
            yield (
                [check[f"{case}.input.{i}"] for i in inputs],
                [check[f"{case}.output.{i}"] for i in outputs],
                [check.get(f"{case}.slack.{i}", 0.0) for i in outputs],
                str(check.get(f"{case}.entry", MAIN_ENTRY)),
            )


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The Kullback-Leibler divergence of each row of logits from the expected one."""
    wanted = _log_softmax(expected)
    return (np.exp(wanted) * (wanted - _log_softmax(actual))).sum(-1)


def logit_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest error, relative to its largest logit, or to 1."""
    return np.abs(actual - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1)


def condensed(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Each row's logits for these ids, and then one that stands for all the others."""
    rest = logits.astype(np.float64)
    np.put_along_axis(rest, ids, -np.inf, -1)
    others = np.logaddexp.reduce(rest, -1, keepdims=True)
    return np.hstack([np.take_along_axis(logits, ids, -1), others]).astype(np.float32)


def stored_texts(folder: Path) -> list[dict[str, np.ndarray]]:
    """A generator's cases. Each has an `input`, a `target`, and the `logits` that are expected of some `ids`."""
    with np.load(folder / CHECK_FILE) as check:
        parts = ("input", "target", "ids", "logits")
        return [{part: check[f"{case}.{part}"] for part in parts} for case in range(int(check["samples"]))]


def _generator_errors(folder: Path, metadata: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    cases = stored_texts(folder)
    with Generator(folder) as model:
        results = model._checked_logits([(case["input"], case["target"]) for case in cases])
    pairs = [(condensed(results[i], case["ids"]), case["logits"]) for i, case in enumerate(cases)]
    if "Divergence" in metadata["Verification"]:
        yield "mean divergence of the logits", np.concatenate([divergences(*pair) for pair in pairs]).mean()
        return
    for number, (actual, expected) in enumerate(pairs):
        scale = np.abs(results[number]).max(-1, keepdims=True).clip(1)
        yield f"sample {number}, logits", (np.abs(actual - expected) / scale).max()


def _model_errors(folder: Path, metadata: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    with Model(folder) as model:
        for sample, (inputs, expected, slack, entry) in enumerate(stored_cases(folder, metadata)):
            for i, actual in enumerate(model._checked_run(entry, model._by_name(inputs))):
                fits = actual.shape == expected[i].shape
                error = element_errors(actual, expected[i], slack[i]).max(initial=0) if fits else np.inf
                yield f"sample {sample}, output {model.output_names[i]!a}", error


def self_test(folder: Path) -> bool:
    metadata = read_metadata(folder)
    tolerance = metadata["Verification"]["Tolerance"]
    errors = []
    for what, error in (_generator_errors if "Generation" in metadata else _model_errors)(folder, metadata):
        errors.append(error)
        print(f"{what}: error {error:.1e} (tolerance {tolerance:.0e})")
    if not errors:
        print("This artifact holds no check. Compile it with --keep-samples to include one.")
        return False
    passed = all(error <= tolerance for error in errors)
    print("Self-test passed." if passed else "Self-test FAILED.")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the artifact in this file's folder.")
    parser.add_argument("--self-test", action="store_true", required=True, help="replay the compile-time check")
    parser.parse_args()
    try:
        return 0 if self_test(Path(__file__).resolve().parent) else 4
    except (ModelError, OSError) as error:
        print(error, file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
