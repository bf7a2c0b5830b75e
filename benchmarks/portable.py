"""The `LINUX_X86_64` build beside the `host` build and the rivals, and at its lower levels, as a Markdown table."""

import argparse
import os
from unittest import mock

import numpy as np

from compiler import compile_model
from compiler.runtime import Model
from models import FOLDER, MODELS, fetch, onnx_file
from rivals import RIVALS
from speed import VARIANTS, race

LOWER = ("avx2", "sse2")


def at_level(artifact, threads, level):
    with mock.patch.dict(os.environ, NEO_CPU_LEVEL=level):
        return Model(artifact, threads).run


def rows(name, options):
    benchmark, random = MODELS[name], np.random.default_rng(0)
    inputs = [benchmark.make_inputs(random) for _ in range(VARIANTS)]
    portable, host = (
        compile_model(fetch(name), FOLDER / "compiled", input_shape=benchmark.shapes, target=target)
        for target in ("LINUX_X86_64", "host")
    )
    size = portable.sizes["Artifact"] / portable.sizes["Source"]
    for threads in options.threads:
        rivals = {rival: start(onnx_file(name), benchmark.shapes, threads) for rival, start in RIVALS.items()}
        expected = list(map(rivals["ONNX Runtime"], inputs))
        others = [rivals, {"host": Model(host.artifact, threads).run}]
        others += [{level: at_level(portable.artifact, threads, level)} for level in LOWER]
        ours = {"ours": Model(portable.artifact, threads).run}
        ratios = [race(ours | sides, inputs, expected, options.rounds).rpartition(" | ")[2] for sides in others]
        yield f"| {benchmark.title} | {threads} | {' | '.join(ratios)} | {size:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    titles = [
        "Speed over the faster rival",
        "Over `host`",
        *(f"Over its own `{it}`" for it in LOWER),
        "Size over the source's",
    ]
    print(f"| Model | Threads | {' | '.join(titles)} |\n{'|---' * (2 + len(titles))}|")
    for name in options.models:
        for row in rows(name, options):
            print(row, flush=True)


if __name__ == "__main__":
    main()
