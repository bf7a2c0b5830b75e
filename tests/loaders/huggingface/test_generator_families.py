"""Each family of generators, against transformers. Compiling checks the logits, and these tests the text too."""

import json
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from compiler.errors import InputError, VerificationError
from compiler.loaders.huggingface.generators import gpt2
from compiler.loaders.sample_texts import SENTENCES
from compiler.runtime import Generator, ModelError
from compiler.runtime.self_test import self_test
from generators import SIZE, byte_tokenizer, compile_folder, generated, small_model, source_model

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 165}
FAMILIES = {
    "t5": ("T5ForConditionalGeneration", "float32", {"relative_attention_max_distance": 20}),
    "mt5": ("MT5ForConditionalGeneration", "bfloat16", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}),
    "gpt2": ("GPT2LMHeadModel", "float16", {"scale_attn_by_inverse_layer_idx": True}),
    "mistral": (
        "MistralForCausalLM",
        "float32",
        {"sliding_window": 19, "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        "bfloat16",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True},
    ),
    "qwen3": ("Qwen3ForCausalLM", "float32", {"head_dim": 16, "rope_parameters": YARN}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_generates_as_transformers_does(family, tmp_path):
    name, dtype, settings = FAMILIES[family]
    small_model(name, **settings).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    artifact, result = compile_folder(tmp_path)
    assert result.metadata["Verification"]["Mode"] == "native" and self_test(artifact)
    assert result.sizes["Weights"] < 1.3 * result.sizes["Source"] + 10_000  # they keep their width, and are stored once
    prompts = [np.random.default_rng(length).integers(3, SIZE, length).tolist() for length in (1, 17, 290)]
    with Generator(artifact) as model:
        for beams in (1, 3):
            results = model.generate(prompts, num_beams=beams, max_new_tokens=20)
            expected = [generated(source_model(tmp_path), ids, num_beams=beams, max_new_tokens=20) for ids in prompts]
            assert [result.ids for result in results] == expected
        assert results[0].text is None and results[0].tokens is None
        with pytest.raises(ModelError, match="no tokeniser"):
            model.generate(["text"])


def test_marian_takes_text_through_its_sentencepiece_files(tmp_path):
    with (tmp_path / "pieces.spm").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES), model_writer=file, vocab_size=100, minloglevel=2
        )
    splitter = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.spm"))
    pieces = ["<pad>", "<unk>", "</s>", ">>fr<<", "é", *sorted(map(splitter.id_to_piece, range(5, 100)))]
    (tmp_path / "pieces.json").write_text(json.dumps({piece: i for i, piece in enumerate(pieces)}))
    tokenizer = transformers.MarianTokenizer(*(str(tmp_path / f"pieces.{kind}") for kind in ("spm", "spm", "json")))
    tokenizer.save_pretrained(folder := tmp_path / "model")
    source = small_model("MarianMTModel", vocab_size=len(pieces), scale_embedding=True, activation_function="swish")
    source.generation_config.update(num_beams=4, bad_words_ids=[[0]], max_length=20, renormalize_logits=True)
    source.save_pretrained(folder)
    artifact, result = compile_folder(folder)
    assert not result.notes
    texts = [SENTENCES[1], ">>fr<< The  café's\tsoup ", "ＡＢ 東京"]  # noqa: RUF001
    with Generator(artifact) as model:
        for text, result in zip(texts, model.generate(texts), strict=True):
            expected = generated(source, tokenizer(text)["input_ids"])
            assert (result.ids, result.text) == (expected, tokenizer.decode(expected, skip_special_tokens=True))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM, which is not supported"),
        ("config.json", {"hidden_act": "mish"}, "hidden_act to 'mish'"),
        (
            "config.json",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rope_type to 'dynamic'",
        ),
        ("config.json", {"num_hidden_layers": 3}, "no weights for"),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("generation_config.json", {"typical_p": 0.5, "do_sample": True}, "typical_p to 0.5"),
        ("generation_config.json", {"stop_strings": ["x"]}, "stop_strings"),
        ("generation_config.json", {"num_return_sequences": 2, "num_beams": 2}, "num_return_sequences"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(file, changes, message, tmp_path):
    small_model("LlamaForCausalLM").save_pretrained(tmp_path)
    edit(tmp_path / file, **changes)
    with pytest.raises(InputError, match=message):
        compile_folder(tmp_path)


def test_a_damaged_folder_and_an_option_that_does_not_apply(tmp_path):
    small_model("GPT2LMHeadModel").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="--input-shape does not apply"):
        compile_folder(tmp_path, input_shape={"input_ids": [1, 8]})
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot load the Hugging Face model"):
        compile_folder(tmp_path)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_small_fault_in_reading_a_model_fails_the_job(precision, tmp_path, monkeypatch):
    small_model("GPT2LMHeadModel").save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    describe = gpt2.describe
    monkeypatch.setattr(gpt2, "describe", lambda model: replace(describe(model), output_scale=1.002))
    with pytest.raises(VerificationError, match="logits differ"):
        compile_folder(tmp_path, precision=precision)
