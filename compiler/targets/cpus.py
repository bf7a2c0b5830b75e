"""CPUs. A row names only features that the runtime checks at load, so that they are all that LLVM may use."""

from __future__ import annotations

from dataclasses import dataclass, replace

from compiler.targets import systems
from compiler.targets.instructions import (
    BFDOT,
    FLOAT_MULTIPLY_ADD,
    PMADDUBSW,
    PMADDWD,
    SDOT,
    VDPBF16PS,
    VPDPBUSD,
    Cost,
    DotProduct,
)
from compiler.targets.systems import Architecture

KIB = 1024


@dataclass(frozen=True)
class Cpu:
    architecture: Architecture
    llvm_name: str
    vector_isa: str
    features: tuple[str, ...]  # beyond the architecture's baseline
    vector_bytes: int
    vector_registers: int
    row_pointers: int  # how many pointers an inner loop can keep in registers
    qemu_name: str | None  # None where qemu cannot emulate it
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 256 * KIB  # one core's share
    memory_bytes: int = 3  # that a core reads from memory in the time of two vector multiply-adds
    by_lane: bool = False  # a multiply-add can take one factor from any lane of a register
    multiply_add: Cost = FLOAT_MULTIPLY_ADD
    dot_products: tuple[DotProduct, ...] = ()  # the best first
    spare_registers: int = 0  # that a tile leaves free, for products not yet added or for weights loaded early
    llvm_features: tuple[str, ...] = ()
    winograd: bool = True  # whether its convolutions may use Winograd's method, which a compiler option can forbid

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes

    def dot_products_of(self, total: str) -> list[DotProduct]:
        """Those that sum in int32, or in float32."""
        return [instruction for instruction in self.dot_products if instruction.total == total]

    def with_dot_product(self, instruction: DotProduct, feature: str) -> Cpu:
        return replace(
            self,
            dot_products=(instruction, *self.dot_products),
            features=(*self.features, feature),
            llvm_features=(*self.llvm_features, f"+{feature}"),
        )

    def under(self, architecture: Architecture) -> Cpu:
        return replace(self, architecture=architecture)

    def with_caches(self, l1_kib: int, l2_kib: int) -> Cpu:
        return replace(self, l1_bytes=l1_kib * KIB, l2_bytes=l2_kib * KIB)

    def in_instructions_of(self, host: Cpu) -> Cpu:
        """The same tiles and vector widths, in code that `host` runs."""
        names = ("architecture", "llvm_name", "features", "llvm_features", "dot_products")
        return replace(self, **{name: getattr(host, name) for name in names})


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
_SSSE3 = (PMADDUBSW, PMADDWD)

SSE2 = Cpu(systems.X86_64, "x86-64", "SSE2", (), 16, 16, 8, "qemu64", spare_registers=1, dot_products=(PMADDWD,))
SSE4 = replace(SSE2, llvm_name="x86-64-v2", vector_isa="SSE4.2", features=_V2, qemu_name="Nehalem", dot_products=_SSSE3)
AVX = replace(
    SSE4, vector_isa="AVX", features=(*_V2, "avx"), vector_bytes=32, qemu_name="SandyBridge", llvm_features=("+avx",)
)
AVX2 = Cpu(systems.X86_64, "x86-64-v3", "AVX2", _V3, 32, 16, 8, "Haswell", dot_products=_SSSE3)
# Left to itself, LLVM joins independent loads into gathers, which are slower than the loads that they replace.
_NO_GATHERS = ("+prefer-no-gather", "+prefer-no-scatter")
AVX512 = Cpu(
    systems.X86_64, "x86-64-v4", "AVX-512", _V4, 64, 32, 8, None, dot_products=_SSSE3, llvm_features=_NO_GATHERS
).with_caches(32, 1024)
AVX512_VNNI = AVX512.with_dot_product(VPDPBUSD, "avx512vnni")
AVX512_BF16 = AVX512_VNNI.with_dot_product(VDPBF16PS, "avx512bf16")
ZEN4 = replace(AVX512_BF16, memory_bytes=8)  # it takes a vector in two halves
X86_SSE2 = Cpu(
    systems.X86, "pentium4", "SSE2", ("sse2",), 16, 8, 2, "qemu32", spare_registers=1, dot_products=(PMADDWD,)
)

NEON = Cpu(systems.AARCH64, "generic", "NEON", (), 16, 32, 12, "cortex-a53", by_lane=True, spare_registers=4)
CORTEX_A53 = replace(NEON, llvm_name="cortex-a53").with_caches(32, 128)
CORTEX_A57 = replace(NEON, llvm_name="cortex-a57", qemu_name="cortex-a57").with_caches(32, 512)
CORTEX_A72 = replace(NEON, llvm_name="cortex-a72", qemu_name="cortex-a72")
NEOVERSE_N1 = replace(
    NEON, llvm_name="neoverse-n1", features=("dotprod", "fp16", "rdm"), qemu_name="neoverse-n1", dot_products=(SDOT,)
).with_caches(64, 1024)
NEOVERSE_V1 = replace(NEOVERSE_N1, qemu_name="max").with_dot_product(BFDOT, "bf16")
CORTEX_A76 = replace(NEOVERSE_N1, llvm_name="cortex-a76").with_caches(64, 512)
APPLE_M1 = replace(NEON, architecture=systems.MACOS_ARM64, llvm_name="apple-m1", dot_products=(SDOT,)).with_caches(
    128, 2048
)

# Without vector instructions, LLVM spreads each of our vectors over four scalar registers.
ARMV7_VFP = Cpu(
    systems.ARMHF, "generic", "none", ("vfpv3",), 16, 8, 4, "cortex-a9", llvm_features=("-neon", "+vfp3d16")
)
ARMV7_NEON = Cpu(
    systems.ARMHF,
    "generic",
    "NEON",
    ("neon",),
    16,
    16,
    4,
    "cortex-a9",
    by_lane=True,
    spare_registers=4,
    llvm_features=("+neon",),
)
CORTEX_A15 = replace(ARMV7_NEON, qemu_name="cortex-a15")
RV64GC = Cpu(
    systems.RISCV64, "generic-rv64", "none", (), 16, 8, 8, "rv64", llvm_features=("+m", "+a", "+f", "+d", "+c")
)

# For each architecture, best first: what `host` and the options mcpu and mattr choose from.
FAMILIES = {
    "x86_64": (AVX512_BF16, AVX512_VNNI, AVX512, AVX2, AVX, SSE4, SSE2),
    "x86": (X86_SSE2,),
    "aarch64": (NEOVERSE_V1, NEOVERSE_N1, NEON),
    "armv7": (ARMV7_NEON, ARMV7_VFP),
    "riscv64": (RV64GC,),
}
