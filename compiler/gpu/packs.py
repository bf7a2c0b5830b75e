"""Reads and stores neighbouring elements together, as one pack. That moves them in one instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.gpu import text
from compiler.ir.formula import Formula
from compiler.ir.layout import Layout
from compiler.kernels.formulas import Store

WIDEST_BYTES = 16
WIDTH = 4


def pack_type(dtype: str, width: int) -> str:
    return f"{text.storage_type(dtype)}_x{width}"


def holds_packs(layout: Layout, width: int) -> bool:
    """Whether its last axis is made of whole, aligned packs, given that its first element is aligned."""
    *strides, last = layout.strides
    return width == 1 or (last == 1 and all(extent % width == 0 for extent in (layout.shape[-1], *strides)))


def widest(aligned: bool, *layouts: Layout) -> int:
    return WIDTH if aligned and all(holds_packs(layout, WIDTH) for layout in layouts) else 1


def read_pack(number: int, layout: Layout, offset: str, width: int) -> str:
    return f"*(GLOBAL const {pack_type(layout.dtype, width)}*)(tensor{number} + ({offset}))"


@dataclass(frozen=True)
class PackedStore:
    """A kernel's store, for `width` elements along the last axis. `tensors` counts the kernel's, and its come last."""

    ending: Store
    tensors: int
    width: int

    @property
    def pack(self) -> str:
        return pack_type(self.ending.output.dtype, self.width)

    def compute(self, position: Sequence[str], into: str, result: str | None = None) -> str:
        """Fills the pack `into`. `result` is the main operator's value for the element numbered `part`."""
        value = self.ending.value
        first = self.tensors - len(self.ending.tensors)
        lines = []
        read: dict[Formula, str] = {}
        for part in value.formula.parts():
            if part.op == "read" and holds_packs(layout := value.operands[part.value], self.width):
                source = read_pack(first + part.value, layout, text.offset(layout, position), self.width)
                lines.append(f"const {pack_type(layout.dtype, self.width)} read{len(read)} = {source};")
                read[part] = text.widened(f"read{len(read)}.at[part]", layout.dtype)
        *outer, last = position
        steps, name = text.evaluate(value, first, [*outer, f"({last} + part)"], result, read)
        stored = text.narrowed(name, self.ending.output.dtype)
        loop = f"#pragma unroll\nfor (int part = 0; part < {self.width}; part++)"
        return "\n".join(["{", *lines, f"{loop} {{", steps, f"{into}.at[part] = {stored};", "}", "}"])

    def write(self, position: Sequence[str], pack: str) -> str:
        offset = text.offset(self.ending.output, position)
        return f"*(GLOBAL {self.pack}*)(tensor{self.tensors - 1} + ({offset})) = {pack};"

    def store(self, position: Sequence[str], result: str | None = None) -> str:
        return f"{self.pack} values;\n{self.compute(position, 'values', result)}\n{self.write(position, 'values')}"
