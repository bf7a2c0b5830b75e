"""Published models, fetched from Hugging Face and compiled as they are, on real text and speech."""

import itertools
import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from sentence_transformers import SentenceTransformer

from compiler import compile_model
from compiler.runtime import Model
from servers import serving

FOLDER = Path(__file__).resolve().parents[2] / "build" / "hub"
TEXTS = ["A wonderful film.", "I want my money back!", "Ça va très bien 🙂", "It was long, and " * 200 + "dull."]
REVIEW_PARTS = (
    "The plot is|Her performance is|This sequel is|The score is|His debut is|The last act is|The script is|It is",
    "gripping,|tedious,|uneven,|charming,|familiar,|slight,|bold,|messy,|quiet,|long,|odd,|fine,",
    "and I would gladly see it again.|but it never earns its tears.|though the cast does what it can.|"
    "which may be the point.|and nobody left early.|if you like that sort of thing.|to say the least.|"
    "yet somehow it works.|and that is about all.|as these things usually are.|for better or worse.",
)
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@cache
def compiled(name):
    return compile_model(snapshot_download(name), FOLDER / name.replace("/", "--")).artifact


def test_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with serving(compiled(name)) as server:
        ours = server.invoke(None, {"inputs": TEXTS}).json
    np.testing.assert_allclose(ours, SentenceTransformer(name, device="cpu").encode(TEXTS), atol=1e-5)


def test_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with serving(compiled(name)) as server:
        ours = server.invoke(None, {"inputs": TEXTS, "parameters": {"truncation": True}}).json
    theirs = transformers.pipeline("text-classification", name)(TEXTS, truncation=True)
    assert ours == [{"label": each["label"], "score": pytest.approx(each["score"], 1e-4)} for each in theirs]


@pytest.mark.parametrize("has_samples", [False, True])
def test_sentiment_in_int8(has_samples, tmp_path):
    """On made-up reviews, many of them mixed, so that some lie near the border."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reviews = [" ".join(parts) for parts in itertools.product(*(it.split("|") for it in REVIEW_PARTS))]
    np.random.default_rng(0).shuffle(reviews)
    encoded = transformers.AutoTokenizer.from_pretrained(name)(reviews, padding=True, return_tensors="np")
    feeds = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    np.savez(tmp_path / "samples.npz", **{key: rows[:64] for key, rows in feeds.items()})
    samples = tmp_path / "samples.npz" if has_samples else None
    result = compile_model(snapshot_download(name), tmp_path, precision="int8", sample_inputs=samples)
    unseen = {key: rows[64:] for key, rows in feeds.items()}
    ours, exact = (Model(it).run(unseen)[0].argmax(-1) for it in (result.artifact, compiled(name)))
    print(f"{(ours == exact).sum()} of {len(exact)} labels agree, and {exact.mean():.0%} are positive.", *result.notes)
    assert (ours == exact).mean() >= 0.99


def test_images():
    name = "google/vit-base-patch16-224"
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), "f4")
    source, model = transformers.AutoModelForImageClassification.from_pretrained(name), Model(compiled(name))
    np.testing.assert_allclose(model.run(images)[0], source(torch.from_numpy(images)).logits.detach(), atol=1e-3)
    assert model.metadata["Model"]["Outputs"][0]["labels"] == list(source.config.id2label.values())


def test_a_voice_speaks_and_a_recogniser_hears_its_words(tmp_path):
    shutil.copy(hf_hub_download("rhasspy/piper-voices", VOICE), tmp_path / "voice.onnx")
    settings = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_text())
    phonemes = "^ðə wˈɛðɚ ɪz vˈɛɹi kˈoʊld ðɪs mˈɔːɹnɪŋ.$"  # noqa: RUF001
    ids = np.array([[number for it in phonemes for number in (*settings["phoneme_id_map"][it], 0)][:-1]])
    voice = Model(compile_model(tmp_path / "voice.onnx", tmp_path).artifact)
    voice.seed(1)
    (sound,) = voice.run([ids, np.array([ids.size]), np.float32([0.667, 1, 0.8])])
    sound = scipy.signal.resample_poly(sound.ravel(), 16_000, settings["audio"]["sample_rate"])

    name = "facebook/wav2vec2-base-960h"
    processor = transformers.AutoProcessor.from_pretrained(name)
    (logits,) = Model(compiled(name)).run(processor(sound, sampling_rate=16_000, return_tensors="np").input_values)
    assert processor.batch_decode(logits.argmax(-1)) == ["THE WEATHER IS VERY COLD THIS MORNING"]
