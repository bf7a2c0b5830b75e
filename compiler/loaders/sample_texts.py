"""The fixed text and sound on which a generator is checked."""

from __future__ import annotations

import numpy as np

SENTENCES = (
    "The bridge was closed for three weeks while engineers replaced the cables that had rusted during the winter.",
    "Could you tell me how long the journey takes by train, and whether I need to reserve a seat?",
    "She planted apple trees behind the house in 1998, and now sells about two hundred bottles of juice each year.",
    "Water boils at a lower temperature in the mountains, because the pressure of the air is lower there.",
    "To make the soup, fry an onion until it is soft, add the lentils and the stock, and simmer for half an hour.",
    "The company said on Friday that its profits had fallen, mainly because of the rising cost of energy.",
)
TARGET_TOKENS = 24
LONG_TOKENS = 300  # more than one step takes of a prompt, or attention of its keys


def drawn_ids(number: int, count: int, size: int) -> list[int]:
    """For a model that has no tokeniser. Vocabularies list their common tokens first, and so these favour them."""
    return (size * np.random.default_rng(number).random(count) ** 3).astype(int).tolist()


def hum(number: int, count: int) -> np.ndarray:
    """Something like a voice: harmonics of a wandering pitch, in syllables, over a little noise."""
    random = np.random.default_rng(number)
    seconds = np.arange(count) / 16000
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2.1 * seconds + number)) / 16000
    voice = sum(np.sin(n * phase) * np.sin(n * seconds + random.uniform(0, 6)) ** 2 / n for n in range(1, 24))
    return (0.1 * voice * np.sin(9 * seconds) ** 2 + 0.002 * random.standard_normal(count)).astype(np.float32)
