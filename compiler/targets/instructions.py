"""The multiply-add instructions that a matrix product can be built on, with their costs.

A CPU's row lists the ones that it has. Where one is slower or faster than usual, the row lists a copy with that cost.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

WORD_BYTES = 4
TILE_SIDE = 16  # of an AMX tile, in rows and in words
_BYTES = {"int8": 1, "uint8": 1, "int16": 2, "bfloat16": 2}
_FEW_CHANNELS = 7  # as an image has


@dataclass(frozen=True)
class Cost:
    """The cost of adding one vector of products to a vector of totals."""

    cycles: float = 0.5  # between one and the next, where they are independent
    latency: int = 4
    spare_registers: int = 0  # for results in between, where the step takes several instructions


class Form(Enum):
    """How much an instruction multiplies at once, which decides its micro-kernel."""

    WORDS = auto()  # one word of data by a vector of words
    PAIRS = auto()  # the same in three instructions, through 16-bit sums of two bytes
    BLOCKS = auto()  # two rows by two columns, two words deep
    TILES = auto()  # AMX: 16 rows by 16 columns, up to 16 words deep


@dataclass(frozen=True)
class DotProduct:
    """An instruction that multiplies the narrow numbers in each 32-bit word, and adds them to that lane's total."""

    name: str
    data: str
    weights: str
    cost: Cost = Cost()
    feature: str | None = None  # of the CPU, if an artifact that does not use the instruction can do without it
    form: Form = Form.WORDS
    largest_pair: int | None = None  # it saturates if two neighbouring weights add up to more than this

    @property
    def count(self) -> int:
        """How many numbers a word holds."""
        return WORD_BYTES // _BYTES[self.data]

    @property
    def run(self) -> int:
        """How many of a column's weights it reads from one place."""
        return {Form.PAIRS: 2, Form.BLOCKS: 2 * self.count}.get(self.form, self.count)

    @property
    def total(self) -> str:
        return "float32" if self.data == "bfloat16" else "int32"

    @property
    def cycles_per_product(self) -> float:
        return self.cost.cycles / self.count

    def takes(self, channels: int, plain_conv: bool) -> bool:
        """Channels must fill whole steps. A few are padded with zeros, if a step has a single multiplication."""
        is_single = self.form is Form.WORDS and not self.largest_pair
        pads = plain_conv and 1 < channels <= _FEW_CHANNELS and is_single
        return channels % max(self.count, self.run) == 0 or pads


def tile_depth(words: int) -> int:
    """How many words of a depth each AMX instruction takes, so that none is left over. 0 if too few to pay."""
    return next((step for step in range(TILE_SIDE, TILE_SIDE // 2 - 1, -1) if words % step == 0), 0)


FLOAT_MULTIPLY_ADD = Cost()
PMADDWD = DotProduct("pmaddwd", "int16", "int16", Cost(spare_registers=1))
PMADDUBSW = DotProduct("pmaddubsw", "uint8", "int8", Cost(0.69, spare_registers=2), largest_pair=128)
VPDPBUSD = DotProduct("vpdpbusd", "uint8", "int8", feature="avx512vnni")
VPDPWSSD = DotProduct("vpdpwssd", "int16", "int16", feature="avx512vnni")
AVX_VNNI = (replace(VPDPBUSD, feature="avxvnni"), replace(VPDPWSSD, feature="avxvnni"))
VDPBF16PS = DotProduct("vdpbf16ps", "bfloat16", "bfloat16", feature="avx512bf16")
_TILE_COST = Cost(0.125)  # twice the instruction's own, for loading the tiles
TDPBUSD = DotProduct("tdpbusd", "uint8", "int8", _TILE_COST, "amx-int8", Form.TILES)
TDPBF16PS = DotProduct("tdpbf16ps", "bfloat16", "bfloat16", _TILE_COST, "amx-bf16", Form.TILES)

SMLAL = DotProduct("smlal", "int8", "int8", Cost(1.0), form=Form.PAIRS)
SDOT = DotProduct("sdot", "int8", "int8", feature="dotprod")
SMMLA = DotProduct("smmla", "int8", "int8", Cost(0.25), "i8mm", Form.BLOCKS)
BFDOT = DotProduct("bfdot", "bfloat16", "bfloat16", feature="bf16")
BFMMLA = DotProduct("bfmmla", "bfloat16", "bfloat16", Cost(0.25), "bf16", Form.BLOCKS)
