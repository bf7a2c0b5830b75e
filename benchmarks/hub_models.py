"""Hugging Face folders beside hand-made ONNX exports of the same models, on one thread, as a Markdown table.

Both are compiled with the same free dimensions. ONNX Runtime gets the export, with fixed shapes.
"""

import os
import sys
import tempfile
from dataclasses import dataclass

import numpy as np
import transformers
from huggingface_hub import snapshot_download

from compiler import compile_model
from compiler.runtime import Model
from exports import download, export, noise, prompt
from models import FOLDER, sentence
from rivals import onnx_runtime
from speed import VARIANTS, time_round

ROUNDS = 9


@dataclass(frozen=True)
class HubModel:
    kind: str | None  # the class to export, or None where an export is published
    make_inputs: object
    free: dict


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": HubModel(None, sentence, {}),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": HubModel(
        "AutoModelForSequenceClassification", prompt, {0: "batch", 1: "sequence"}
    ),
    "google/vit-base-patch16-224": HubModel(
        "AutoModelForImageClassification", lambda random: noise("pixel_values", (1, 3, 224, 224), random), {0: "batch"}
    ),
    "facebook/wav2vec2-base-960h": HubModel(
        "AutoModelForCTC", lambda random: noise("input_values", (1, 48000), random), {0: "batch", 1: "samples"}
    ),
}


def exported(name, sample):
    path, entry = FOLDER / f"{name.partition('/')[2]}.onnx", MODELS[name]
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not path.exists() and entry.kind:
        export(getattr(transformers, entry.kind).from_pretrained(name), sample, ["logits"], path, entry.free)
    elif not path.exists():
        download("model.onnx", path)
    return path


def as_embedding(outputs):
    """The export of a sentence model stops before the pooling."""
    pooled = outputs[0].mean(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def measure(name):
    random = np.random.default_rng(0)
    samples = [MODELS[name].make_inputs(random) for _ in range(VARIANTS)]
    path = exported(name, samples[0])
    sides = {}
    for side, source in (("folder", snapshot_download(name)), ("export", path)):
        with tempfile.TemporaryDirectory() as folder:
            sides[side] = Model(compile_model(source, folder).artifact, threads=1).run
    sides["rival"] = onnx_runtime(path, {key: list(x.shape) for key, x in samples[0].items()}, 1)
    expected = [sides["rival"](sample) for sample in samples]

    def check(ours, theirs):
        theirs = theirs[0] if ours[0].ndim == theirs[0].ndim else as_embedding(theirs)
        assert np.linalg.norm(ours[0] - theirs) < 1e-3 * np.linalg.norm(theirs)

    times = np.array([[time_round(run, samples, expected, check) for run in sides.values()] for _ in range(ROUNDS)])
    cells = [f"{median:.1f} ms" for median in np.median(times, axis=0)]
    cells += [f"**{ratio:.2f}**" for ratio in np.median(times[:, 1:] / times[:, :1], axis=0)]
    return f"| `{name}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print("| Model | The folder | The export | ONNX Runtime | Speed over the export | Over ONNX Runtime |")
    print("|---" * 6 + "|")
    for chosen in sys.argv[1:] or MODELS:
        print(measure(chosen), flush=True)
