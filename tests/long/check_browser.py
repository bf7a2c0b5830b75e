"""The report in Chromium. `make test-browser` runs this, and leaves a picture in build/report.png."""

import html
import os
import shutil
import subprocess
from pathlib import Path

import onnx

from compiler import compile_model
from graphs import HOSTILE, classifier

PICTURE = Path(__file__).parents[2] / "build/report.png"
OFFLINE = ("no-first-run", "disable-background-networking", "disable-component-update", "disable-sync", "disable-quic")


def test_a_browser_shows_names_as_text(tmp_path):
    model = classifier()
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = HOSTILE
    onnx.save(model, tmp_path / "m.onnx")
    compile_model(tmp_path / "m.onnx", tmp_path, report=tmp_path / "r.html", max_size="1MB")
    PICTURE.parent.mkdir(exist_ok=True)
    flags = ["headless", "disable-gpu", "host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path}/profile"]
    flags += [*OFFLINE, "window-size=1100,1100", f"screenshot={PICTURE}", "dump-dom"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    command = [shutil.which("chromium") or "google-chrome", *(f"--{flag}" for flag in flags), tmp_path / "r.html"]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    assert "<title>m.onnx for host</title>" in page and "<script" not in page and "<img" not in page
    assert page.count(html.escape(HOSTILE, quote=False)) >= 2 and "<rect" in page
