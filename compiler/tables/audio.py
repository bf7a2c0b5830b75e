"""Reads a sound file as a speech model takes it: one channel at 16 kHz."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from compiler.errors import missing_extra
from compiler.runtime.failures import unfit_input

SAMPLE_RATE = 16000
_BLOCK_VALUES = 1 << 20


def read_audio(file: BinaryIO, most_seconds: float) -> np.ndarray:
    """It is read in blocks, since a compressed file's header may claim any length."""
    try:
        import soundfile
        import soxr
    except ImportError:
        raise missing_extra("Audio", "generate") from None
    try:
        with soundfile.SoundFile(file) as sound:
            resampler = soxr.ResampleStream(sound.samplerate, SAMPLE_RATE, 1)
            block = min(_BLOCK_VALUES // sound.channels, 60 * sound.samplerate)
            parts: list[np.ndarray] = []
            frames = 0
            while len(values := sound.read(block, "float32", always_2d=True)):
                frames += len(values)
                if frames > most_seconds * sound.samplerate:
                    raise unfit_input(f"The audio is over the limit of {most_seconds / 60:g} minutes.")
                parts.append(resampler.resample_chunk(values.mean(1)))
            return np.concatenate([*parts, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
    except soundfile.LibsndfileError as error:
        raise unfit_input(f"Cannot read the audio: {error.error_string} It may be WAV, FLAC, Ogg or MP3.") from None
