"""The multiply-add instructions that a matrix product can be built on, with their costs.

A CPU's row lists the ones that it has. Where one is slower or faster than usual, the row lists a copy with that cost.
"""

from __future__ import annotations

from dataclasses import dataclass

WORD_BYTES = 4
_BYTES = {"int8": 1, "uint8": 1, "int16": 2, "bfloat16": 2}
_FEW_CHANNELS = 7  # as an image has


@dataclass(frozen=True)
class Cost:
    """The cost of adding one vector of products to a vector of totals."""

    cycles: float = 0.5  # between one and the next, where they are independent
    latency: int = 4
    spare_registers: int = 0  # for results in between, where the step takes several instructions


@dataclass(frozen=True)
class DotProduct:
    """An instruction that multiplies the narrow numbers in each 32-bit word, and adds them to that lane's total."""

    name: str
    data: str
    weights: str
    cost: Cost = Cost()
    largest_pair: int | None = None  # it saturates if two neighbouring weights add up to more than this

    @property
    def count(self) -> int:
        """How many numbers a word holds."""
        return WORD_BYTES // _BYTES[self.data]

    @property
    def total(self) -> str:
        return "float32" if self.data == "bfloat16" else "int32"

    @property
    def cycles_per_product(self) -> float:
        return self.cost.cycles / self.count

    def takes(self, channels: int, plain_conv: bool) -> bool:
        """Channels must fill whole words. A few are padded with zeros, if a step is a single instruction."""
        pads = plain_conv and 1 < channels <= _FEW_CHANNELS and not self.cost.spare_registers
        return channels % self.count == 0 or pads


FLOAT_MULTIPLY_ADD = Cost()
PMADDWD = DotProduct("pmaddwd", "int16", "int16", Cost(spare_registers=1))
PMADDUBSW = DotProduct("pmaddubsw", "uint8", "int8", Cost(0.69, spare_registers=2), largest_pair=128)
VPDPBUSD = DotProduct("vpdpbusd", "uint8", "int8")
VDPBF16PS = DotProduct("vdpbf16ps", "bfloat16", "bfloat16")
SDOT = DotProduct("sdot", "int8", "int8")
BFDOT = DotProduct("bfdot", "bfloat16", "bfloat16")
