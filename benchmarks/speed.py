"""Latency beside the rivals, as a Markdown table. Run it with nothing else running.

The sides take turns in short rounds, each warming up first, on the same varied inputs; outputs are checked each round.
"""

import argparse
import copy
import random
import statistics
import time

import numpy as np

from compiler import compile_model
from compiler.runtime import Model
from models import FOLDER, MODELS, fetch, onnx_file
from rivals import RIVALS

VARIANTS = 4
ROUND_SECONDS = 0.3
SETTLE_SECONDS = 0.2  # lets the previous side's threads stop spinning


def check_close(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def time_round(run, inputs, expected, check):
    time.sleep(SETTLE_SECONDS)
    run(inputs[-1])
    times, latest, spent, first = [], {}, 0, random.randrange(VARIANTS)
    while len(times) < 2 or spent < ROUND_SECONDS:
        variant = (first + len(times)) % len(inputs)
        start = time.perf_counter()
        result = run(inputs[variant])
        times.append(time.perf_counter() - start)
        latest[variant], spent = copy.deepcopy(result), spent + times[-1]
    for variant, result in latest.items():
        check(result, expected[variant])
    return statistics.median(times) * 1000


def race(sides, inputs, expected, rounds, check=check_close):
    """Table cells: each side's time, then our speed over the fastest of the others."""
    times = {side: [] for side in sides}
    for _ in range(rounds):
        for side, run in sides.items():
            times[side].append(time_round(run, inputs, expected, check))
    medians = {side: statistics.median(spent) for side, spent in times.items()}
    best = min(sides.keys() - {"ours"}, key=medians.get)
    ratios = sorted(theirs / ours for theirs, ours in zip(times[best], times["ours"], strict=True))
    cells = " | ".join(f"{median:.1f} ms" if median >= 1 else f"{median * 1000:.3g} µs" for median in medians.values())
    return f"{cells} | **{statistics.median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def measure(name, artifact, threads, rounds):
    benchmark, generator = MODELS[name], np.random.default_rng(0)
    inputs = [benchmark.make_inputs(generator) for _ in range(VARIANTS)]
    rivals = {rival: start(onnx_file(name), benchmark.shapes, threads) for rival, start in RIVALS.items()}
    expected = [rivals["ONNX Runtime"](sample) for sample in inputs]
    cells = race({"ours": Model(artifact, threads).run, **rivals}, inputs, expected, rounds)
    return f"| {benchmark.title} | {threads} | {cells} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(f"| Model | Threads | neo-compile | {' | '.join(RIVALS)} | Speed over the faster rival |\n{'|---' * 6}|")
    for name in options.models:
        result = compile_model(fetch(name), FOLDER / "compiled", input_shape=MODELS[name].shapes, target=options.target)
        for threads in options.threads:
            print(measure(name, result.artifact, threads, options.rounds), flush=True)


if __name__ == "__main__":
    main()
