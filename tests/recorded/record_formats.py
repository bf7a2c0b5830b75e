"""Stores a file in each of today's formats, for `test_stored_formats.py`. A version that is stored is never replaced.

PYTHONPATH=tests/helpers:tests/long python tests/recorded/record_formats.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

from compiler import compile_model
from compiler.runtime.files import FORMAT_VERSION
from compiler.serving.capture import files
from compiler.serving.capture.buffer import Record
from graphs import tiny

HERE = Path(__file__).parent


def main():
    if not (artifact := HERE / f"artifact-{FORMAT_VERSION}.tar.gz").exists():
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(tiny(2.0), model := Path(folder, "model.onnx"))
            shutil.copyfile(compile_model(model, folder, target="LINUX_X86_64").artifact, artifact)
    if not (capture := HERE / f"capture-{files.FORMAT_VERSION}.npz").exists():
        inputs = [{"x": np.full((1, 4), number, "f4")} for number in range(3)]
        files.save(capture, [Record("m", x, -1, {"shop": "abb"[i]}, id=f"{i:04}") for i, x in enumerate(inputs)])


if __name__ == "__main__":
    main()
