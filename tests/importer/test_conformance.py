"""A sample of the ONNX standard's operator tests, and of random graphs. `make` has longer runs of both."""

from pathlib import Path

import pytest

import conformance
import random_graphs
from compiler.importer import catalogue

EVERY = 50


def test_a_sample_of_the_standard():
    cases = conformance.all_cases()
    chosen = [case for i, case in enumerate(cases) if i % EVERY == 0 or case.name in conformance.KNOWN_REFUSALS]
    counted = [case for case in chosen if case.counts()]
    assert len(counted) > 25 and conformance.KNOWN_REFUSALS.issubset(case.name for case in counted)
    assert not [text for case in counted if (text := conformance.surprise(case, *case.outcome()))]


@pytest.mark.parametrize("number", range(6))
def test_a_random_graph(number):
    random_graphs.check(number)


def test_the_table_of_operators_is_current():
    assert "\n".join(catalogue.markdown()) in (Path(__file__).parents[2] / "docs/operators.md").read_text()
