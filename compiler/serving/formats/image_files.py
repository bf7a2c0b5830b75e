"""An image file as a request, which Neo's container for image classifiers also takes."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from compiler.serving.failures import Refusal, bad_input
from compiler.tables.images import MAX_PIXELS, prepare, resized_size

KINDS = ("application/x-image", "image/jpeg", "image/png", "image/webp", "image/bmp", "image/gif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF")  # some of Pillow's others run a program to decode
_DEEP_MODES = ("I", "F")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


def _refuse_if_large(pixels: float, what: str) -> None:
    if pixels > MAX_PIXELS:
        raise Refusal(413, f"{what} has more pixels than the limit of {MAX_PIXELS:,}.")


def _decode(body: bytes) -> Any:
    """Upright and in RGB, as transformers' pipelines load one."""
    try:
        image = Image.open(io.BytesIO(body), formats=_FORMATS)
        _refuse_if_large(image.width * image.height, "The image")
        if image.mode.startswith(_DEEP_MODES):
            raise bad_input("The image has more than 8 bits of grey. Scale it to 8, or send an array.")
        return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        _refuse_if_large(math.inf, "The image")
    except Image.UnidentifiedImageError:
        raise bad_input(f"The body is not an image in any of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise bad_input(f"The image is damaged: {error!s:.200}.") from None


def read(body: bytes, metadata: Mapping[str, Any]) -> np.ndarray:
    if "Image" not in metadata:
        raise Refusal(
            415,
            "This model takes only arrays, as application/x-npy, application/json or text/csv. An image needs a model "
            "that was compiled from a Hugging Face or timm folder, which says how to prepare one.",
        )
    image = _decode(body)
    size = resized_size(image.height, image.width, metadata["Image"])
    _refuse_if_large(math.prod(size), "Once it is resized for the model, the image")
    if not all(size):
        raise bad_input(f"The image is too narrow to resize, at {image.width} x {image.height}.")
    return prepare(image, metadata["Image"])[None]
