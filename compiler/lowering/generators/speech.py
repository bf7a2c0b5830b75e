"""Whisper's front end. Frames and the convolutions' windows overlap in memory, so each step is a plain product."""

from __future__ import annotations

import math

from compiler.ir import formula as f
from compiler.ir.formula import Formula
from compiler.ir.layout import Layout
from compiler.ir.transformer import ACTIVATIONS, DECADES, LEAST_POWER, Speech
from compiler.kernels.reduction import Reduction
from compiler.lowering.generators.rows import Rows, allocate, destination, operands, read, reshaped
from compiler.lowering.program import View


def _windows(data: View, count: int, length: int, step: int) -> View:
    return data.with_layout(Layout("float32", (count, length), (step, 1)))


def _padded(rows: Rows, frames: int, width: int) -> tuple[View, View]:
    """A buffer with a frame of zeros at each end, and the part between those."""
    whole = allocate((frames + 2, width))
    rows.compute(f.const(0, "float32"), whole.slice((0, 0), (2, width), (frames + 1, 1)))
    return whole, whole.slice((1, 0), (frames, width))


def _log_mel(rows: Rows, speech: Speech, audio: View, output: View) -> None:
    frames, bands = output.shape
    assert isinstance(frames, int)
    windows = _windows(audio, frames, speech.frame, speech.hop)
    real = rows.linear(windows, speech.cosines, lambda x: x * x)
    power = rows.linear(windows, speech.sines, lambda x: x * x + read(real))
    levels = rows.linear(power, speech.mel, lambda x: f.apply("log", f.apply("maximum", x, LEAST_POWER)) / math.log(10))
    loudest = destination(f.result("float32"), allocate((1,)))
    term = operands(read(reshaped(levels, 1, frames * bands)), (1, frames * bands))
    rows.call(
        Reduction("maximum", (frames * bands,), term.bound(), loudest.store(), False), [*term.views, *loudest.views]
    )
    rows.compute((f.apply("maximum", read(levels), read(loudest.output) - DECADES) + 4) / 4, output)


def _gelu(x: Formula) -> Formula:
    return ACTIVATIONS["gelu"](x, f.apply)


def embed_audio(rows: Rows, speech: Speech, audio: View, positions: int) -> View:
    first, second = speech.convolutions
    frames = 2 * positions
    bands = speech.mel.matrix.shape[0]
    width = first.matrix.shape[0]
    rows.layer = "log-mel spectrogram"
    features, inside = _padded(rows, frames, bands)
    _log_mel(rows, speech, audio, inside)
    rows.layer = "convolutions"
    hidden, inside = _padded(rows, frames, width)
    rows.linear(_windows(features, frames, 3 * bands, bands), first, _gelu, inside)
    return rows.linear(_windows(hidden, positions, 3 * width, 2 * width), second, _gelu)
