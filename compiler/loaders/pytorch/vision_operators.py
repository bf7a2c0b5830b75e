"""torchvision's `nms` and `roi_align`, for a machine that has no working torchvision.

A saved model that calls them cannot even be opened until PyTorch knows their names. These plain versions are then the
reference for the check.
"""

from __future__ import annotations

import importlib.util
import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

_SUPPRESSION = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
_SCHEMAS = {
    "nms": _SUPPRESSION,
    "qnms": _SUPPRESSION,  # torchvision's Python part cannot be imported without it
    "roi_align": "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
    "int sampling_ratio, bool aligned) -> Tensor",
}


def _suppress(boxes: Any, scores: Any, threshold: float) -> Any:
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    waiting = scores.argsort(descending=True, stable=True)
    kept = []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        sides = torch.minimum(boxes[best, 2:], boxes[waiting, 2:]) - torch.maximum(boxes[best, :2], boxes[waiting, :2])
        shared = sides.clamp(min=0).prod(1)
        waiting = waiting[~((shared / (areas[best] + areas[waiting] - shared)).double() > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


def _bin_weights(start: Any, end: Any, bins: int, extent: int, samples: int, aligned: bool) -> Any:
    """[bins, extent]: each bin's mean of the pixels along one axis, over samples that are interpolated linearly."""
    side = (end - start if aligned else (end - start).clamp(min=1)) / bins
    samples = samples if samples > 0 else max(math.ceil(side), 0)
    places = start + side * (torch.arange(bins)[:, None] + (torch.arange(samples) + 0.5) / max(samples, 1))
    inside = (places >= -1) & (places <= extent)
    nearness = 1 - (places.clamp(0, extent - 1)[..., None] - torch.arange(extent)).abs()
    return (nearness.clamp(min=0) * inside[..., None]).sum(1) / max(samples, 1)


def _align(images: Any, regions: Any, scale: float, rows: int, columns: int, samples: int, aligned: bool) -> Any:
    result = images.new_zeros(len(regions), images.shape[1], rows, columns)
    for number, region in enumerate(regions):
        left, top, right, bottom = region[1:] * scale - 0.5 * aligned
        down = _bin_weights(top, bottom, rows, images.shape[2], samples, aligned).to(images.dtype)
        across = _bin_weights(left, right, columns, images.shape[3], samples, aligned).to(images.dtype)
        result[number] = down @ images[int(region[0])] @ across.T
    return result


def _kept_shape(boxes: Any, scores: Any, threshold: float) -> Any:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _aligned_shape(images: Any, regions: Any, scale: float, rows: int, columns: int, *_: Any) -> Any:
    return images.new_empty(regions.shape[0], images.shape[1], rows, columns)


def _load_torchvision() -> None:
    """Its library loads only beside the build of PyTorch that it was made for."""
    package = importlib.util.find_spec("torchvision")
    for library in Path(package.origin).parent.glob("_C.*") if package and package.origin else ():
        with suppress(OSError):
            torch.ops.load_library(str(library))
            importlib.import_module("torchvision")


@cache
def define_vision_operators() -> None:
    _load_torchvision()
    if hasattr(torch.ops.torchvision, "nms"):
        return
    for name, schema in _SCHEMAS.items():
        torch.library.define(f"torchvision::{name}", schema)
    for name, run, shape in (("nms", _suppress, _kept_shape), ("roi_align", _align, _aligned_shape)):
        torch.library.impl(f"torchvision::{name}", "CPU", run)
        torch.library.register_fake(f"torchvision::{name}", shape)
