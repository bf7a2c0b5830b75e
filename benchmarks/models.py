"""The benchmark models: fetched from Hugging Face or made on first use, and packed as model.tar.gz files."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "build" / "models"
CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"


def exported(function, *arguments):
    def save(path):
        import networks

        getattr(networks, function)(*arguments, path)

    return save


def download_minilm(path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def published(case):
    """As ONNX, which is all that the rivals read."""

    def save(path):
        import onnx

        from compiler.loaders.base import read_source
        from compiler.loaders.detect import is_model
        from compiler.loaders.factory import choose_loader
        from compiler.loaders.source import LoadSettings
        from compiler.request.compiler_options import CompilerOptions
        from compiler.unpack.archive import model_files

        with tempfile.TemporaryDirectory() as folder:
            files = model_files(CASES / case / "model.tar.gz", Path(folder), is_model)
            model = read_source(
                choose_loader(files, None, None), LoadSettings(CompilerOptions(darknet_outputs="raw"))
            ).graph
        for number, node in enumerate(model.graph.node):
            node.name = f"{node.name}#{number}"  # ONNX Runtime refuses repeats
        onnx.save(model, path)

    return save


def images(count=1, height=224, width=224, name="pixel_values"):
    return lambda random: {name: random.standard_normal((count, 3, height, width), np.float32)}


def arrays(shape, *names):
    return lambda random: {name: random.standard_normal(shape, np.float32) for name in names}


def sentence(random):
    ids = random.integers(1000, 30000, (1, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@dataclass(frozen=True)
class Benchmark:
    title: str
    save: Callable
    make_inputs: Callable

    @property
    def shapes(self):
        return {name: list(array.shape) for name, array in self.make_inputs(np.random.default_rng(0)).items()}


MODELS = {
    "resnet18": Benchmark("ResNet-18", exported("classifier", "microsoft/resnet-18"), images()),
    "resnet50": Benchmark("ResNet-50", exported("classifier", "microsoft/resnet-50"), images()),
    "mobilenet": Benchmark("MobileNetV2", exported("mobilenet_v2"), images()),
    "minilm": Benchmark("MiniLM-L6, 128 tokens", download_minilm, sentence),
    "vit": Benchmark("ViT-B/16", exported("classifier", "google/vit-base-patch16-224"), images()),
    "efficientnet": Benchmark("EfficientNet-B0", exported("efficientnet_b0"), images()),
    "unet": Benchmark("U-Net, 256 x 256", exported("unet"), images(1, 256, 256)),
    "ultraface": Benchmark("UltraFace", published("onnx-ultraface-rfb320"), images(1, 240, 320, "input")),
    "yolo": Benchmark("Yolo-Fastest", published("darknet-yolo-fastest-1.1"), images(1, 320, 320, "data")),
    "resnext": Benchmark("ResNeXt-50 (grouped convolutions)", exported("resnext50"), images()),
    "attention": Benchmark(
        "Attention over 1,500 tokens", exported("attention"), arrays((1, 6, 1500, 64), "q", "k", "v")
    ),
    "perceptron": Benchmark("A perceptron, one row", exported("perceptron"), arrays((1, 64), "x")),
    "resnet50@8": Benchmark("ResNet-50, batch 8", exported("classifier", "microsoft/resnet-50"), images(8)),
}


def onnx_file(name):
    return FOLDER / f"{name.partition('@')[0]}.onnx"


def fetch(name):
    """Returns the archive; the bare model lies beside it."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    model, archive = onnx_file(name), onnx_file(name).with_suffix(".tar.gz")
    if not archive.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        MODELS[name].save(model)
        partial = archive.with_suffix(".part")
        with tarfile.open(partial, "w:gz", compresslevel=1) as tar:
            tar.add(model, "model.onnx")
        partial.rename(archive)
    return archive


if __name__ == "__main__":
    print(*map(fetch, MODELS), sep="\n")
