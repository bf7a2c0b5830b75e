"""torchvision's operators on boxes."""

from __future__ import annotations

from typing import Any

import torch

from compiler.loaders.onnx_writer import END
from compiler.loaders.pytorch.operators.arguments import Conversion
from compiler.loaders.pytorch.terms import Term, Writer


def _suppress(o: Writer, boxes: Term, scores: Term, threshold: Any) -> Term:
    """ONNX would turn a box that is inside out the right way round. In torchvision it overlaps nothing."""
    starts, ends = o.Slice(boxes, [0], [2], [1]), o.Slice(boxes, [2], [4], [1])
    corners = o.Unsqueeze(o.Concat(starts, o.Max(starts, ends), axis=1), [0]).to(torch.float32)
    ranked = o.Unsqueeze(scores, [0, 1]).to(torch.float32)
    kept = o.NonMaxSuppression(corners, ranked, [END], o.Reshape(o.term(threshold, torch.float32), [1]))
    return o.Gather(Term(o, kept.value, torch.int64), 2, axis=1)


def _align(
    o: Writer, x: Term, regions: Term, scale: float, rows: int, columns: int, samples: int, aligned: bool
) -> Term:
    return o.RoiAlign(
        x,
        o.Slice(regions, [1], [5], [1]),
        o.Gather(regions, 0, axis=1).to(torch.int64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=rows,
        output_width=columns,
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
    )


CONVERSIONS: dict[str, Conversion] = {"torchvision::nms": _suppress, "torchvision::roi_align": _align}
