"""Runs an artifact for another CPU under qemu-user, or one for Windows under wine."""

from __future__ import annotations

import io
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from compiler.artifact.samples import Inputs
from compiler.runtime import ModelError
from compiler.runtime.loaded import LEVEL_VARIABLE, MAIN_ENTRY
from compiler.targets import Cpu
from compiler.targets.emulators import emulator_command
from compiler.toolchain.zig import run_cc


class EmulatedProgram:
    """One of the C programs beside this file, linked with an artifact's runtime."""

    def __init__(self, cpu: Cpu, source: str, artifact: Path, work: Path) -> None:
        self.artifact = artifact
        self.settings = os.environ | {LEVEL_VARIABLE: cpu.level}
        program = work / ("replay.exe" if cpu.architecture.system == "Windows" else "replay")
        run_cc(cpu, ["-O1", Path(__file__).with_name(source), artifact / cpu.architecture.runtime_name], program)
        self.command = [*(emulator_command(cpu) or ()), str(program), "."]

    def run(self, given: bytes, *arguments: str) -> bytes:
        command = [*self.command, *arguments]
        done = subprocess.run(command, input=given, capture_output=True, cwd=self.artifact, env=self.settings)
        if done.returncode:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ModelError(f"{last_words} (under {Path(self.command[0]).name}, with status {done.returncode})")
        return done.stdout


class Emulator:
    def __init__(
        self, cpu: Cpu, artifact: Path, output_types: Sequence[str], work: Path, entry: str = MAIN_ENTRY
    ) -> None:
        self.output_types = output_types
        self.entry = entry
        self.program = EmulatedProgram(cpu, "replay.c", artifact, work)

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        parts = (np.array([x.ndim, *x.shape, x.nbytes], "<i8").tobytes() + x.tobytes() for x in inputs.values())
        stream = io.BytesIO(self.program.run(b"".join(parts), self.entry))

        def numbers(count: int) -> list[int]:
            return np.frombuffer(stream.read(8 * count), "<i8").tolist()

        outputs = []
        for dtype in self.output_types:
            *shape, size = numbers(numbers(1)[0] + 1)
            outputs.append(np.frombuffer(stream.read(size), dtype).reshape(shape))
        return outputs
