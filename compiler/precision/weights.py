"""Rounds a product's weights to int8, with a scale for each output. They are given as [outputs, channels, ...]."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_LEAST_PEAK = 2.0**-20
_LEAST_SHARE = 0.25  # of the median; a channel that the samples leave quiet may be louder on other data
_STEPS_PER_OCTAVE = 4  # exact factors would give away the largest values in the samples


def _weight_peaks(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Each channel's largest weight, with all outputs on one scale."""
    peaks = np.full(matrices[0].shape[1], _LEAST_PEAK, np.float32)
    for matrix in map(np.abs, matrices):
        peaks = np.maximum(peaks, (matrix / np.maximum(matrix.max(axis=1, keepdims=True), 1e-30)).max(axis=0))
    return peaks


def loudest_channels(matrices: Sequence[np.ndarray], data_peaks: np.ndarray, count: int) -> np.ndarray:
    """Those that can add most to an output, in their own order."""
    return np.sort(np.argsort(data_peaks * _weight_peaks(matrices), kind="stable")[-count:])


def channel_factors(matrices: Sequence[np.ndarray], data_peaks: np.ndarray | None) -> np.ndarray:
    """What to multiply each channel of the data by, and to divide its weights by, before both are rounded.

    The inputs with the smallest weights tend to have the largest values, so this evens out the weights' columns. Where
    the data is known, a channel that is large even then shares its excess between the two sides.
    """
    peaks = _weight_peaks(matrices)
    if data_peaks is None or not (effects := data_peaks * peaks).any():
        return peaks
    shares = np.maximum(effects / np.median(effects[effects > 0]), _LEAST_SHARE)
    return np.asarray(np.exp2(np.round(np.log2(peaks / np.sqrt(shares)) * _STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE), "f4")


def _round_without_bias(exact: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Rounds each row so that its errors, weighted by `means`, about cancel. The nearest ties go the other way."""
    steps = exact.round()
    errors = exact - steps
    needed = (errors * means).sum(axis=1, keepdims=True)
    gains = np.sign(errors) * means * np.sign(needed)
    useful = (gains > 0) & (gains < 2 * np.abs(needed))
    gains = np.where(useful, gains, 0)
    order = np.argsort(np.where(useful, (0.5 - np.abs(errors)) / np.maximum(gains, 1e-30), np.inf), axis=1)
    ranked, turned = np.take_along_axis(gains, order, axis=1), np.zeros(exact.shape, bool)
    np.put_along_axis(turned, order, ranked.cumsum(axis=1) - ranked / 2 < np.abs(needed), axis=1)
    return steps + np.sign(errors) * (turned & useful)


def on_grid(weights: np.ndarray, means: np.ndarray | None, limits_pairs: bool) -> tuple[np.ndarray, np.ndarray]:
    """Gives int8 steps, and each output's scale. `means` are the data's, by channel.

    With `limits_pairs`, neighbours of one sign share the range, so that pmaddubsw cannot saturate.
    """
    outputs, channels = weights.shape[:2]
    parts = [weights, *[weights[:, :-1:2] + weights[:, 1::2]] * (limits_pairs and channels > 1)]
    unit = np.max([np.abs(part).reshape(outputs, -1).max(axis=1, keepdims=True) for part in parts], axis=0) / 127
    exact = (weights.reshape(outputs, -1) / np.where(unit > 0, unit, 1)).clip(-127, 127)
    if means is None:
        return exact.round().astype(np.int8).reshape(weights.shape), unit.ravel()
    groups = means.reshape(-1, channels)
    means = groups.repeat(exact.shape[1] // channels, axis=1).repeat(outputs // len(groups), axis=0)
    return _round_without_bias(exact, means).astype(np.int8).reshape(weights.shape), unit.ravel()
