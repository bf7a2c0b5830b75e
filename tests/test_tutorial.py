"""Runs the tutorial's own commands. A folder stands in for the Raspberry Pi, and gets this machine's artifact."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from compiler.runtime.files import read_metadata

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def shell(script, folder):
    settings = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_tutorial(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text().replace("8080", free_port())
    _install, train, inspect, compile_here, compile_for_pi, on_pi, serve = re.findall(r"(?s)```sh\n(.*?)```", page)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    pi = tmp_path / "raspberrypi"
    pi.mkdir()

    shell(train + inspect + compile_here + 'scp() { cp "$1" "$2" "${3%:}"; }\n' + compile_for_pi, tmp_path)
    assert read_metadata(pi / "digits-rasp4b_64.tar.gz")["Requirements"]["Architecture"] == "aarch64"
    shutil.copy(tmp_path / "digits-host.tar.gz", pi / "digits-rasp4b_64.tar.gz")
    pictures = torch.from_numpy(np.load(tmp_path / "pictures.npz")["image"][:3])
    scores = torch.jit.load(tmp_path / "model.pt")(pictures).detach().numpy()
    assert shell(on_pi, pi).endswith(f"Self-test passed.\nThe Pi reads {scores.argmax(axis=1)}\n")
    reply = json.loads(shell(serve, tmp_path).splitlines()[-1])
    np.testing.assert_allclose(reply["predictions"], scores, atol=1e-3)
