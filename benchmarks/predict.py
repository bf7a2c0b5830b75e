"""`neo-compile predict` beside a pandas and XGBoost script, as a Markdown table. Run it with nothing else running.

Each side is a whole command on every core: it starts, reads Parquet, predicts, and writes ids and predictions.
Memory is the peak, over time, of the resident sizes of all its processes added up.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import forest_models
from compiler import compile_model
from models import FOLDER

GROUP_ROWS = 1 << 20  # pyarrow's and pandas' default
# `inplace_predict` is XGBoost's quickest call: it builds no DMatrix.
SCRIPT = """
import sys, numpy, pandas, xgboost
model, source, target = sys.argv[1:]
frame = pandas.read_parquet(source)
ids = frame.pop("id")
output = xgboost.Booster(model_file=model).inplace_predict(numpy.ascontiguousarray(frame.to_numpy()))
pandas.DataFrame({"id": ids, "output": output}).to_parquet(target)
"""


def write_rows(path, rows):
    """Unseen rows with noise added, so that none repeats. A missing value is a null."""
    random, unseen = np.random.default_rng(0), forest_models.data()[2]
    schema = pa.schema([("id", pa.int64()), *((f"f{i}", pa.float32()) for i in range(forest_models.FEATURES))])
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            ids = np.arange(start, min(start + GROUP_ROWS, rows))
            x = unseen[random.integers(len(unseen), size=len(ids))]
            x += random.standard_normal(x.shape, np.float32) / 10
            writer.write_table(pa.table([ids, *(pa.array(column, from_pandas=True) for column in x.T)], schema))


def measure(command):
    """Seconds, and peak bytes."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(it.memory_info().rss for it in [root, *root.children(recursive=True)]))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - start
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    return seconds, peak


def race(artifact, rows, rounds, folder):
    source, ours, theirs = folder / "rows.parquet", folder / "ours", folder / "theirs.parquet"
    write_rows(source, rows)
    commands = (
        [sys.executable, "-m", "compiler", "predict", artifact, source, "-o", ours, "--keep", "id"],
        [sys.executable, "-c", SCRIPT, forest_models.model_file("shallow"), source, theirs],
    )
    results = []
    for _ in range(rounds):
        shutil.rmtree(ours, ignore_errors=True)
        results.append([measure(command) for command in commands])
        actual, expected = pq.read_table(ours), pq.read_table(theirs)
        np.testing.assert_array_equal(actual["id"], np.arange(rows))
        np.testing.assert_allclose(actual["output"], expected["output"], rtol=1e-4, atol=1e-6)
    ratios = sorted(other[0] / own[0] for own, other in results)
    sides = [
        f"{statistics.median(seconds for seconds, _ in side):.1f} s | {max(peak for _, peak in side) / 2**20:,.0f} MiB"
        for side in zip(*results, strict=True)
    ]
    speed = f"**{statistics.median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"| {rows:,} | {' | '.join(sides)} | {speed} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    artifact = compile_model(forest_models.model_file("shallow"), FOLDER / "compiled").artifact
    print(f"| Rows | neo-compile | Its memory | pandas and XGBoost | Their memory | Speed |\n{'|---' * 6}|")
    for rows in options.rows:
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            print(race(artifact, rows, options.rounds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
