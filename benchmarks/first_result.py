"""From the start of a Python process to its first ResNet-50 result: time and peak memory, beside ONNX Runtime."""

import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from compiler import compile_model
from models import FOLDER, MODELS, fetch, onnx_file

ROUNDS = 9
PROGRAM = """
import sys, numpy
{load}
run({{"pixel_values": numpy.ones((1, 3, 224, 224), "float32")}})
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""
OURS = "from compiler.runtime import Model; run = Model(sys.argv[1], 2).run"
THEIRS = """
import functools, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
run = functools.partial(onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"]).run, None)
"""


def measure(load, path):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", PROGRAM.format(load=load), path], stdout=subprocess.PIPE) as process:
        peak = int(process.stdout.readline())
        return time.perf_counter() - start, peak * 1024 / 1e6


def unpacked(artifact, folder):
    with tarfile.open(artifact) as tar:
        tar.extractall(folder, filter="data")
    return folder


def main():
    host, portable = (
        compile_model(fetch("resnet50"), FOLDER / "compiled", input_shape=MODELS["resnet50"].shapes, target=it).artifact
        for it in ("host", "LINUX_X86_64")
    )
    with tempfile.TemporaryDirectory() as folder:
        sides = {
            "`host`, unpacked": (OURS, unpacked(host, folder)),
            "`host`, from the tar.gz": (OURS, host),
            "`LINUX_X86_64`, unpacked": (OURS, unpacked(portable, Path(folder, "portable"))),
            "`LINUX_X86_64`, from the tar.gz": (OURS, portable),
            "ONNX Runtime": (THEIRS, onnx_file("resnet50")),
        }
        rounds = [[measure(*side) for side in sides.values()] for _ in range(ROUNDS)]
        print("| Loaded by | First result | Peak memory |\n|---|---|---|")
        for title, results in zip(sides, zip(*rounds, strict=True), strict=True):
            seconds, peaks = zip(*results, strict=True)
            print(f"| {title} | {statistics.median(seconds):.2f} s | {max(peaks):.0f} MB |")
        print(f"\nThe packed weights are {Path(folder, 'compiled.params').stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
