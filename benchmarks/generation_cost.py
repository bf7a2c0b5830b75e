"""What it takes to compile each generator of generation.py, and its peak memory on each kind of work, as Markdown."""

import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from compile_cost import measure
from generation import WORK, inputs_of, source

# Only numpy and the tokeniser are loaded, as on a device.
RUN = """if True:
    import pickle, re, runpy, sys
    inputs, options = pickle.load(sys.stdin.buffer)
    model = runpy.run_path(sys.argv[1] + "/neo_runtime.py")["Generator"](sys.argv[1])
    model.generate(inputs, **options)
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 - model.cache_bytes)
"""


def spare_megabytes(work, artifact):
    """The peak, less the weights and the cache."""
    options = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens, "num_beams": work.beams}
    peak = subprocess.check_output(
        [sys.executable, "-c", RUN, artifact], input=pickle.dumps((inputs_of(work), options))
    )
    return (int(peak) - (artifact / "compiled.params").stat().st_size) / 1e6


def row(name, precision, folder):
    seconds, peak = measure(["compile", source(name), "-o", str(folder), "--precision", precision, "--no-cache"])
    with tarfile.open(next(folder.glob("*.tar.gz"))) as tar:
        tar.extractall(folder / "artifact", filter="data")
    sizes = [
        path.stat().st_size / 1e6
        for path in (Path(source(name), "model.safetensors"), folder / "artifact/compiled.params")
    ]
    spare = max(spare_megabytes(work, folder / "artifact") for work in WORK.values() if work.model == name)
    cells = [
        f"`{name}`",
        precision,
        *(f"{size:,.0f} MB" for size in sizes),
        f"{seconds:.0f} s",
        f"{peak:,.0f} MB",
        f"{spare:.0f} MB",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    titles = (
        "Model | Precision | Its weights | The artifact's | Time to compile | Memory to compile | Other memory to run"
    )
    print(f"| {titles} |\n{'|---' * 7}|")
    for model in dict.fromkeys(work.model for work in WORK.values()):
        for kind in ("float32", "int8"):
            with tempfile.TemporaryDirectory() as scratch:
                print(row(model, kind, Path(scratch)), flush=True)
