"""Models and tables for the tests of `predict`, and a quick way to run it."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from click.testing import CliRunner

from compiler import pipeline
from compiler.cli import main
from compiler.request.job import Job
from graphs import compile_here

FEATURES = ["age", "income", "score", "Debt Ratio"]
_FOLDER = tempfile.TemporaryDirectory()


def people(rows, seed=1):
    """An id, and the features. Some scores are missing."""
    random = np.random.default_rng(seed)
    score = np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows).round(4))
    columns = [random.integers(18, 90, rows), random.uniform(500, 9e4, rows).round(2), score, random.random(rows) * 3]
    return pd.DataFrame({"id": np.arange(rows) + 100, **dict(zip(FEATURES, columns, strict=True))})


@cache
def booster(named=True):
    x = people(400, seed=0)[FEATURES]
    y = x.age / 50 + x.income / 4e4 + x.score.fillna(3) + x["Debt Ratio"]
    return xgboost.train({"nthread": 1}, xgboost.DMatrix(x if named else x.to_numpy(), y), 12)


def compile_saved(path):
    (folder := path.with_suffix("")).mkdir()
    pipeline.compile_job(Job.create(path, verify=False), folder, lambda *progress: None)
    return folder / "artifact"


@cache
def forest(named=True):
    booster(named).save_model(path := Path(_FOLDER.name, f"forest-{named}.json"))
    return compile_saved(path)


def network(model):
    return compile_here(model, tempfile.mkdtemp(dir=_FOLDER.name), verify=False)[0]


def assert_scores(result, frame):
    """The kept ids and the outputs are those of these rows."""
    assert result["id"].to_pylist() == frame.id.tolist()
    expected = booster().inplace_predict(frame[FEATURES].to_numpy(float))
    np.testing.assert_allclose(result["output"], expected, rtol=1e-5, atol=1e-6)


def save(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def run(artifact, *arguments, out):
    """In this process, and so on one worker unless the arguments say otherwise."""
    return CliRunner().invoke(main, list(map(str, ["predict", "--workers", 1, artifact, *arguments, "-o", out])))


def predicted(artifact, *arguments, says=""):
    with tempfile.TemporaryDirectory() as out:
        done = run(artifact, *arguments, "--debug", out=out)
        assert (done.exit_code, done.stdout) == (0, f"{out}\n") and says in done.stderr, done.stderr
        return pq.read_table(out)


def refused(artifact, *arguments):
    """The message."""
    with tempfile.TemporaryDirectory() as out:
        done = run(artifact, *arguments, out=out)
        assert done.exit_code == 3 and not list(Path(out).rglob("*.parquet")), done.stderr
        return done.stderr.splitlines()[-1]
