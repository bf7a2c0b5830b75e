"""A libsvm request gets the answer that the source library gives for the same sparse matrix."""

import io

import joblib
import numpy as np
import pytest
from lightgbm import LGBMRegressor
from scipy.sparse import csr_matrix
from sklearn.datasets import dump_svmlight_file
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from xgboost import XGBRegressor

from compiler import pipeline
from compiler.request.job import Job
from servers import LIBSVM, serving

RANDOM = np.random.default_rng(0)
# Training rows lie on the trees' thresholds, where a scaler's sparse and dense roundings give different answers.
TRAINING, DENSE = np.float32(RANDOM.standard_normal((2, 400, 4)) * (RANDOM.random((2, 400, 4)) < 0.5))
SPARSE = csr_matrix(DENSE)
MODELS = {
    "sklearn": RandomForestRegressor(3, max_depth=5, random_state=0),
    "lightgbm": LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1),
    "xgboost": XGBRegressor(n_estimators=5, n_jobs=1),
    "scaled-xgboost": make_pipeline(MaxAbsScaler(), XGBRegressor(n_estimators=5, n_jobs=1)),
    "imputed-xgboost": make_pipeline(SimpleImputer(), XGBRegressor(n_estimators=5, n_jobs=1)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    # With some NaN among the rows, LightGBM too learns to tell a missing value from 0.
    gaps = RANDOM.random(DENSE.shape) < 0.1
    training = csr_matrix(np.where(gaps, np.nan, TRAINING))
    targets = np.where(gaps, 3, TRAINING) @ [1, -2, 3, 4]
    for name, model in MODELS.items():
        folder = tmp_path_factory.mktemp(name)
        joblib.dump(model.fit(training.toarray() if name == "sklearn" else training, targets), folder / "model.joblib")
        pipeline.compile_job(Job.create(folder / "model.joblib", verify=False), folder, lambda *progress: None)
        (folder / "artifact").rename(root / name)
    with serving(root) as server:
        yield server


@pytest.mark.parametrize("name", ["sklearn", "lightgbm", "xgboost", "scaled-xgboost"])
def test_absent_entries_mean_what_they_do_to_the_library(name, server):
    dump_svmlight_file(SPARSE, np.zeros(len(DENSE)), body := io.BytesIO())
    answers = np.float32(server.invoke(name, body.getvalue(), LIBSVM).body.split(b","))
    np.testing.assert_allclose(answers, MODELS[name].predict(SPARSE), 1e-5, 1e-5)
    as_zero, as_missing = (MODELS[name].predict(np.where(DENSE == 0, np.float32(x), DENSE)) for x in (0, np.nan))
    assert np.abs(as_zero - as_missing).max() > 0.1


def test_a_pipeline_whose_steps_disagree_needs_every_entry(server):
    assert server.invoke("imputed-xgboost", "0 0:1 1:2 2:3 3:4\n0 0:1", LIBSVM).is_error(400, "Line 2 leaves out")
    answer = float(server.invoke("imputed-xgboost", "0 0:1 1:2 2:3 3:4", LIBSVM).body)
    assert answer == pytest.approx(MODELS["imputed-xgboost"].predict(csr_matrix([[1.0, 2, 3, 4]]))[0], 1e-5)
