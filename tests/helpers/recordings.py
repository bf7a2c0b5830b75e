"""Models and outputs that the scripts in `recorded/` made with the source library."""

import io
import lzma
import zipfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from graphs import compile_file


@cache
def read_recordings(pattern):
    """Each case's files, and its outputs."""
    files = defaultdict(dict)
    for path in sorted((Path(__file__).parents[1] / "recorded").glob(pattern)):
        with zipfile.ZipFile(
            io.BytesIO(lzma.decompress(path.read_bytes())) if path.suffix == ".xz" else path
        ) as bundle:
            for entry in bundle.namelist():
                case, _, file = entry.rpartition("/")
                files[case][file] = bundle.read(entry)
    outputs = {case: list(np.load(io.BytesIO(files[case].pop("outputs.npz"))).values()) for case in files}
    return files, outputs


def compile_files(folder, files, **options):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return compile_file(folder, **options)[0]
