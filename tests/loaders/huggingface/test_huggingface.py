"""Hugging Face folders, against the libraries that wrote them. `make test-sweep-huggingface` has more architectures."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from commands import neo, pack, python
from compiler.errors import InputError
from compiler.loaders.detect import detect_framework
from compiler.loaders.huggingface.any_size import for_any_image_size
from compiler.request.frameworks import Framework
from compiler.runtime import Model, ModelError
from compiler.runtime.files import read_tokenizer
from compiler.tables.texts import TextModel
from compiler.unpack.archive import files_in
from graphs import compile_file, tiny
from hub_folders import LABELS, TEXTS, built, save_sentence_model, save_text_model
from sweeps import huggingface_models as sweep

pytestmark = pytest.mark.filterwarnings("ignore")
TIMM = Path(sys.prefix, "timm")  # `make test` installs it apart, since its torchvision may not suit this PyTorch


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "name",
    ["T5EncoderModel", "ResNetForImageClassification", "ViTForImageClassification", "Wav2Vec2ForCTC"],
)
def test_an_architecture_with_free_sizes(name):
    outcome = sweep.judge(name)
    assert outcome.verdict == "right", outcome.reason
    assert ("height" in outcome.reason) == name.startswith("ResNet")


@pytest.mark.parametrize("family", ["MobileNetV1", "Swin", "Swinv2", "MobileViT", "Beit"])
def test_the_stand_ins_give_what_transformers_does(family):
    model = sweep.small_model(f"{family}ForImageClassification")
    for size in [(64, 64), (65, 64), (66, 99), (97, 128)]:
        x = torch.randn(2, 3, *size)
        with torch.no_grad(), for_any_image_size(model):
            ours = model(x).logits
        torch.testing.assert_close(ours, model(x).logits.detach())


def test_a_free_image_is_checked_and_timed_at_its_usual_size(tmp_path):
    sweep.small_model("Dinov2Model", image_size=80).save_pretrained(tmp_path)
    model, result = compile_file(tmp_path)
    assert result.latency_shapes == [[1, 3, 80, 80]]
    assert model.run(np.ones((2, 3, 48, 100), "f4"))[0].shape[:2] == (2, 1 + 3 * 6)


@pytest.mark.parametrize("name", sorted(sweep.REFUSALS))
def test_a_refused_architecture_names_the_way_out(name, tmp_path):
    sweep.small_model(name).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Export the model to ONNX by tracing") as refusal:
        compile_file(tmp_path)
    assert InputError.from_json(refusal.value.to_json()).exit_status == 3


def test_audio_that_must_be_long(tmp_path):
    sweep.small_model("Wav2Vec2ForCTC", conv_stride=[10, 8, 8], conv_kernel=[10, 8, 8]).save_pretrained(tmp_path)
    model, _ = compile_file(tmp_path)
    assert model.run(np.zeros((1, 6400), "f4"))[0].shape[:2] == (1, 10)


def test_a_profile_has_the_modules_names():
    with Model(built("classifier")[1]) as model:
        calls = model._profile({name: np.ones((1, 4), "i8") for name in model.input_names}, 1)
    assert re.search(r"(^| )bert\.encoder\.layer\.0\.intermediate\.dense/linear", " ".join(call[0] for call in calls))


def test_names_labels_and_the_limit_on_tokens():
    with Model(built("classifier")[1]) as model:
        signature = model.metadata["Model"]
        assert model.input_names == ["input_ids", "attention_mask", "token_type_ids"]
        assert signature["Inputs"][0]["dimension_names"] == ["batch", "sequence"]
        assert (signature["Outputs"][0]["name"], signature["Outputs"][0]["labels"]) == ("logits", [*LABELS.values()])
        assert model.metadata["Verification"]["Reference"].startswith("transformers")
        with pytest.raises(ModelError, match=r"^`input_ids` has 41 tokens, and the model takes up to 40\.$"):
            model.run([np.ones((1, 41), "i8")] * 3)
    with pytest.raises(InputError, match=r"`input_ids` has 50 tokens|cannot run the model on 'input_ids' \[1, 50\]"):
        compile_file(built("classifier")[0], input_shape={"input_ids": [1, 50]})


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_an_archive_as_training_leaves_it(form, tmp_path):
    """It runs in the sandbox, and its weights are in another form than the usual."""
    model = save_text_model("DistilBertForQuestionAnswering", folder := tmp_path / "saved")
    shutil.copytree(folder, tmp_path / "checkpoint")
    (folder / "model.safetensors").unlink()
    if form == "shards":
        model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    else:
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    torch.save({"epochs": 3}, folder / "training_args.bin")
    shutil.move(tmp_path / "checkpoint", folder / "checkpoint-500")
    archive = pack(
        tmp_path / "model.tar.gz", {f"m/{it.relative_to(folder)}": it.read_bytes() for it in files_in(folder)}
    )
    done = neo("compile", archive, "-o", tmp_path / "out", "--input-shape", '{"input_ids": [1, 5]}')
    assert done.returncode == 0, done.stderr
    assert sweep.difference(Model(next((tmp_path / "out").glob("*.tar.gz"))), model.float(), {"batch": 1}) is None


def test_every_pooling_and_later_module_of_a_sentence_model(tmp_path):
    modes = ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    later = [modules.Dense(160, 9), modules.LayerNorm(9), modules.Normalize()]
    source = save_sentence_model(tmp_path / "saved", modes, *later, prompts={"q": "the "}, default_prompt_name="q")
    done = neo("compile", tmp_path / "saved", "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    artifact = next((tmp_path / "out").glob("*.tar.gz"))
    with Model(artifact) as model:
        assert model.output_names[0] == "sentence_embedding"
        texts = TextModel(model.metadata, read_tokenizer(artifact, model.metadata))
        ours = texts.answer(model.run, list(map(texts.encode, TEXTS)))
    np.testing.assert_allclose(ours, source.encode(TEXTS), atol=1e-5)


def test_a_timm_folder(tmp_path):
    if not TIMM.exists():
        pytest.skip("needs timm, which `make test` installs")
    env = {"PYTHONPATH": os.pathsep.join([str(TIMM), os.environ.get("PYTHONPATH", "")])}
    code = """if True:
        import sys, numpy, torch
        from compiler.loaders.pytorch.vision_operators import define_vision_operators
        define_vision_operators()
        import timm
        from timm.models._hub import save_for_hf
        model = timm.create_model("test_resnet", num_classes=2).eval()
        save_for_hf(model, sys.argv[1], {"label_names": ["cat", "dog"]}, safe_serialization=True)
        x = torch.randn(2, 3, 50, 70)
        numpy.savez(sys.argv[2], x=x.numpy(), y=model(x).detach().numpy())
    """
    python(code, tmp_path / "saved", tmp_path / "case.npz", env=env)
    assert "neo-compile[timm]" in neo("compile", tmp_path / "saved", "-o", tmp_path / "out").stderr
    done = neo("compile", tmp_path / "saved", "-o", tmp_path / "out", env=env)
    assert done.returncode == 0, done.stderr
    case, model = np.load(tmp_path / "case.npz"), Model(next((tmp_path / "out").glob("*.tar.gz")))
    np.testing.assert_allclose(model.run(case["x"])[0], case["y"], 1e-4, 1e-5)
    assert model.metadata["Model"]["Outputs"][0]["labels"] == ["cat", "dog"]
    assert model.metadata["Image"]["Crop"] == [160, 160]


def test_code_in_the_folder_runs_only_with_trust(tmp_path):
    model = save_text_model("BertForSequenceClassification", folder := tmp_path / "saved")
    (folder / "own.py").write_text(
        "from transformers import BertForSequenceClassification as Base\n"
        "class Doubled(Base):\n"
        "    def forward(self, input_ids, attention_mask):\n"
        "        return {'logits': 2 * super().forward(input_ids, attention_mask).logits}\n"
    )
    change_config(folder, architectures=["Doubled"], auto_map={"AutoModelForSequenceClassification": "own.Doubled"})
    with pytest.raises(InputError, match=r"code of its own \(own.Doubled\).*--trust-model"):
        compile_file(folder)
    done = neo("compile", folder, "-o", tmp_path / "out", "--trust-model")
    assert done.returncode == 0, done.stderr
    ids = np.array([[5, 6, 7]])
    (logits,) = Model(next((tmp_path / "out").glob("*.tar.gz"))).run([ids, np.ones_like(ids)])
    np.testing.assert_allclose(logits, 2 * model(torch.from_numpy(ids)).logits.detach(), 1e-4)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def without_the_head(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: value for name, value in weights.items() if "classifier" not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors")


def with_a_hostile_pickle(folder):
    (folder / "model.safetensors").unlink()
    torch.save(Touches(folder / "ran"), folder / "pytorch_model.bin")


def with_a_shard_elsewhere(folder):
    (folder / "model.safetensors").rename(folder.parent / "other")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without_the_head, "no weights for 'classifier.bias'"),
        (with_a_hostile_pickle, "cannot load the Hugging Face model"),
        (with_a_shard_elsewhere, "'../other', which is not beside it"),
        (lambda folder: (folder / "config.json").unlink(), "give the whole Hugging Face folder"),
        (lambda folder: (folder / "config.json").write_text("{"), "'config.json' is not valid JSON"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder: change_config(folder, architectures=["BloomForCausalLM"]), "BloomForCausalLM, which is not"),
        (lambda folder: change_config(folder, architectures=["Mine"]), "'Mine', is not one of transformers'"),
        (lambda folder: change_config(folder, model_type="novel"), "no model_type 'novel'"),
        (lambda folder: change_config(folder, quantization_config={}), "Compile the float model"),
        (lambda folder: change_config(folder, hidden_size=16), "shapes? of 'bert"),
    ],
)
def test_a_folder_that_is_refused_says_why(spoil, message, tmp_path):
    save_text_model("BertForSequenceClassification", folder := tmp_path / "saved")
    spoil(folder)
    with pytest.raises(InputError, match=message):
        compile_file(folder)
    assert not (folder / "ran").exists()


def test_copies_in_other_formats(tmp_path):
    save_text_model("BertForSequenceClassification", tmp_path)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "model.onnx").write_bytes(tiny().SerializeToString())
    assert detect_framework(files_in(tmp_path)) is Framework.HUGGINGFACE
    assert compile_file(tmp_path, framework="onnx")[0].input_names == ["x"]
    with pytest.raises(InputError, match="set the framework to huggingface"):
        compile_file(tmp_path, framework="pytorch")
    shutil.move(tmp_path / "onnx" / "model.onnx", tmp_path)
    assert detect_framework(files_in(tmp_path)) is Framework.ONNX


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_of_16_bits_keep_their_width(dtype, tmp_path):
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=1000, hidden_size=192, intermediate_size=192, num_hidden_layers=1)
    )
    model.to(dtype).save_pretrained(tmp_path)
    _, result = compile_file(tmp_path, input_shape={"input_ids": [1, 5]})
    assert result.sizes["Weights"] < 1.1 * result.sizes["Source"]
