"""Latency on an NVIDIA GPU beside PyTorch, as a Markdown table.

    python benchmarks/gpu.py build --target ml_p5    # on any machine that has the compiler
    python benchmarks/gpu.py time                    # on the GPU's, which needs only PyTorch and transformers

Both sides take and return numpy arrays, so copies to and from the GPU count. They alternate in rounds.
"""

import argparse
import copy
import itertools
import runpy
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).resolve().parents[1] / "build" / "gpu"
BATCHES = (1, 32)
MOST_ERROR = 1e-4
VARIANTS = 4
ROUNDS = 5
ROUND_SECONDS = 0.05


class ResNet50(torch.nn.Module):
    title = "ResNet-50"

    def __init__(self):
        super().__init__()
        self.model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))

    def forward(self, pixel_values):
        return self.model(pixel_values).logits

    @staticmethod
    def inputs(random, batch):
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}


class MiniLm(torch.nn.Module):
    title = "MiniLM-L6, 128 tokens"

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        self.model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        # Given a mask of this rank, transformers does not read it on the CPU, which a CUDA graph could not do.
        mask = (1 - attention_mask[:, None, None, :].to(self.model.dtype)) * torch.finfo(self.model.dtype).min
        return self.model(input_ids, attention_mask=mask).last_hidden_state

    @staticmethod
    def inputs(random, batch):
        mask = np.arange(128) < random.integers(64, 129, (batch, 1))
        return {"input_ids": random.integers(1000, 30000, (batch, 128)), "attention_mask": mask.astype(np.int64)}


MODELS = {"resnet50": ResNet50, "minilm": MiniLm}


def seeded(name):
    """Both machines make the same weights. Each tensor has four levels, so that the artifacts compress for the trip."""
    model = MODELS[name]().eval().requires_grad_(False)
    random = np.random.default_rng(0)
    for key, weights in sorted(model.named_parameters()):
        if weights.ndim > 1:
            levels = np.float32([-1.5, -0.45, 0.45, 1.5]) / np.float32(weights[0].numel() ** 0.5)
            weights.copy_(torch.from_numpy(levels[random.integers(4, size=weights.shape, dtype=np.uint8)]))
        elif key.endswith("bias"):
            weights.copy_(torch.from_numpy(random.standard_normal(weights.shape, np.float32) / 10))
    return model


def export(name):
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        inputs = MODELS[name].inputs(np.random.default_rng(0), 2)
        arguments = tuple(map(torch.from_numpy, inputs.values()))
        free = tuple({0: "batch"} for _ in inputs)
        options = {"input_names": list(inputs), "dynamic_shapes": free, "external_data": False, "verbose": False}
        torch.onnx.export(seeded(name), arguments, path, **options)
    return path


def build(names, target):
    from compiler import compile_model

    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, batch in itertools.product(names, BATCHES):
        shapes = {key: list(x.shape) for key, x in MODELS[name].inputs(np.random.default_rng(0), batch).items()}
        with tempfile.TemporaryDirectory() as scratch:
            # Without a GPU, a check at these sizes is slow. `time` compares the outputs with PyTorch's.
            options = {"input_shape": shapes, "target": target, "verify": False}
            with tarfile.open(compile_model(export(name), scratch, **options).artifact) as tar:
                tar.extractall(FOLDER / f"{name}-{batch}", filter="data")


def eager(model):
    return lambda inputs: [model(*(torch.from_numpy(x).cuda() for x in inputs.values())).cpu().numpy()]


def graphed(model, sample):
    """PyTorch with no Python between its kernels, which it leaves to the user to arrange."""
    slots = [torch.from_numpy(x).cuda() for x in sample.values()]

    def forward():
        return model(*slots)

    forward()  # cuDNN chooses its algorithms here
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def run(inputs):
        for slot, x in zip(slots, inputs.values(), strict=True):
            slot.copy_(torch.from_numpy(x), non_blocking=True)
        graph.replay()
        return [output.cpu().numpy()]

    return run


def time_round(run, samples):
    run(samples[-1])
    times = []
    while len(times) < VARIANTS or sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run(samples[len(times) % VARIANTS])
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def relative_error(run, samples, expected):
    ours = np.stack([run(sample)[0] for sample in samples])
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def pytorch_sides(model, sample):
    """Each way of running it, in both of its layouts for images."""
    layouts = [torch.contiguous_format, torch.channels_last] if "pixel_values" in sample else [torch.preserve_format]
    copies = [copy.deepcopy(model).to(memory_format=layout) for layout in layouts]
    return [eager(each) for each in copies], [graphed(each, sample) for each in copies]


def measure(model, artifact, batch):
    random = np.random.default_rng(1)
    samples = [model.inputs(random, batch) for _ in range(VARIANTS)]
    expected = np.stack([eager(model)(sample)[0] for sample in samples])
    ours = runpy.run_path(str(artifact / "neo_runtime.py"))["Model"](artifact).run
    sides = [[ours], *pytorch_sides(model, samples[0])]
    rounds = np.array([[min(time_round(run, samples) for run in side) for side in sides] for _ in range(ROUNDS)])
    errors = [relative_error(side[0], samples, expected) for side in (sides[0], sides[-1])]
    assert max(errors) < MOST_ERROR, errors
    times = [f"{median:.2f} ms" for median in np.median(rounds, axis=0)]
    speeds = [f"**{median:.2f}**" for median in np.median(rounds[:, 1:] / rounds[:, :1], axis=0)]
    return [model.title, str(batch), *times, *speeds, "{:.0e} and {:.0e}".format(*errors)]


def time_all(names):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # TF32 keeps 10 bits, as float16 does
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    titles = "Model | Batch | neo-compile | PyTorch | As a CUDA graph | Speed over PyTorch | Over its graph"
    print(f"| {titles} | Our error, and PyTorch's |\n{'|---' * 8}|")
    for name in names:
        model = seeded(name).cuda()
        for batch in BATCHES:
            cells = measure(model, FOLDER / f"{name}-{batch}", batch)
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "time"])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--target", default="ml_p5")
    options = parser.parse_args()
    if options.step == "build":
        build(options.models, options.target)
    else:
        with torch.inference_mode():
            time_all(options.models)


if __name__ == "__main__":
    main()
