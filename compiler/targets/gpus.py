"""Graphics processors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum


class Device(IntEnum):
    """DLPack's numbers."""

    CPU = 1
    CUDA = 2
    OPENCL = 4

    @property
    def title(self) -> str:
        return "OpenCL" if self is Device.OPENCL else self.name


@dataclass(frozen=True)
class Gpu:
    device: Device
    name: str
    threads: int  # in a group
    processors: int  # each runs a few groups at a time
    code: int | None = None  # CUDA's compute capability, as in sm_75
    cuda_version: int | None = None  # the major version of the device's driver, where it is known
    shared_bytes: int = 48 << 10  # that a group may have, on every GPU that may run the code
    most_totals: int = 64  # of a product, in each thread's registers

    def __str__(self) -> str:
        return f"{self.name} ({self.device.title}{f', sm_{self.code}' if self.code else ''})"


def nvidia(name: str, code: int | None, processors: int, cuda_version: int | None = None) -> Gpu:
    return Gpu(Device.CUDA, name, 256, processors, code, cuda_version)


# Older Malis allow no more than 64 threads to a kernel that uses many registers.
MALI = Gpu(Device.OPENCL, "Mali", 64, 8, shared_bytes=16 << 10, most_totals=16)
INTEL_GRAPHICS = replace(MALI, name="Intel graphics", processors=16)
