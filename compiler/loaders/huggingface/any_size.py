"""Stands in, during an export, for the helpers in which transformers decides something from an image's size.

An export keeps one side of each Python branch, and so holds for only some sizes. These give the same results by
arithmetic alone. The check compares the artifact with transformers' own code.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

_PADDED = (1,) * 6  # Swin's layers look at the amounts only to skip a crop that would do nothing


def _pad_as_tensorflow(features: Any, layer: Any) -> Any:
    amounts = []
    for axis in (-1, -2):
        stride, kernel, extent = layer.stride[axis], layer.kernel_size[axis], features.shape[axis]
        # In this form the extent cancels out of the padded one, which keeps later sizes short.
        total = (extent - 1) // stride * stride + kernel - extent
        total = total if kernel >= stride else torch.sym_max(total, 0)
        amounts += [total // 2 * layer.dilation[axis], (total - total // 2) * layer.dilation[axis]]
    return functional.pad(features, amounts)


def _missing(extent: Any, multiple: int) -> Any:
    return (extent + multiple - 1) // multiple * multiple - extent


def _pad_to_patches(part: Any, pixels: Any, height: Any, width: Any) -> Any:
    return functional.pad(pixels, (0, _missing(width, part.patch_size[1]), 0, _missing(height, part.patch_size[0])))


def _pad_channels_last(features: Any, height: Any, width: Any, multiple: int) -> Any:
    return functional.pad(features, (0, 0, 0, _missing(width, multiple), 0, _missing(height, multiple)))


def _pad_to_pairs(_: Any, features: Any, height: Any, width: Any) -> Any:
    return _pad_channels_last(features, height, width, 2)


def _pad_to_windows(part: Any, features: Any, height: Any, width: Any) -> tuple[Any, tuple[int, ...]]:
    return _pad_channels_last(features, height, width, part.window_size), _PADDED


def _copy_always(part: Any, *arguments: Any, **keywords: Any) -> Any:
    """Whether a crop is contiguous depends on whether there was any padding."""
    with patch("torch.Tensor.contiguous", lambda x: x.clone(memory_format=torch.contiguous_format)):
        return type(part).forward(part, *arguments, **keywords)


def _interpolate_always(part: Any, *arguments: Any, **keywords: Any) -> Any:
    """transformers skips this at the size that it was trained on, unless it is being traced."""
    with patch("torch.jit.is_tracing", return_value=True):
        return type(part).interpolate_pos_encoding(part, *arguments, **keywords)


def _unfold_resized(part: Any, features: Any) -> tuple[Any, dict[str, Any]]:
    """MobileViT resizes its features to whole patches, unless they are that already."""
    batch, channels, *size = features.shape
    steps = (part.patch_height, part.patch_width)
    rows, columns = ((extent + step - 1) // step for extent, step in zip(size, steps, strict=True))
    resized = functional.interpolate(features, (rows * steps[0], columns * steps[1]), mode="bilinear")
    patches = resized.reshape(batch, channels, rows, steps[0], columns, steps[1]).permute(0, 3, 5, 2, 4, 1)
    facts = {"orig_size": size, "batch_size": batch, "channels": channels, "interpolate": True}
    facts |= {"num_patches": rows * columns, "num_patches_height": rows, "num_patches_width": columns}
    return patches.reshape(-1, rows * columns, channels), facts


_SWIN_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    "PatchEmbeddings": {"maybe_pad": _pad_to_patches},
    "PatchMerging": {"maybe_pad": _pad_to_pairs},
    "Layer": {"maybe_pad": _pad_to_windows, "forward": _copy_always},
}
_METHODS = {family + part: methods for family in ("Swin", "Swinv2") for part, methods in _SWIN_METHODS.items()}
_METHODS["MobileViTLayer"] = {"unfolding": _unfold_resized}
_FUNCTIONS = {"apply_tf_padding": _pad_as_tensorflow, "torch_int": torch.sym_int}


def _stand_ins(part: Any) -> Iterator[tuple[Any, str, Any]]:
    kind = type(part)
    module = sys.modules[kind.__module__]
    yield from ((module, name, function) for name, function in _FUNCTIONS.items())
    yield part, "interpolate_pos_encoding", partial(_interpolate_always, part)
    yield from ((part, name, partial(method, part)) for name, method in _METHODS.get(kind.__name__, {}).items())


@contextmanager
def for_any_image_size(network: Any) -> Iterator[None]:
    parts = [part for part in network.modules() if type(part).__module__.startswith("transformers.models.")]
    with ExitStack() as patches:
        for owner, name, stand_in in (found for part in parts for found in _stand_ins(part)):
            if callable(getattr(owner, name, None)):
                patches.enter_context(patch.object(owner, name, stand_in))
        yield
