"""Published generators, on real text and speech, against their own libraries. `make test-generators` runs this."""

import re
import tarfile
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import snapshot_download

from commands import neo
from compiler import compile_model
from compiler.artifact.measures import divergences
from compiler.runtime import Generator
from compiler.runtime.self_test import self_test
from generators import generated, source_model

pytestmark = pytest.mark.filterwarnings("ignore")
SPEECH = Path(__file__).resolve().parents[3] / "shared/speech/jfk.npz"
NEWS = (
    "The town council voted on Monday to close the old swimming pool, which has leaked for years and costs more to "
    "heat than any other public building. A new pool is to open beside the school in two years. Until then, "
    "swimmers will get free bus tickets to the next town. Some parents said that the decision was rushed, and plan "
    "to appeal."
)
TASKS = ["translate English to French: The library opens at nine.", f"summarize: {NEWS}", "Who wrote Hamlet?"]


def published(name):
    wanted = ["*.json", "model.safetensors", "*.model", "*.txt", "*.jinja"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))


def compiled(folder, work, **options):
    result = compile_model(folder, work, **options)
    with tarfile.open(result.artifact) as tar:
        tar.extractall(work / "artifact", filter="data")
    assert self_test(work / "artifact")
    print(folder, f"{result.seconds:.0f} s", result.notes)
    return work / "artifact"


@pytest.mark.parametrize(
    ("name", "texts", "options"),
    [
        ("google/flan-t5-small", TASKS, {"num_beams": 3, "max_new_tokens": 40}),
        ("facebook/bart-large-cnn", [NEWS], {}),
        ("openai-community/gpt2", [NEWS, "Once upon a time"], {"repetition_penalty": 1.3, "max_new_tokens": 30}),
    ],
)
def test_text(name, texts, options, tmp_path):
    folder = published(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [generated(source_model(folder), tokenizer.encode(text), **options) for text in texts]
    with Generator(compiled(folder, tmp_path)) as model:
        results = model.generate(texts, **options)
    assert [result.text for result in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"]
)
def test_int8_stays_within_its_bound_on_other_text(name, tmp_path):
    folder = published(name)
    source, tokenizer = source_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    found = []
    with Generator(compiled(folder, tmp_path, precision="int8")) as model, torch.no_grad():
        for ids in tokenizer(TASKS)["input_ids"]:
            target = generated(source, ids, max_new_tokens=30, min_new_tokens=4)
            if source.config.is_encoder_decoder:
                logits = source(torch.tensor([ids]), labels=torch.tensor([target])).logits[0]
            else:
                logits = source(torch.tensor([ids + target])).logits[0, len(ids) - 1 : -1]
            found += list(divergences(model.logits(ids, target), logits.numpy()))
    print(name, f"diverges by {np.mean(found):.2g}")
    assert np.mean(found) < 0.01


def test_a_chat_from_the_command_line(tmp_path):
    folder = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "What is the capital of Japan? 🙂"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = tokenizer.decode(generated(source_model(folder), ids, max_new_tokens=256))
    assert neo("generate", compiled(folder, tmp_path), "--chat", messages[0]["content"]).stdout == expected + "\n"


def test_a_converted_translator_in_int8(tmp_path):
    folder = published("google/flan-t5-small")
    ctranslate2.converters.TransformersConverter(str(folder)).convert(str(tmp_path / "model"), quantization="int8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for text in TASKS]
    expected = ctranslate2.Translator(str(tmp_path / "model"), compute_type="float32").translate_batch(tokens)
    with Generator(compiled(tmp_path / "model", tmp_path)) as model:
        assert [result.tokens for result in model.generate(tokens)] == [it.hypotheses[0] for it in expected]


def test_a_long_recording_in_stereo_at_44_khz(tmp_path):
    if not SPEECH.exists():
        pytest.skip("needs ../shared")
    folder = published("openai/whisper-base")
    samples = np.tile(np.load(SPEECH)["samples"].astype("f4") / 32768, 5)
    soundfile.write(tmp_path / "speech.flac", np.tile(soxr.resample(samples, 16000, 44100)[:, None], 2), 44100)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    given = processor(samples, sampling_rate=16000, return_tensors="pt", truncation=False, return_attention_mask=True)
    (expected,) = processor.batch_decode(
        source_model(folder).generate(**given, return_timestamps=True), skip_special_tokens=True
    )
    text = neo("generate", compiled(folder, tmp_path), "--audio", tmp_path / "speech.flac").stdout
    print(text)
    assert re.findall(r"\w+", text.lower()) == re.findall(r"\w+", expected.lower())
