"""Nearest neighbours give scikit-learn's answer, or refuse a row for which that depends on how it searches."""

import itertools

import joblib
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from compiler.errors import InputError
from compiler.runtime import ModelError
from frames import library_answers, same_answers
from graphs import compile_file

GRID = np.array(list(itertools.product(range(7), repeat=2)), float)


def compiled(model, folder):
    joblib.dump(model, folder / "model.joblib")
    return compile_file(folder / "model.joblib")[0]


@pytest.mark.parametrize(
    "estimator",
    [KNeighborsClassifier(3, algorithm="kd_tree"), KNeighborsClassifier(4, algorithm="brute"), KNeighborsRegressor(2)],
    ids=str,
)
def test_a_tie_never_gives_another_answer(estimator, seed, tmp_path):
    points = np.random.default_rng(seed).permutation(GRID)
    model = make_pipeline(StandardScaler(), estimator).fit(points, points.sum(axis=1) // 5)
    artifact, answered = compiled(model, tmp_path), 0
    rows = np.vstack([GRID, GRID + 0.5, GRID + np.array([0.5, 0])])
    for row in rows[:, None]:
        try:
            same_answers(artifact.run(row), library_answers(model, row))
            answered += 1
        except ModelError as error:
            assert "nearest neighbours tie" in str(error)
    assert len(rows) // 2 < answered < len(rows)


def test_equal_training_rows_must_have_one_target(tmp_path):
    points = np.vstack([GRID, GRID])
    model = KNeighborsClassifier(3).fit(points, points[:, 0] > 3)
    rows = GRID + np.random.default_rng(0).random(GRID.shape)
    same_answers(compiled(model, tmp_path).run(rows), library_answers(model, rows))
    with pytest.raises(InputError, match="training rows are equal but have different targets"):
        compiled(model.fit(points, np.arange(len(points)) < len(GRID)), tmp_path)
