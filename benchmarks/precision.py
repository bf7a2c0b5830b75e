"""int8 and bfloat16 latency beside the rivals, as Markdown tables, with each side's error against float32.

In int8 a model is timed twice: as a quantised file that every side reads, and as `--precision` makes it from float32.
"""

import argparse
import logging
import os
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx

from compiler import compile_model
from compiler.runtime import Model
from models import FOLDER, MODELS, fetch, onnx_file, sentence
from rivals import RIVALS, onnx_runtime, openvino
from speed import VARIANTS, race

ROUNDING = 1e-4  # float32's own error is less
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
        settings = {"per_channel": True, "activation_type": QuantType.QUInt8}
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
    settings = {"precision": "int8", "sample_inputs": sample_file}
    if name == "minilm":
        yield "dynamic file", published_minilm(), {}, published_minilm()
        yield "`--precision int8`, beside float32", fetch(name), settings, onnx_file(name)
        yield "the same without samples", fetch(name), {"precision": "int8"}, onnx_file(name)
        return
    calibrated = calibrated_file(name, samples)
    yield "QDQ file", calibrated, {}, calibrated
    if name != "mobilenet":  # whose random weights let no rounding meet the bound
        yield "`--precision int8`", fetch(name), settings, calibrated


def bfloat16_routes(name, _samples):
    if name != "mobilenet":
        yield "`--precision bfloat16`", fetch(name), {"precision": "bfloat16"}, onnx_file(name)


def passage(random):
    """128 tokens of English, from Python's own manual."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(128)
    words = " ".join(topics.values()).split()
    start = random.integers(len(words) - 128)
    ids = np.array([tokenizer.encode(" ".join(words[start : start + 128])).ids])
    return sentence(random) | {"input_ids": ids}


def rows(name, routes, rivals, options):
    benchmark, random = MODELS[name], np.random.default_rng(0)
    make_inputs = passage if name == "minilm" else benchmark.make_inputs
    samples, inputs = ([make_inputs(random) for _ in range(count)] for count in (8, VARIANTS))
    expected = list(map(onnx_runtime(onnx_file(name), benchmark.shapes, 1), inputs))
    for title, ours, settings, theirs in routes(name, samples):
        result = compile_model(
            ours, FOLDER / "compiled", input_shape=benchmark.shapes, target=options.target, **settings
        )
        for threads in options.threads:
            sides = {"ours": Model(result.artifact, threads).run}
            sides |= {rival: start(theirs, benchmark.shapes, threads) for rival, start in rivals.items()}
            errors = (np.mean(list(map(error, map(run, inputs), expected))) for run in sides.values())
            shown = " / ".join(f"{it:.2g}" if it > ROUNDING else "0" for it in errors)
            cells = race(sides, inputs, expected, options.rounds, check)
            yield f"| {benchmark.title}, {title} | {threads} | {cells} | {shown} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet", "minilm"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--avx2", action="store_true", help="hold our side and OpenVINO to AVX2; ONNX Runtime cannot be"
    )
    options = parser.parse_args()
    options.target = "ml_c6a" if options.avx2 else "host"
    tables = [(int8_routes, RIVALS)]
    if options.avx2:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        tables = [(int8_routes, {"OpenVINO": openvino})]
    elif "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        tables.append((bfloat16_routes, {"OpenVINO": partial(openvino, precision="bf16")}))
    for routes, rivals in tables:
        print(f"| Model | Threads | neo-compile | {' | '.join(rivals)} | Speed over the faster rival | Errors |")
        print(f"{'|---' * (5 + len(rivals))}|")
        for name in options.models:
            for row in rows(name, routes, rivals, options):
                print(row, flush=True)
        print()


if __name__ == "__main__":
    main()
