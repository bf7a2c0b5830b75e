"""The commands on a generator, as a user runs them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from commands import neo
from compiler.tables.audio import read_audio
from generators import built, joined, sentences, translate

pytestmark = pytest.mark.filterwarnings("ignore")


def translations(lines, **options):
    return [
        joined(it.hypotheses[0]) for it in translate(built("translator")[0], [it.split() for it in lines], **options)
    ]


def test_compile_inspect_bench_and_report(tmp_path):
    done = neo("compile", built("translator")[0], "-o", tmp_path, "--report", tmp_path / "report.html")
    assert done.returncode == 0 and "against CTranslate2" in done.stderr, done.stderr
    assert "decoder layer 1 feed-forward" in (tmp_path / "report.html").read_text()
    artifact = done.stdout.strip()
    assert '"num_beams": 2' in neo("inspect", artifact).stdout
    assert json.loads(neo("inspect", built("translator")[0], "--json").stdout)["Framework"] == "CTRANSLATE2"
    assert json.loads(neo("bench", artifact, "--seconds", 0.05, "--json").stdout)["NewTokens"] == 32
    assert neo("generate", artifact, "a b c").stdout == translations(["a b c"])[0] + "\n"
    refused = neo("run", artifact, "--inputs", "x.npz", "--output", tmp_path / "y.npz")
    assert refused.returncode == 3 and "neo-compile generate" in refused.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_gets_a_line_for_each_line(encoding, tmp_path):
    lines = list(map(" ".join, sentences(600)))
    lines[3] = lines[-2] = ""
    (tmp_path / "in.txt").write_bytes("\r\n".join(lines).encode(encoding))
    done = neo("generate", built("translator")[1], "--input", tmp_path / "in.txt", "--beams", 3, "--max-new-tokens", 9)
    assert done.stdout.split("\n")[:-1] == translations(lines, beam_size=3, max_decoding_length=9)
    assert "600 of 600 lines" in done.stderr and "stopped at the limit" in done.stderr


def test_json_options_and_refusals(tmp_path):
    artifact = built("translator")[1]
    results = json.loads(neo("generate", artifact, "a b", "c", "--json", "--option", "no_repeat_ngram_size=1").stdout)
    assert [result["text"] for result in results] == translations(["a b", "c"], no_repeat_ngram_size=1)
    (tmp_path / "long.txt").write_text("a\n" + "b " * 20000)
    for arguments, message in (
        (["--input", tmp_path / "long.txt"], "Line 2: the input has 20000 tokens, and the model takes up to 16384"),
        (["--input", tmp_path / "absent.txt"], "No such file"),
        (["a", "--chat"], "no chat template"),
        (["a", "--option", "top_p=2"], "top_p must be from 0 to 1"),
        (["--audio", tmp_path / "long.txt"], "not audio"),
    ):
        done = neo("generate", artifact, *arguments)
        assert done.returncode == 3 and message in done.stderr and not done.stdout, done.stderr


@pytest.mark.parametrize(("suffix", "rate", "channels"), [("wav", 44100, 2), ("flac", 8000, 1), ("mp3", 48000, 1)])
def test_a_recording_is_read_at_16_khz(suffix, rate, channels, tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(path := tmp_path / f"tone.{suffix}", np.tile(tone(rate)[:, None], channels), rate)
    with path.open("rb") as file:
        np.testing.assert_allclose(read_audio(file, 60)[500:-500], tone(16000)[500:-500], atol=0.03)


def test_predict_fills_a_text_column(tmp_path):
    lines = list(map(" ".join, sentences(300)))
    pq.write_table(pa.table({"id": range(302), "source": [None, " ", *lines]}), tmp_path / "in.parquet")
    command = ["predict", built("translator")[1], tmp_path / "in.parquet", "--keep", "id", "--max-new-tokens", 9]
    done = neo(*command, "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table["id"] == list(range(302))
    assert table["generated_text"] == [None, None, *translations(lines, max_decoding_length=9)]
    assert set(table["finish_reason"]) == {None, "eos_token", "length"}
    assert neo(*command, "--beams", 1, "-o", tmp_path / "out").returncode == 3  # another job's result is there
