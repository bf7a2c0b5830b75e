"""The devices and platforms that --target names."""

from __future__ import annotations

from dataclasses import dataclass, replace

from compiler.targets import cpus, systems
from compiler.targets.cpus import AVX2, AVX512, CORTEX_A53, CORTEX_A57, CORTEX_A72, NEON, NEOVERSE_N1, SSE2, SSE4, Cpu
from compiler.targets.gpus import INTEL_GRAPHICS, MALI, Gpu, nvidia


@dataclass(frozen=True)
class Target:
    name: str
    cpu: Cpu
    description: str
    gpu: Gpu | None = None
    unused: str | None = None  # an accelerator that we have no code for
    better: tuple[Cpu, ...] = ()  # further CPUs that it may meet, the best first

    @property
    def levels(self) -> list[Cpu]:
        """The CPUs that an artifact may have code for, the best first. A system may withhold AMX."""
        better = (cpu.under(self.cpu.architecture) for cpu in self.better)
        levels = dict.fromkeys([*better, self.cpu, self.cpu.without_tiles()])
        return [replace(cpu, winograd=self.cpu.winograd) for cpu in levels]

    def for_cpu(self, cpu: Cpu) -> Target:
        return replace(self, cpu=cpu, better=())


@dataclass(frozen=True)
class Refusal:
    name: str
    reason: str
    nearest: str


_RASPBERRY_32 = cpus.CORTEX_A15  # the later cores run ARMv7 code as this one does
_ANDROID_ARM64 = NEON.under(systems.ANDROID_ARM64)
_WITHOUT_AMX = cpus.X86_LEVELS[1:]  # the runtime asks for it only on Linux


def _instances(families: str, cpu: Cpu, core: str, gpu: Gpu | None = None) -> list[Target]:
    return [Target(f"ml_{name}", cpu, f"EC2 {name.capitalize()} ({core})", gpu) for name in families.split()]


DEVICES = (
    Target("lambda", cpus.AVX, "AWS Lambda on x86-64", better=cpus.X86_LEVELS),
    *_instances("c4", AVX2, "Haswell"),
    *_instances("m4 t2", AVX2, "Haswell or Broadwell"),
    *_instances("c5 c5d c5n m5 m5d r5 r5d t3", AVX512, "Skylake or Cascade Lake"),
    *_instances("c6i c6in m6i r6i", cpus.ICE_LAKE, "Ice Lake"),
    *_instances("c7i m7i r7i", cpus.SAPPHIRE_RAPIDS, "Sapphire Rapids"),
    *_instances("c6a m6a r6a", cpus.ZEN3, "Zen 3"),
    *_instances("c7a m7a r7a", cpus.ZEN4, "Zen 4"),
    *_instances("c6g c6gd c6gn m6g m6gd r6g r6gd", NEOVERSE_N1, "Graviton2"),
    *_instances("c7g m7g r7g r7gd", cpus.NEOVERSE_V1, "Graviton3"),
    *_instances("c8g m8g r8g", cpus.NEOVERSE_V1.with_caches(64, 2048), "Graviton4"),
    Target("ml_p2", AVX2, "EC2 P2 (Broadwell)", unused="K80, which CUDA 12 cannot compile for"),
    *_instances("p3", AVX2, "Broadwell", nvidia("V100", 70, 80)),
    *_instances("g4dn", cpus.AVX512_VNNI, "Cascade Lake", nvidia("T4", 75, 40)),
    *_instances("g5", cpus.ZEN3, "Zen 2", nvidia("A10G", 86, 80)),
    *_instances("g6", cpus.ZEN3, "Zen 3", nvidia("L4", 89, 58)),
    *_instances("g6e", cpus.ZEN3, "Zen 3", nvidia("L40S", 89, 142)),
    *_instances("p4d p4de", AVX512, "Cascade Lake", nvidia("A100", 80, 108)),
    *_instances("p5", cpus.ZEN3, "Zen 3", nvidia("H100", 90, 132)),
    *_instances("p5e", cpus.ZEN3, "Zen 3", nvidia("H200", 90, 132)),
    *_instances("p5en", cpus.SAPPHIRE_RAPIDS, "Sapphire Rapids", nvidia("H200", 90, 132)),
    Target("jetson_nano", CORTEX_A57, "Jetson Nano (Cortex-A57)", nvidia("Maxwell", 53, 2, cuda_version=10)),
    Target("jetson_tx1", CORTEX_A57, "Jetson TX1 (Cortex-A57)", nvidia("Maxwell", 53, 4, cuda_version=10)),
    Target("jetson_tx2", CORTEX_A57, "Jetson TX2 (Cortex-A57 and Denver 2)", nvidia("Pascal", 62, 4, cuda_version=10)),
    Target(
        "jetson_xavier", NEON.with_caches(64, 1024), "Jetson Xavier (Carmel)", nvidia("Volta", 72, 8, cuda_version=10)
    ),
    Target("jetson_orin", cpus.CORTEX_A76.with_caches(64, 256), "Jetson Orin (Cortex-A78AE)", nvidia("Ampere", 87, 16)),
    Target("rasp3b", _RASPBERRY_32.with_caches(32, 128), "Raspberry Pi 3 (Cortex-A53), 32-bit system"),
    Target("rasp4b", _RASPBERRY_32, "Raspberry Pi 4 (Cortex-A72), 32-bit system"),
    Target("rasp4b_64", CORTEX_A72, "Raspberry Pi 4 (Cortex-A72), 64-bit system"),
    Target("rasp5", cpus.CORTEX_A76, "Raspberry Pi 5 (Cortex-A76), 64-bit system"),
    Target("imx8qm", CORTEX_A53, "NXP i.MX 8QuadMax (Cortex-A72 and A53)"),
    Target("imx8mplus", CORTEX_A53, "NXP i.MX 8M Plus (Cortex-A53)", unused="NPU"),
    Target("deeplens", SSE4, "AWS DeepLens (Atom)", INTEL_GRAPHICS),
    Target("rk3399", CORTEX_A53, "Rockchip RK3399 (Cortex-A72 and A53)", MALI),
    Target("rk3288", cpus.CORTEX_A15, "Rockchip RK3288 (Cortex-A17)", MALI),
    Target("aisage", CORTEX_A53, "Acer aiSage (an RK3399)", MALI),
    Target("sbe_c", AVX2, "Snowball Edge, compute optimised"),
    Target("qcs603", _ANDROID_ARM64, "Qualcomm QCS603 (Kryo 300)", unused="Adreno GPU and Hexagon DSP"),
    Target("qcs605", _ANDROID_ARM64, "Qualcomm QCS605 (Kryo 300)", unused="Adreno GPU and Hexagon DSP"),
    Target("sitara_am57x", cpus.CORTEX_A15, "TI Sitara AM57x (Cortex-A15)", unused="EVE and C66x DSP"),
    Target("jacinto_tda4vm", CORTEX_A72.with_caches(32, 512), "TI Jacinto TDA4VM (Cortex-A72)", unused="C7x DSP"),
    *(Target(f"amba_cv{n}", CORTEX_A53, f"Ambarella CV{n} (Cortex-A53)", unused="CVflow engine") for n in (2, 22, 25)),
    Target("x86_win32", cpus.X86_SSE2.under(systems.WINDOWS_X86), "Windows 10 or later, 32-bit"),
    Target("x86_win64", SSE2.under(systems.WINDOWS_X86_64), "Windows 10 or later, 64-bit", better=_WITHOUT_AMX),
)

_PLAIN_PLATFORMS = (
    Target("LINUX_X86_64", SSE2, "Any x86-64 Linux", better=cpus.X86_LEVELS),
    Target("LINUX_X86", cpus.X86_SSE2, "32-bit x86 Linux"),
    Target("LINUX_ARM64", NEON, "Any 64-bit Arm Linux", better=cpus.ARM_LEVELS),
    Target("LINUX_ARM_EABIHF", cpus.ARMV7_NEON, "ARMv7 Linux, hard-float"),
    Target("LINUX_ARM_EABI", cpus.ARMV7_NEON.under(systems.ARMEL), "ARMv7 Linux, soft-float"),
    Target("LINUX_RISCV64", cpus.RV64GC, "RV64GC Linux, with glibc 2.27"),
    Target(
        "LINUX_X86_64_MUSL", SSE2.under(systems.X86_64_MUSL), "Alpine and the like, on x86-64", better=cpus.X86_LEVELS
    ),
    Target(
        "LINUX_ARM64_MUSL",
        NEON.under(systems.AARCH64_MUSL),
        "Alpine and the like, on 64-bit Arm",
        better=cpus.ARM_LEVELS,
    ),
    Target("ANDROID_X86_64", SSE4.under(systems.ANDROID_X86_64), "Android 5 or later, on x86-64"),
    Target("ANDROID_X86", cpus.X86_SSE2.under(systems.ANDROID_X86), "Android 5 or later, on x86"),
    Target("ANDROID_ARM64", _ANDROID_ARM64, "Android 5 or later, on 64-bit Arm", better=cpus.ARM_LEVELS),
    Target("ANDROID_ARM_EABI", cpus.ARMV7_NEON.under(systems.ANDROID_ARM), "Android 5 or later, on ARMv7"),
    Target("MACOS_ARM64", cpus.APPLE_M1, "macOS 13 or later, on Apple silicon"),
)
_ACCELERATORS = {
    "NVIDIA": (nvidia("NVIDIA", None, 40), "LINUX_X86_64 LINUX_ARM64"),
    "INTEL_GRAPHICS": (INTEL_GRAPHICS, "LINUX_X86_64 ANDROID_X86_64 ANDROID_X86"),
    "MALI": (MALI, "LINUX_ARM64 LINUX_ARM_EABIHF LINUX_ARM_EABI ANDROID_ARM64 ANDROID_ARM_EABI"),
}
PLATFORMS = (
    *_PLAIN_PLATFORMS,
    *(
        replace(plain, name=f"{plain.name}_{suffix}", gpu=gpu)
        for suffix, (gpu, names) in _ACCELERATORS.items()
        for plain in _PLAIN_PLATFORMS
        if plain.name in names.split()
    ),
)
ACCELERATOR_NAMES = (*_ACCELERATORS, "NNA")

_NEURON = "runs only code from the closed Neuron compiler"
REFUSALS = (
    Refusal("ml_inf1", f"Inferentia {_NEURON}", "ml_c5"),
    Refusal("ml_inf2", f"Inferentia2 {_NEURON}", "ml_c4"),
    Refusal("ml_trn1", f"Trainium {_NEURON}", "ml_c6i"),
    Refusal("ml_trn1n", f"Trainium {_NEURON}", "ml_c6i"),
    Refusal("ml_trn2", f"Trainium2 {_NEURON}", "ml_c7i"),
    Refusal("ml_eia2", "Elastic Inference was closed, and has been withdrawn", "ml_c5"),
    Refusal("coreml", "Core ML takes Apple's own model format, not native code (coremltools writes it)", "MACOS_ARM64"),
    Refusal("ANDROID_ARM_EABIHF", "Android has no hard-float ABI", "ANDROID_ARM_EABI"),
)
