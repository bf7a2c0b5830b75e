"""Generators beside CTranslate2 at the same precision, and beside llama.cpp, as Markdown tables.

Every side is made to give the same number of tokens. They alternate in rounds. llama.cpp is timed if llama-cpp-python
and gguf are installed: pip builds the first for this machine, which takes some minutes.
"""

import argparse
import ctypes
import importlib.util
import os
import shutil
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ctranslate2
import numpy as np
import transformers
from huggingface_hub import snapshot_download

from compiler import compile_model
from compiler.loaders.sample_texts import SENTENCES
from compiler.runtime import Generator
from compiler.targets import host_cpu
from compiler.toolchain.zig import run_cc

FOLDER = Path(__file__).resolve().parents[1] / "build" / "generation"
SPEECH = Path(__file__).resolve().parents[2] / "shared" / "speech" / "jfk.npz"
T5, SMOL, WHISPER = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
SETTLE_SECONDS = 0.1  # lets the previous side's threads stop spinning
ROUND_SECONDS = 0.25


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    new_tokens: int
    beams: int = 1
    inputs: int = 1
    prompt: int = 0  # in tokens, for a language model
    is_decoding: bool = False  # nearly all its time goes to steps of one row


WORK = {
    "greedy": Work("t5-small, one sentence, greedy", T5, 32, is_decoding=True),
    "beams": Work("t5-small, one sentence, four beams", T5, 32, beams=4, is_decoding=True),
    "batch": Work("t5-small, 32 sentences, two beams", T5, 32, beams=2, inputs=32),
    "decoding": Work("SmolLM2-135M, decoding", SMOL, 32, prompt=4, is_decoding=True),
    "prompt": Work("SmolLM2-135M, a prompt of 128 tokens", SMOL, 1, prompt=128),
    "speech": Work("whisper-tiny, 11 s of speech", WHISPER, 22),
}


@cache
def source(name):
    wanted = ["*.json", "model.safetensors", "*.model", "*.txt"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])


@cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(source(name))


@cache
def artifact(name, precision):
    folder = FOLDER / f"{Path(name).name}-{precision}"
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(compile_model(source(name), scratch, precision=precision).artifact) as tar:
            shutil.rmtree(folder, ignore_errors=True)
            tar.extractall(folder, filter="data")
    return folder


def converted(name):
    folder = FOLDER / f"{Path(name).name}-ctranslate2"
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(source(name)).convert(str(folder))
    return str(folder)


def inputs_of(work):
    if work.model == WHISPER:
        return [np.load(SPEECH)["samples"].astype("f4") / 32768]
    if work.prompt:
        return [tokenizer(work.model).encode(" ".join(SENTENCES * 2))[: work.prompt]]
    texts = [f"translate English to German: {SENTENCES[number % len(SENTENCES)]}" for number in range(work.inputs)]
    return tokenizer(work.model)(texts)["input_ids"]


def ours(work, precision, threads):
    model, inputs = Generator(artifact(work.model, precision), threads), inputs_of(work)
    options = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens, "num_beams": work.beams}
    options |= {"language": "en"} if work.model == WHISPER else {}
    return lambda: [result.ids for result in model.generate(inputs, **options)]


def theirs(work, precision, threads):
    settings = {"compute_type": precision, "intra_threads": threads}
    names, count = tokenizer(work.model), work.new_tokens
    if work.model == WHISPER:
        model = ctranslate2.models.Whisper(converted(WHISPER), **settings)
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(source(WHISPER))
        # It has no front end of its own, and is not charged for one. Its max_length is twice the tokens that it gives.
        features = extractor(inputs_of(work), sampling_rate=16000, return_tensors="np").input_features
        features = ctranslate2.StorageView.from_array(features)
        start = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]]
        return lambda: [model.generate(features, start, beam_size=1, max_length=2 * count)[0].sequences_ids[0]]
    tokens = list(map(names.convert_ids_to_tokens, inputs_of(work)))
    if work.prompt:
        model = ctranslate2.Generator(converted(work.model), **settings)
        options = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
        return lambda: [result.sequences_ids[0] for result in model.generate_batch(tokens, **options)]
    model = ctranslate2.Translator(converted(work.model), **settings)
    options = {"min_decoding_length": count, "max_decoding_length": count, "beam_size": work.beams}
    return lambda: [names.convert_tokens_to_ids(it.hypotheses[0]) for it in model.translate_batch(tokens, **options)]


def write_gguf(path):
    """SmolLM2 in Q8_0, without a tokeniser."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(source(SMOL)).float()
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        weights = weights.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it turns neighbours, and transformers halves
            weights = (
                weights.reshape(-1, 2, config.head_dim // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
            )
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(work, threads):
    """Through its C functions, since its Python class would add time to each token."""
    import llama_cpp as lib

    if not (path := FOLDER / "smollm2-q8_0.gguf").exists():
        write_gguf(path)
    lib._logger.set_verbose(False)
    model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
    settings = lib.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    context = lib.llama_init_from_model(model, settings)
    (prompt,), width = inputs_of(work), len(tokenizer(SMOL))

    def run():
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        ids, fed = [], prompt
        while len(ids) < work.new_tokens:
            tokens = (lib.llama_token * len(fed))(*fed)
            assert not lib.llama_decode(context, lib.llama_batch_get_one(tokens, len(fed)))
            fed = [int(np.ctypeslib.as_array(lib.llama_get_logits_ith(context, -1), (width,)).argmax())]
            ids += fed
        return [ids]

    return run


@cache
def memory_reader():
    FOLDER.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-O2", "-mcpu=native", Path(__file__).with_name("read_memory.c"), "-pthread"]
    run_cc(host_cpu(), flags, FOLDER / "read_memory.so")
    return ctypes.CDLL(str(FOLDER / "read_memory.so")).read_memory


def bare_reading(work, precision, threads):
    """Only reads, once for each token, as many bytes as a step's weights have."""
    with Generator(artifact(work.model, precision)) as model:
        data = np.ones(model.metadata["Generation"]["StepBytes"], np.uint8)
    read = memory_reader()
    return lambda: read(ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(len(data)), work.new_tokens, threads)


def time_round(run):
    time.sleep(SETTLE_SECONDS)
    times = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return np.median(times)


def measure(work, precision, threads, rounds):
    sides = {"ours": ours(work, precision, threads), "CTranslate2": theirs(work, precision, threads)}
    if work.model == SMOL and precision == "int8" and importlib.util.find_spec("llama_cpp"):
        sides["llama.cpp"] = llama_cpp(work, threads)
    results = {side: run() for side, run in sides.items()}  # which also warms them up
    assert all(len(ids) == work.new_tokens for result in results.values() for ids in result), results
    # Beam searches differ in their rules.
    assert precision == "int8" or work.beams > 1 or results["ours"] == results["CTranslate2"], results
    if work.is_decoding:
        sides["memory"] = bare_reading(work, precision, threads)
    times = dict(zip(sides, np.array([list(map(time_round, sides.values())) for _ in range(rounds)]).T, strict=True))

    def speed(side):
        ratios = times[side] / times["ours"]
        return f"**{np.median(ratios):.2f}** ({ratios.min():.2f} to {ratios.max():.2f})"

    cells = [work.title, precision, threads, *(f"{np.median(times[it]) * 1000:,.0f} ms" for it in list(sides)[:2])]
    cells += [speed("CTranslate2"), speed("llama.cpp") if "llama.cpp" in times else ""]
    cells.append(f"{np.median(times['memory'] / times['ours']):.0%}" if work.is_decoding else "")
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--precision", nargs="+", default=["int8", "float32"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    titles = (
        "Work | Precision | Threads | neo-compile | CTranslate2 | Speed over it | Over llama.cpp | Of the memory limit"
    )
    print(f"| {titles} |\n{'|---' * 8}|")
    for name in options.work:
        for precision in options.precision:
            for threads in options.threads:
                print(measure(WORK[name], precision, threads, options.rounds), flush=True)


if __name__ == "__main__":
    main()
