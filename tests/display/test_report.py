"""The gates, and the page."""

import json
import os
from dataclasses import replace
from html.parser import HTMLParser

import onnx
import pytest

from commands import neo
from compiler import CompileError, compile_model
from compiler.display.report import MAX_BARS, render_report
from compiler.request.gates import enforce
from compiler.request.job import Gates, Job, Outcome
from compiler.request.quantities import read_memory, read_size
from graphs import HOSTILE, Net


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_whole_and_names_stay_text(tmp_path):
    net, name = Net(), HOSTILE.replace("/", "")
    y = net.MatMul(net.input("batch", 8, name=HOSTILE), net.normal(8, 4), name=f"{HOSTILE} layer")
    onnx.save(net.model(net.Softmax(y)), model := tmp_path / f"{name}.onnx")
    gates = ["--max-error", "1e-3", "--max-size", "1MB", "--max-latency", "60000"]
    done = neo("compile", model, "-o", tmp_path, "--report", tmp_path / "new/r.html", *gates)
    assert done.returncode == 0, done.stderr
    page = Page((tmp_path / "new/r.html").read_text())
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes
    assert {HOSTILE, f"{name}.onnx for host", "[batch, 8]", "Weights"} <= set(page.texts)
    assert any(f"{HOSTILE} layer" in text for text in page.texts) and page.tags.count("rect") >= 2
    assert sum("within the limit" in text for text in page.texts) == 3
    assert any("against ONNX Runtime" in text for text in page.texts)


def test_a_failed_gate_writes_the_page_and_no_artifact(cached, tmp_path):
    """Gates apply to a cached artifact too, and its latency is measured anew."""
    gates = ["--max-size", "1kB", "--max-latency", "1e-6"]
    done = neo("compile", cached, "-o", tmp_path / "out", "--report", tmp_path / "r.html", "--json", *gates)
    reason = json.loads(done.stdout)["FailureReason"]
    assert done.returncode == 4 and not (tmp_path / "out").exists()
    assert "over the limit of 1,000 bytes (--max-size)" in reason and "ms (--max-latency)" in reason
    page = Page((tmp_path / "r.html").read_text())
    assert f"Failed. {reason}" in page.texts and "rect" in page.tags


def test_gates_at_their_limits(compiled):
    error, size = compiled.metadata["Verification"]["Error"], compiled.sizes["Artifact"]
    assert error > 0 and enforce(Gates(error, size, compiled.latency_ms), compiled) == []
    for gates in (Gates(error=error * 0.99), Gates(size=size - 1), Gates(latency_ms=compiled.latency_ms * 0.99)):
        with pytest.raises(CompileError, match=r"^GateFailed: The \w+ is [^(]*over the limit[^(]*\(--max-\w+\)\. No"):
            enforce(gates, compiled)
    (note,) = enforce(Gates(latency_ms=1e-9), replace(compiled, latency_ms=None))
    assert note.startswith("--max-latency was not applied")


def test_a_long_chart_keeps_the_total(compiled):
    kernels = [{"Layers": f"l{n // 2}", "Milliseconds": 0.5, "GFLOPS": n % 2 * 50} for n in range(200)]
    times = {"MedianMilliseconds": 100, "P95Milliseconds": 100, "Runs": 3, "Threads": 1, "InputShapes": {}}
    page = Page(render_report(Job.create("m.onnx"), Outcome(1, compiled, benchmark=times | {"Kernels": kernels})))
    assert page.tags.count("rect") == MAX_BARS and {"70 more", "70.0%", "1.0000", "25.0"} <= set(page.texts)
    assert any("was not timed" in text for text in Page(render_report(Job.create("m"), Outcome(1, compiled))).texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report": "model.tar.gz"}, "would overwrite"),
        ({"report": "."}, "it is a folder"),
        ({"report": "pipe"}, "it is a device or a pipe"),
        ({"max_error": 1, "verify": False}, "need verification"),
        ({"max_size": "-1"}, "Cannot use --max-size"),
        ({"max_error": float("nan")}, "Cannot use --max-error"),
    ],
)
def test_bad_options(archive, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    before = archive.read_bytes()
    with pytest.raises(CompileError, match=message):
        compile_model(archive, **options)
    assert archive.read_bytes() == before


def test_sizes():
    assert list(map(read_size, (25, "25 MB", "1.5kib", "2Gi", 1e6))) == [25, 25_000_000, 1536, 2 << 30, 1_000_000]
    assert list(map(read_memory, (512, "2GiB"))) == [512, 2048]
