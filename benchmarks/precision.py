"""int8 and bfloat16 latency beside the rivals, as Markdown tables, with each side's error against float32.

In int8 a model is timed twice: as a quantised file that every side reads, and as `--precision` makes it from float32.
"""

import argparse
import logging
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from compiler import compile_model
from compiler.runtime import Model
from models import FOLDER, MODELS, fetch, onnx_file
from rivals import RIVALS, onnx_runtime, openvino
from speed import VARIANTS, race

MAX_ERROR = 0.7  # only catches a broken side: on noise, and saturating as they may, the rivals come near it


def calibrated_file(name, samples):
    """As ONNX Runtime's own quantiser writes it."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    if not (path := FOLDER / f"{name}-qdq.onnx").exists():
        logging.disable(logging.WARNING)
        kinds = ["MatMul"] if name == "minilm" else None  # its mask's huge values leave nothing of a quantised Add
        settings = {"per_channel": True, "activation_type": QuantType.QUInt8, "op_types_to_quantize": kinds}
        model = onnx.load(onnx_file(name))
        model = model if model.opset_import[0].version >= 13 else onnx.version_converter.convert_version(model, 13)
        quantize_static(model, path, Reader(), extra_options={"MatMulConstBOnly": True}, **settings)
    return path


def published_minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def error(outputs, expected):
    return float(np.linalg.norm(outputs[0] - expected[0]) / np.linalg.norm(expected[0]))


def check(outputs, expected):
    assert error(outputs, expected) < MAX_ERROR, error(outputs, expected)


def int8_routes(name, samples):
    """For each pair of rows: its title, our file and settings, and the rivals' file."""
    np.savez(sample_file := FOLDER / f"{name}-samples.npz", **{key: [x[key] for x in samples] for key in samples[0]})
    calibrated = calibrated_file(name, samples)
    file, kind = (published_minilm(), "dynamic file") if name == "minilm" else (calibrated, "QDQ file")
    yield kind, file, {}, file
    settings = {"precision": "int8", "sample_inputs": sample_file, "max_error": 1}  # the table shows the error
    yield "`--precision int8`", fetch(name), settings, calibrated


def bfloat16_routes(name, _samples):
    yield "`--precision bfloat16`", fetch(name), {"precision": "bfloat16"}, onnx_file(name)


def rows(name, routes, rivals, options):
    benchmark, random = MODELS[name], np.random.default_rng(0)
    samples, inputs = ([benchmark.make_inputs(random) for _ in range(count)] for count in (8, VARIANTS))
    expected = list(map(onnx_runtime(onnx_file(name), benchmark.shapes, 1), inputs))
    for title, ours, settings, theirs in routes(name, samples):
        artifact = compile_model(ours, FOLDER / "compiled", input_shape=benchmark.shapes, **settings).artifact
        for threads in options.threads:
            sides = {"ours": Model(artifact, threads).run}
            sides |= {rival: start(theirs, benchmark.shapes, threads) for rival, start in rivals.items()}
            errors = " / ".join(f"{error(run(inputs[0]), expected[0]):.2g}" for run in sides.values())
            cells = race(sides, inputs, expected, options.rounds, check)
            yield f"| {benchmark.title}, {title} | {threads} | {cells} | {errors} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    tables = [(int8_routes, RIVALS)]
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        tables.append((bfloat16_routes, {"OpenVINO": partial(openvino, precision="bf16")}))
    else:
        print("This CPU has no AVX-512 bfloat16, so only int8 is timed.\n")
    for routes, rivals in tables:
        print(f"| Model | Threads | neo-compile | {' | '.join(rivals)} | Speed over the faster rival | Errors |")
        print(f"{'|---' * (5 + len(rivals))}|")
        for name in options.models:
            for row in rows(name, routes, rivals, options):
                print(row, flush=True)
        print()


if __name__ == "__main__":
    main()
