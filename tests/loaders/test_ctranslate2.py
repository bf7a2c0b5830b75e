"""CTranslate2's folders, in each version of the format, against the library."""

import json
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from compiler.errors import InputError
from compiler.loaders.base import read_source
from compiler.loaders.ctranslate2.model_file import read_model_file
from compiler.loaders.factory import choose_loader
from compiler.loaders.source import LoadSettings
from compiler.precision.transformer_in_numpy import simulated_logits
from compiler.runtime import Generator, ModelError
from compiler.runtime.self_test import self_test
from compiler.targets import find_target
from compiler.targets.emulators import emulator_command
from compiler.toolchain.zig import run_cc
from generators import WORDS, built, compile_folder, joined, save_translator, sentences, translate, translator_spec

ROOT = Path(__file__).resolve().parents[2]
FIRST_NAMES = {
    "embeddings(_0)?/weight": "w_embs",
    "weight": "kernel",
    "layer_norm": "LayerNorm",
    "projection": "dense",
    "linear_0": "conv1d",
    "linear_": "conv1d_",
    r"(decoder.*)self_attention": r"\1masked_multi_head",
    "(self_)?attention": "multi_head",
}


def read(folder):
    return read_source(choose_loader(sorted(folder.iterdir()), None, None), LoadSettings())


def assert_read_rightly(folder):
    source = read(folder)
    texts = source.score_texts()
    np.testing.assert_allclose(
        simulated_logits(source.network, {}, texts), np.vstack([it.logits for it in texts]), atol=2e-3
    )
    return source


def rewrite_as(version, folder):
    """The older versions kept their settings as variables. The first two always had eight heads."""

    def text(name):
        return struct.pack("<H", len(name) + 1) + name.encode() + b"\0"

    variables = {name: np.array(it) for name, it in read_model_file(folder / "model.bin").variables.items() if it.ndim}
    variables = {name.replace("embeddings_0", "embeddings"): it for name, it in variables.items()}
    for pattern, new in FIRST_NAMES.items() if version == 1 else ():
        variables = {re.sub(pattern, new, name): it for name, it in variables.items()}
    if version == 1:
        variables = {f"transformer/{name}:0": it for name, it in variables.items()}
    if version >= 3:
        variables |= {"num_heads": np.int8(2), "activation": np.int8(1), "with_source_eos": np.int8(1)}
    parts = [struct.pack("<I", version)]
    parts += [text("TransformerSpec" if version >= 3 else "TransformerBase"), struct.pack("<I", min(version, 4))] * (
        version > 1
    )
    parts.append(struct.pack("<I", len(variables)))
    for name, it in variables.items():
        kind = (
            (["float32", "int8", "int16"].index(it.dtype.name), it.nbytes) if version >= 4 else (it.itemsize, it.size)
        )
        parts += [text(name), struct.pack(f"<B{it.ndim}IBI", it.ndim, *it.shape, *kind), it.tobytes()]
    (folder / "model.bin").write_bytes(b"".join(parts) + bytes(4 * (version >= 3)))
    for path in folder.glob("*.json"):
        path.unlink()
    (folder / "shared_vocabulary.txt").write_bytes("".join(f"{word}\r\n" for word in WORDS).encode())


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_every_earlier_version(version, tmp_path):
    rewrite_as(version, save_translator(translator_spec(), tmp_path, "int8" if version % 2 == 0 else None))
    assert assert_read_rightly(tmp_path).search.adds_end == (version >= 3)


@pytest.mark.parametrize(
    ("settings", "quantization"),
    [
        ({"pre_norm": False, "activation": 2, "layernorm_embedding": True}, "int16"),
        ({"ffn_glu": True, "rms_norm": True, "relative_attention_bias": True, "activation": 3}, "bfloat16"),
        ({"activation": 4, "no_final_norm": True}, "int8_float16"),
    ],
)
def test_the_forms_of_a_network(settings, quantization, tmp_path):
    spec = translator_spec(**settings)
    spec.decoder.start_from_zero_embedding = True
    spec.decoder.scale_outputs = spec.encoder.scale_embeddings = np.float32(0.7)
    if "pre_norm" in settings:
        spec.encoder.position_encodings.encodings = np.random.default_rng(0).normal(size=(40, 16)).astype("f4")
    assert_read_rightly(save_translator(spec, tmp_path, quantization))


def test_heads_that_together_are_narrower_than_the_model(tmp_path):
    spec = translator_spec()
    for layer in spec.encoder.layer:
        projection, output = layer.self_attention.linear
        projection.weight, projection.bias = projection.weight[:24], projection.bias[:24]
        output.weight = output.weight[:, :8].copy()
    assert_read_rightly(save_translator(spec, tmp_path))


def test_search_follows_ctranslate2s_rules(seed):
    folder, artifact = built("translator")
    random = np.random.default_rng(seed)
    with Generator(artifact) as model:
        for _ in range(40):
            inputs = sentences(6, random.integers(1 << 30))
            shared = {"length_penalty": random.choice([0, 1, 1, 2.0]), "repetition_penalty": random.choice([1, 1.4])}
            shared["no_repeat_ngram_size"] = int(random.choice([0, 0, 2, 3]))
            beams, least, most = (int(random.choice(it)) for it in ([1, 2, 3, 5], [0, 1, 4], [5, 12, 40]))
            prefix = ["a", "m@@"][: random.integers(3)]
            ours = model.generate(
                inputs, num_beams=beams, min_new_tokens=least, max_new_tokens=most, target_prefix=prefix, **shared
            )
            lengths = {"min_decoding_length": least, "max_decoding_length": most}
            theirs = translate(
                folder, inputs, beam_size=beams, target_prefix=[prefix] * 6, return_scores=True, **lengths, **shared
            )
            assert [result.tokens for result in ours] == [result.hypotheses[0] for result in theirs], (
                beams,
                lengths,
                prefix,
                shared,
            )
            np.testing.assert_allclose([it.score for it in ours], [it.scores[0] for it in theirs], 1e-3, 1e-4)


def test_text_is_tokens_with_spaces_between():
    folder, artifact = built("translator")
    inputs = [*sentences(8), ["not-a-word", "a"], []]
    with Generator(artifact) as model:
        results = model.generate([" ".join(tokens) for tokens in inputs])
        assert [result.text for result in results] == [joined(it.hypotheses[0]) for it in translate(folder, inputs)]
        for tokens in inputs:
            assert "".join(model.stream(tokens, num_beams=1)) == model.generate([tokens], num_beams=1)[0].text


def test_sentencepieces_tokens_are_joined_and_raw_text_is_refused(tmp_path):
    words = [f"▁{word}" if word in "abcdef" else word for word in WORDS]
    save_translator(translator_spec(), tmp_path)
    (tmp_path / "shared_vocabulary.json").write_text(json.dumps(words))
    (expected,) = translate(tmp_path, [["▁a", "g"]])
    with Generator(compile_folder(tmp_path)[0]) as model:
        assert model.generate(["▁a g"])[0].text == "".join(expected.hypotheses[0]).replace("▁", " ").strip()
        with pytest.raises(ModelError, match="SentencePiece's tokens"):
            model.generate(["ag"])


def test_a_quantised_model_without_a_start_token(tmp_path):
    spec = translator_spec(size=64)
    spec.config.decoder_start_token, spec.config.add_source_bos, spec.config.add_source_eos = None, True, True
    artifact, result = compile_folder(save_translator(spec, tmp_path, "int8"))
    assert result.sizes["Weights"] < 1.1 * result.sizes["Source"] + 8000 and self_test(artifact)
    expected = translate(tmp_path, sentences(5), target_prefix=[["b"]] * 5, max_decoding_length=9)
    with Generator(artifact) as model:
        results = model.generate(sentences(5), target_prefix=["b"], max_new_tokens=9)
        assert [result.tokens for result in results] == [it.hypotheses[0] for it in expected]
        with pytest.raises(ModelError, match="no start token"):
            model.generate(sentences(1))


def test_what_would_be_ignored_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="relative_position_keys"):
        read(save_translator(translator_spec(with_relative_position=True), tmp_path))
    model = save_translator(translator_spec(), tmp_path) / "model.bin"
    (tmp_path / "shared_vocabulary.json").write_text(json.dumps(WORDS[:-1]))
    with pytest.raises(InputError, match="has 19 tokens, but the model has 20"):
        read(tmp_path)
    model.write_bytes(model.read_bytes().replace(b"\x10\0TransformerSpec", b"\x0c\0WhisperSpec"))
    with pytest.raises(InputError, match="WhisperSpec"):
        read(tmp_path)


def test_a_damaged_file_is_refused_or_reads_as_another_model(tmp_path, seed):
    path = shutil.copytree(built("translator")[0], tmp_path / "model") / "model.bin"
    whole = path.read_bytes()
    random = np.random.default_rng(seed)
    for length in [0, 3, 30, *random.integers(len(whole), size=30)]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            read(path.parent)
    headers = [found.end() for found in re.finditer(rb"(weight|bias|gamma)\0", whole)]
    for at in random.choice(headers, 100) + random.integers(0, 6, 100):
        path.write_bytes(whole[:at] + b"\xff\xff\xff\x7f" + whole[at + 4 :])
        with pytest.raises(InputError, match="damaged"):
            read(path.parent)


@pytest.mark.parametrize("target", ["host", "rasp4b_64"])
def test_the_manuals_c_program_translates(target, tmp_path):
    folder, artifact = built("translator")
    cpu = find_target(target).cpu
    start = []
    if target != "host":
        start = emulator_command(cpu) or pytest.skip("needs qemu-user")
        artifact, result = compile_folder(folder, target)
        assert result.metadata["Verification"]["Mode"] == "emulated"
    (tmp_path / "translate.c").write_text(
        re.search(r"```c\n(.*?)```", (ROOT / "docs/generation.md").read_text(), re.S)[1]
    )
    run_cc(cpu, ["-O1", "-Wall", "-Werror", tmp_path / "translate.c", artifact / "libdlr.so"], tmp_path / "translate")
    (tokens,) = sentences(1, seed=3)
    command = [*start, tmp_path / "translate", ".", *tokens]
    printed = subprocess.check_output(command, cwd=artifact, env={"LD_LIBRARY_PATH": "."}, text=True)
    assert printed.split() == translate(folder, [tokens])[0].hypotheses[0]


@pytest.mark.shared_cases
def test_a_trained_translator():
    case = ROOT.parent / "shared/translators/ctranslate2-transliteration-int8"
    if not case.exists():
        pytest.skip("needs ../shared")
    spec = json.loads((case / "case.json").read_text())
    with Generator(compile_folder(case / "model.tar.gz")[0]) as model:
        for beams, expected in spec["by_beams"].items():
            assert [result.text for result in model.generate(spec["inputs"], num_beams=int(beams))] == expected
