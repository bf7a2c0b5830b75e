"""Prepares an image as the model's own preprocessor would. The compiler checks this against that preprocessor."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.artifact.metadata import Image as Steps

MAX_PIXELS = 50_000_000


def resized_size(height: int, width: int, steps: Steps) -> tuple[int, int]:
    if "Size" in steps:
        return steps["Size"][0], steps["Size"][1]
    if "ShortestEdge" not in steps:
        return height, width
    short, long = sorted((height, width))
    exact: float = steps["ShortestEdge"]
    if exact * long / short > steps.get("LongestEdge", np.inf):
        exact = steps["LongestEdge"] * short / long
    if round(exact) == short:
        return height, width
    sides = round(exact), int(exact * long / short)
    return sides if height <= width else (sides[1], sides[0])


def prepare(image: Any, steps: Steps) -> np.ndarray:
    """From one of Pillow's RGB images, to [channels, height, width]."""
    height, width = resized_size(image.height, image.width, steps)
    image = image.resize((width, height), steps["Resampling"])
    if "Crop" in steps:
        rows, columns = steps["Crop"]
        margins = (height - rows, width - columns)
        top, left = (round(margin / 2) if steps["RoundsMargins"] else margin // 2 for margin in margins)
        image = image.crop((left, top, left + columns, top + rows))
    planes = np.asarray(image, np.float32).transpose(2, 0, 1)[steps["Channels"]]
    scale, offset = (np.array(values, np.float32)[:, None, None] for values in (steps["Scale"], steps["Offset"]))
    return planes * scale + offset
