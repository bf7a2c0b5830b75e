"""A sample of the sweep of scikit-learn's estimators."""

import zlib

import pytest

from sweeps import sklearn_estimators as sweep
from sweeps.ledger import surprise

ONE_IN = 12
SAMPLE = [name for name in sweep.CASES if zlib.crc32(name.encode()) % ONE_IN == 0]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample(name):
    assert surprise(name, sweep.judge(name), sweep.REFUSALS) is None
