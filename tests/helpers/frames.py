"""Data frames as people have them, and what a library answers for them."""

import numpy as np
import pandas as pd

PLANS = ["basic", "plus", "pro, annual", 'the "max"', "NA"]
CITIES = [f"city {number}" for number in range(12)]


def customers(count, seed, missing=False, unseen=False):
    """Columns of every usual type. Float32 holds neither the prices nor the times."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "plan": random.choice(PLANS + ["trial"] * unseen, count),
            "price": random.integers(1, 60, count) + 0.99,
            "city": random.choice(CITIES + ["Zürich"] * unseen, count),
            "signed up": 1_700_000_000 + random.integers(0, 60, count),
            "store": random.choice([3, 14, 15, 92] + [65] * unseen, count),
            "usage": (random.integers(1, 90, count) / 7).astype("f4"),
            "auto_pay": random.random(count) < 0.4,
            "note": random.choice(["called twice", "1,5", "n/a"], count),
        }
    )
    for name in ("plan", "price", "usage") if missing else ():
        frame.loc[random.random(count) < 0.15, name] = np.nan
    return frame


def churn_score(frame):
    steps = np.sin(frame.price.fillna(0) * 3) + np.cos(frame.usage.fillna(0) * 5) + frame["signed up"] // 7 % 2
    groups = (
        frame.plan.isin(PLANS[::2]) * 1.0 + frame.city.isin(CITIES[::3]) + frame.store.isin([14, 92]) - frame.auto_pay
    )
    return (steps + groups).to_numpy()


def churn_labels(frame, names=("left", "stayed")):
    score = churn_score(frame)
    return np.array(names)[np.digitize(score, np.quantile(score, np.linspace(0, 1, len(names) + 1)[1:-1]))]


def library_answers(model, table):
    """In the order of the artifact's outputs."""
    second = [method for method in ("predict_proba", "decision_function") if hasattr(model, method)][:1]
    if (
        not second
        and hasattr(model, "transform")
        and (not hasattr(model, "predict") or hasattr(model, "cluster_centers_"))
    ):
        second = ["transform"]
    answers = []
    for method in ["predict"] * hasattr(model, "predict") + second:
        y = getattr(model, method)(table.copy())
        answers += y if isinstance(y, list) else [y.toarray() if hasattr(y, "toarray") else np.asarray(y)]
    return answers


def same_answers(ours, theirs, tolerance=1e-5):
    assert len(ours) == len(theirs), f"{len(ours)} outputs, not {len(theirs)}"
    for actual, expected in zip(map(np.asarray, ours), theirs, strict=True):
        expected = expected.reshape(-1) if actual.ndim == 1 else expected
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual.astype("f8"), expected, tolerance, tolerance)
        else:
            assert actual.tolist() == expected.tolist()
