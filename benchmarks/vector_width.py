"""The AVX2 build (`ml_c4`) beside the host's AVX-512 build, both run here, as a Markdown table."""

import argparse
from pathlib import Path

import numpy as np

from compiler import compile_model
from compiler.runtime import Model
from models import FOLDER, MODELS, fetch, onnx_file
from rivals import onnx_runtime
from speed import VARIANTS, race


def rows(name, options):
    benchmark, random = MODELS[name], np.random.default_rng(0)
    inputs = [benchmark.make_inputs(random) for _ in range(VARIANTS)]
    expected = list(map(onnx_runtime(onnx_file(name), benchmark.shapes, 1), inputs))
    artifacts = {
        side: compile_model(fetch(name), FOLDER / "compiled", input_shape=benchmark.shapes, target=target).artifact
        for side, target in (("ours", "host"), ("AVX2", "ml_c4"))
    }
    for threads in options.threads:
        sides = {side: Model(artifact, threads).run for side, artifact in artifacts.items()}
        *_, ratio = race(sides, inputs, expected, options.rounds).split(" | ")
        yield f"| {benchmark.title} | {threads} | {ratio} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "mobilenet", "minilm"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        print("This CPU has no AVX-512, so there is nothing to set the AVX2 build beside.")
        return
    print(f"| Model | Threads | AVX2's time over AVX-512's |\n{'|---' * 3}|")
    for name in options.models:
        for row in rows(name, options):
            print(row, flush=True)


if __name__ == "__main__":
    main()
