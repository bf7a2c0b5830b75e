"""Compiles CUDA source ahead of time, with the NVRTC library from the `cuda` extra."""

from __future__ import annotations

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata

from compiler.errors import CompileError, InputError
from compiler.targets import Gpu

PACKAGE, VERSION = "nvidia-cuda-nvrtc-cu12", 12
OLDEST_CODE = 50
_OLD_PTX = b".version 6.0"  # CUDA 9's. For sm_50, NVRTC uses no later instruction, but drivers go by this line.


@cache
def library() -> ctypes.CDLL:
    try:
        files = {file.name: str(file.locate()) for file in metadata.files(PACKAGE) or ()}
    except metadata.PackageNotFoundError:
        raise InputError(
            "An NVIDIA target needs the cuda extra, which is not installed; "
            "add it with: pip install 'neo-compile[cuda]'"
        ) from None
    # NVRTC loads this by name, from a folder that the loader does not search.
    ctypes.CDLL(next(path for name, path in files.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(files[f"libnvrtc.so.{VERSION}"])


def check_code(code: int) -> None:
    count = ctypes.c_int()
    library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    library().nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
    if code not in known:
        raise InputError(f"The gpu-code sm_{code} is not supported. These are: {', '.join(f'sm_{n}' for n in known)}.")


def _compile(source: str, architecture: str, result: str) -> bytes:
    nvrtc, program, size = library(), ctypes.c_void_p(), ctypes.c_size_t()

    def fetch(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--disable-warnings"]
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            raise CompileError(f"NVRTC failed for {architecture}: {fetch('ProgramLog')[:500].decode(errors='replace')}")
        return fetch(result)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def compile_images(source: str, gpu: Gpu) -> list[bytes]:
    """Machine code where the GPU is known and its driver can read ours, and then PTX, which any driver compiles."""
    library()
    with ThreadPoolExecutor() as pool:
        readable = gpu.code and (gpu.cuda_version or VERSION) >= VERSION
        machine_code = [pool.submit(_compile, source, f"sm_{gpu.code}", "CUBIN")] if readable else []
        portable = re.sub(rb"(?m)^\.version \S+", _OLD_PTX, _compile(source, f"compute_{OLDEST_CODE}", "PTX"))
        return [*(future.result() for future in machine_code), portable.rstrip(b"\0")]
