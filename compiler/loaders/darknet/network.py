"""The state of a walk through a Darknet model's layers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compiler.errors import InputError, InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.darknet.files import Section, Weights


class Feature(NamedTuple):
    """A layer's output."""

    wire: Any
    channels: int
    height: int
    width: int

    def after_window(self, reach: int, padding: int, strides: list[int]) -> list[int]:
        """The height and width that a sliding window gives. The padding is that of both sides together."""
        if min(self.height, self.width) + padding < reach:
            raise InputError(
                f"its input, {self.height} by {self.width}, is smaller than its window. Use a larger image."
            )
        return [(extent + padding - reach) // step + 1 for extent, step in zip(self[2:], strides, strict=True)]


@dataclass
class Scratch:
    """The one buffer, at first all zeros, into which every convolution of Darknet unfolds its input.

    A dilated convolution that is short of padding reads more of it than it writes. That has a meaning only while no
    other layer writes there; otherwise the result holds leftovers of other layers and of the previous image.
    """

    most_written: int = 0
    blank_from: dict[int, int] = field(default_factory=dict)  # by the line of each layer that reads too much

    def use(self, section: Section, written: int, read: int) -> None:
        self.most_written = max(self.most_written, written)
        if read > written:
            self.blank_from[section.line] = written
        for line, start in self.blank_from.items():
            if start < self.most_written:
                raise UnsupportedAttributeError(
                    f"the convolution of line {line} has dilation without pad=1. Darknet then reads memory that "
                    "other layers left behind, so the model has no defined result."
                )


@dataclass
class Network:
    writer: Any  # an OnnxWriter, or a stand-in while the weights are being counted
    weights: Weights
    image: Feature
    features: list[Feature | None] = field(default_factory=list)  # None for a layer that no other may read
    scratch: Scratch = field(default_factory=Scratch)

    def _output_of(self, number: int) -> Feature:
        if (feature := self.features[number]) is None:
            raise UnsupportedAttributeError("reading the output of a [region] or [cost] layer is not supported.")
        return feature

    @property
    def last(self) -> Feature:
        return self._output_of(-1) if self.features else self.image

    def earlier(self, section: Section, key: str) -> list[Feature]:
        numbers = [n if n >= 0 else len(self.features) + n for n in section.integers(key)]
        if not all(0 <= n < len(self.features) for n in numbers):
            raise InvalidAttributeError(f"{key}={section.options[key]} names a layer that does not come before it.")
        return [self._output_of(n) for n in numbers]
