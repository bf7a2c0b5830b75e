"""CPUs. A row names only features that the runtime checks at load, so that they are all that LLVM may use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from compiler.targets import instructions, systems
from compiler.targets.instructions import FLOAT_MULTIPLY_ADD, PMADDUBSW, PMADDWD, SMLAL, Cost, DotProduct, Form
from compiler.targets.systems import Architecture

KIB = 1024
ZEN_CORE = "zen"  # not an instruction: as a feature, it keeps a level from the cores on which it would be slower
_LEVELS = {  # best first; `cpu_features.c` has the same order
    "amx-int8": "amx",
    "amx-bf16": "amx",
    ZEN_CORE: "avx512-zen",
    "avx512bf16": "avx512-bf16",
    "avx512vnni": "avx512-vnni",
    "avxvnni": "avx-vnni",
    "i8mm": "i8mm",
    "bf16": "bf16",
    "dotprod": "dotprod",
}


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
    llvm_features: tuple[str, ...] = ()  # beside those of the dot products
    winograd: bool = True  # whether its convolutions may use Winograd's method, which a compiler option can forbid

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes

    def dot_products_of(self, total: str) -> list[DotProduct]:
        """Those that sum in int32, or in float32."""
        return [instruction for instruction in self.dot_products if instruction.total == total]

    def with_dot_products(self, *added: DotProduct) -> Cpu:
        features = dict.fromkeys(filter(None, (*self.features, *(instruction.feature for instruction in added))))
        return replace(self, dot_products=(*added, *self.dot_products), features=tuple(features))

    def with_only(self, used: Iterable[DotProduct]) -> Cpu:
        """Without the features that serve only other instructions."""
        unused = {it.feature for it in self.dot_products} - {None, *(it.feature for it in used)}
        return replace(
            self,
            dot_products=tuple(it for it in self.dot_products if it.feature not in unused),
            features=tuple(feature for feature in self.features if feature not in unused),
        )

    def without_tiles(self) -> Cpu:
        return self.with_only(it for it in self.dot_products if it.form is not Form.TILES)

    def best_for(self, data: str) -> DotProduct | None:
        """The best instruction that multiplies vectors of that type."""
        return next((it for it in self.dot_products if it.data == data and it.form is Form.WORDS), None)

    @property
    def level(self) -> str:
        """Its name for NEO_CPU_LEVEL."""
        plain = "baseline" if self.vector_isa == "none" else self.vector_isa.lower().replace("-", "")
        return next((name for feature, name in _LEVELS.items() if feature in self.features), plain)

    def under(self, architecture: Architecture) -> Cpu:
        return replace(self, architecture=architecture)

    def with_caches(self, l1_kib: int, l2_kib: int) -> Cpu:
        return replace(self, l1_bytes=l1_kib * KIB, l2_bytes=l2_kib * KIB)

    def in_instructions_of(self, host: Cpu) -> Cpu:
        """The same tiles and vector widths, in code that `host` runs."""
        names = ("architecture", "llvm_name", "features", "llvm_features", "dot_products")
        return replace(self, **{name: getattr(host.without_tiles(), name) for name in names})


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
AVX_VNNI = replace(AVX2, qemu_name=None).with_dot_products(*instructions.AVX_VNNI).with_caches(48, 1280)
AVX512_VNNI = AVX512.with_dot_products(instructions.VPDPBUSD, instructions.VPDPWSSD)
AVX512_BF16 = AVX512_VNNI.with_dot_products(instructions.VDPBF16PS)
ICE_LAKE = AVX512_VNNI.with_caches(48, 1280)
# These cores have vdpbf16ps too, but it is slower there than float32.
AMX_INT8 = AVX512_VNNI.with_dot_products(instructions.TDPBUSD).with_caches(48, 2048)
SAPPHIRE_RAPIDS = AMX_INT8.with_dot_products(instructions.TDPBF16PS)
ZEN3 = AVX2.with_caches(32, 512)
ZEN4 = replace(AVX512_BF16, memory_bytes=8)  # it takes a vector in two halves
ZEN5 = replace(AVX512_BF16, memory_bytes=10).with_caches(48, 1024)
ZEN_LEVEL = replace(AVX512_VNNI, features=(*AVX512_VNNI.features, ZEN_CORE), memory_bytes=ZEN4.memory_bytes)
X86_SSE2 = Cpu(
    systems.X86, "pentium4", "SSE2", ("sse2",), 16, 8, 2, "qemu32", spare_registers=1, dot_products=(PMADDWD,)
)

_GENERIC_ARM = Cpu(systems.AARCH64, "generic", "NEON", (), 16, 32, 12, "cortex-a53", by_lane=True, spare_registers=4)
NEON = replace(_GENERIC_ARM, llvm_features=("+fix-cortex-a53-835769",)).with_dot_products(SMLAL)
CORTEX_A53 = replace(NEON, llvm_name="cortex-a53").with_caches(32, 128)
CORTEX_A57 = replace(NEON, llvm_name="cortex-a57", qemu_name="cortex-a57").with_caches(32, 512)
CORTEX_A72 = replace(NEON, llvm_name="cortex-a72", qemu_name="cortex-a72")
# The core's name sets the order of instructions, and must not bring features that are not checked at load.
_NEOVERSE = replace(
    _GENERIC_ARM, llvm_name="neoverse-n1", qemu_name="neoverse-n1", llvm_features=("-dotprod", "-fullfp16", "-rdm")
)
NEOVERSE_N1 = _NEOVERSE.with_dot_products(instructions.SDOT).with_caches(64, 1024)
_I8MM = replace(NEOVERSE_N1, qemu_name="max").with_dot_products(instructions.SMMLA)
NEOVERSE_V1 = _I8MM.with_dot_products(instructions.BFMMLA, instructions.BFDOT)
CORTEX_A76 = replace(NEOVERSE_N1, llvm_name="cortex-a76").with_caches(64, 512)
# Every such Mac has dot products. Its matrix and bfloat16 instructions are no faster than what they would replace.
APPLE_M1 = (
    replace(_GENERIC_ARM, architecture=systems.MACOS_ARM64, llvm_name="apple-m1")
    .with_dot_products(replace(instructions.SDOT, feature=None))
    .with_caches(128, 2048)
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
    dot_products=(SMLAL,),
)
CORTEX_A15 = replace(ARMV7_NEON, qemu_name="cortex-a15")
RV64GC = Cpu(
    systems.RISCV64, "generic-rv64", "none", (), 16, 8, 8, "rv64", llvm_features=("+m", "+a", "+f", "+d", "+c")
)

# The levels above the baseline, best first, of a target that names no one CPU.
X86_LEVELS = (AMX_INT8, ZEN_LEVEL, AVX512_VNNI, AVX512, AVX_VNNI, ZEN3)
ARM_LEVELS = (_I8MM, NEOVERSE_N1)

# For each architecture, best first: what `host` and the options mcpu and mattr choose from.
FAMILIES = {
    "x86_64": (SAPPHIRE_RAPIDS, AVX512_BF16, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, AVX, SSE4, SSE2),
    "x86": (X86_SSE2,),
    "aarch64": (NEOVERSE_V1, NEOVERSE_N1, NEON),
    "armv7": (ARMV7_NEON, ARMV7_VFP),
    "riscv64": (RV64GC,),
}
