"""Describes how a folder's preprocessor prepares an image, so that `serve` can do the same without its library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import transformers

from compiler.artifact.metadata import Image as Steps
from compiler.artifact.signature import TensorSpec
from compiler.loaders.huggingface.networks import Built
from compiler.system.blame import raise_if_ours
from compiler.tables.images import prepare

Preprocessor = Callable[[Any], np.ndarray]
PROCESSOR_FILE = "preprocessor_config.json"
_TRIED_SIZES = ((300, 451), (641, 333), (97, 97), (200, 1203), (37, 52))
_TOLERANCE = 0.05  # of one step in a pixel's 256
_UNCROPPED_FROM = 384  # ConvNeXt's preprocessor squashes an image at this size and above


def _timm_geometry(model: Any) -> tuple[dict[str, Any], Preprocessor]:
    import timm.data

    config = timm.data.resolve_model_data_config(model)
    size = list(config["input_size"][1:])
    larger = [math.floor(side / config["crop_pct"]) for side in size]
    geometry = {"Size": larger} if config["crop_mode"] == "squash" else {"ShortestEdge": min(larger)}
    resampling = PIL.Image.Resampling[config["interpolation"].upper()].value
    transform = timm.data.create_transform(**config)
    return geometry | {"Resampling": resampling, "Crop": size, "RoundsMargins": True}, lambda it: transform(it).numpy()


def _transformers_geometry(folder: Path, trusted: bool) -> tuple[dict[str, Any], Preprocessor]:
    options = {"local_files_only": True, "trust_remote_code": trusted, "backend": "pil"}
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
    config = processor.to_dict()
    size = config["size"] if config.get("do_resize") else {}
    geometry: dict[str, Any] = {"Resampling": int(config.get("resample") or 0), "RoundsMargins": False}
    if config.get("do_center_crop"):
        geometry["Crop"] = [config["crop_size"]["height"], config["crop_size"]["width"]]
    fraction = config.get("crop_pct")
    if size.get("height"):
        geometry["Size"] = [int(size[side] / (fraction or 1)) for side in ("height", "width")]
    elif edge := size.get("shortest_edge"):
        if fraction and edge >= _UNCROPPED_FROM:
            geometry["Size"] = [edge, edge]
        else:
            geometry["ShortestEdge"] = int(edge / (fraction or 1))
        if fraction:
            geometry.setdefault("Crop", [edge, edge])
        if size.get("longest_edge"):
            geometry["LongestEdge"] = size["longest_edge"]
    return geometry, lambda image: processor(image, return_tensors="np")["pixel_values"][0]


def _colours(preprocess: Preprocessor) -> dict[str, Any]:
    """Each channel is a linear function of one colour. Plain images show which, however the settings spell it."""

    def centre(colour: tuple[int, ...]) -> np.ndarray:
        planes = preprocess(PIL.Image.new("RGB", (64, 64), colour))
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2].astype(np.float64)

    black = centre((0, 0, 0))
    gains = np.stack([centre(colour) - black for colour in ((255, 0, 0), (0, 255, 0), (0, 0, 255))]) / 255
    return {"Channels": np.abs(gains).argmax(0).tolist(), "Scale": gains.sum(0).tolist(), "Offset": black.tolist()}


def _reproduces(steps: Steps, preprocess: Preprocessor, spec: TensorSpec) -> bool:
    random = np.random.default_rng(0)
    for size in _TRIED_SIZES:
        image = PIL.Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
        ours, theirs = prepare(image, steps), preprocess(image)
        fits = all(isinstance(wanted, str) or n == wanted for n, wanted in zip(ours.shape, spec.shape[1:], strict=True))
        if not fits or ours.shape != theirs.shape:
            return False
        if np.abs(ours - theirs).max() > _TOLERANCE * np.abs(steps["Scale"]).min():
            return False
    return True


def gives_preprocessing(folder: Path, built: Built, inputs: Sequence[TensorSpec]) -> bool:
    takes_one_image = [(spec.name, len(spec.shape)) for spec in inputs] == [("pixel_values", 4)]
    return takes_one_image and (built.library.startswith("timm") or (folder / PROCESSOR_FILE).exists())


def image_steps(folder: Path, built: Built, spec: TensorSpec, trusted: bool) -> Steps | None:
    """None unless they give what the preprocessor gives, at a size that the input takes."""
    try:
        if built.library.startswith("timm"):
            geometry, preprocess = _timm_geometry(built.network.model)
        else:
            geometry, preprocess = _transformers_geometry(folder, trusted)
        steps: Any = geometry | _colours(preprocess)
        return steps if _reproduces(steps, preprocess, spec) else None
    except Exception as error:  # each preprocessor raises its own kinds, and the model is of use without one
        raise_if_ours(error)
        return None
