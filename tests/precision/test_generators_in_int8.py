"""`--precision int8` for generators, and their kernels on other CPUs."""

import numpy as np
import pytest
import torch

from compiler import pipeline
from compiler.artifact.measures import divergences
from compiler.request.job import Job
from compiler.runtime import Generator
from compiler.runtime.self_test import self_test
from compiler.targets.emulators import emulator_command
from generators import SIZE, compile_folder, small_model

pytestmark = pytest.mark.filterwarnings("ignore")


def divergence(artifact, source):
    ids = np.random.default_rng(5).integers(SIZE, size=200).tolist()
    with Generator(artifact) as model, torch.no_grad():
        return divergences(model.logits(ids[:1], ids[1:]), source(torch.tensor([ids])).logits[0, :-1].numpy()).mean()


def test_a_layer_that_would_break_the_bound_stays_in_16_bits(tmp_path):
    source = small_model("LlamaForCausalLM", num_hidden_layers=3)
    # One huge weight in each row leaves few steps for the others. Its input is 0, so the model is as tame as before.
    source.model.layers[1].mlp.down_proj.weight.data[:, 0] = 3000
    source.model.layers[1].mlp.up_proj.weight.data[0] = 0
    source.save_pretrained(tmp_path)
    artifact, result = compile_folder(tmp_path, precision="int8")
    assert result.metadata["Generation"]["WideLayers"] == ["decoder layer 1"] and "decoder layer 1" in result.notes[-1]
    assert 0 < result.metadata["Verification"]["Divergence"] < 0.01 and divergence(artifact, source) < 0.01
    assert result.sizes["Weights"] < 0.45 * result.sizes["Source"] and self_test(artifact)
    with Generator(artifact) as model:
        inputs = [list(range(3, 3 + length)) for length in (1, 9, 40)]
        assert model.generate(inputs, num_beams=3) == [model.generate([ids], num_beams=3)[0] for ids in inputs]


@pytest.mark.parametrize(
    ("target", "dtype", "precision"),
    [
        ("LINUX_X86_64", "float16", None),
        ("lambda", "float32", "int8"),
        ("ml_c6i", "bfloat16", "int8"),
        ("rasp3b", "bfloat16", None),
        ("jetson_orin", "float16", "int8"),
    ],
)
def test_other_cpus(target, dtype, precision, tmp_path):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 90, "tie_word_embeddings": True}
    small_model("LlamaForCausalLM", **sizes).to(getattr(torch, dtype)).save_pretrained(tmp_path / "model")
    job = Job.create(tmp_path / "model", target=target, precision=precision)
    if job.target.cpu.architecture.name != "x86_64" and not emulator_command(job.target.cpu):
        pytest.skip("needs qemu-user")
    result = pipeline.compile_job(job, tmp_path, lambda *progress: None)
    record = result.metadata["Verification"]
    assert 0 < record["Error"] < (0.01 if precision else 1e-5) and not result.metadata["Generation"]["WideLayers"]
    assert result.metadata["Requirements"]["TargetDeviceType"] == "cpu"
    assert any("not on its GPU" in note for note in result.notes) == (target == "jetson_orin")
