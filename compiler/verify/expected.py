"""Gathers every case of a check, with the source's outputs for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from compiler.artifact.samples import Inputs
from compiler.codegen.build import Build
from compiler.errors import InputError
from compiler.loaders.source import Reference, SourceModel
from compiler.verify.branches import Branches, compared_sizes
from compiler.verify.cases import Case, answer, make_cases
from compiler.verify.cost import Cost
from compiler.verify.coverage import Coverage
from compiler.verify.free_sizes import choose_shapes, empty_shapes, shapes_around, single_shapes, usual_shapes
from compiler.verify.hard_cases import HardCases
from compiler.verify.hard_values import searching_kinds
from compiler.verify.inputs import InputMaker
from compiler.verify.near_ties import NearTies
from compiler.verify.quantisation import allow_for_quantisation, is_quantised

MIN_CASES = 2
MIN_QUANTISED_CASES = 6  # a spread needs several cases to show
_SEARCH_RUNS = 4  # that a search gets even where the hard cases used up the time


@dataclass(frozen=True)
class Expected:
    reference: str
    ordinary: list[Case]
    hard: list[Case]
    untried: list[str]  # kinds of hard values for which the model is too large
    coverage: Coverage
    allowance: list[float] | None  # per output, for a quantised model


def _other_sizes(reference: Reference, maker: InputMaker, build: Build) -> Iterator[Case]:
    for extent in compared_sizes(build.graph):
        for shapes in shapes_around(build.program, Cost(build).calls, extent):
            with suppress(InputError):
                case = answer(reference, next(maker.attempts(shapes, seed=0)), from_user=False)
                yield replace(case, hardness=f"sizes around {extent}")


def _least_sizes(reference: Reference, maker: InputMaker, build: Build) -> Iterator[Case]:
    for size, find_shapes in enumerate((empty_shapes, single_shapes)):
        for name, shapes in find_shapes(build.program):
            with suppress(InputError):
                case = answer(reference, next(maker.attempts(shapes, seed=0)), from_user=False)
                yield replace(case, hardness=f"a size of {size} for {name!r}")


def _candidates(hard: HardCases, maker: InputMaker, build: Build, branches: Branches) -> Iterator[Case]:
    """Cases that may move a constant output, or take another branch. Each is made only when it is asked for."""
    hard.runs_left = max(hard.runs_left, _SEARCH_RUNS)
    values = (hard.make(kind, seed) for seed, kind in enumerate(searching_kinds()))
    for source in (_other_sizes(hard.reference, maker, build), values):
        for case in filter(None, source):
            yield replace(case, branches=branches.taken(case.inputs))


def expected_outputs(
    source: SourceModel, build: Build, samples: Sequence[Inputs], ties: NearTies, half: bool
) -> Expected:
    """The reference is gone once this returns, so it and the artifact are not in memory together."""
    reference = source.open_reference()
    quantised = is_quantised(source.graph, reference)
    maker = InputMaker(build.graph, samples, source)
    cost = Cost(build)
    choices = [*usual_shapes(build.program, source.usual_sizes), *choose_shapes(build.program, cost.calls)]
    ordinary = make_cases(reference, maker, choices, samples, MIN_QUANTISED_CASES if quantised else MIN_CASES)

    hard_cases = HardCases(reference, maker.roles, ordinary, cost.multiply_adds, half)
    hard = list(_least_sizes(reference, maker, build))
    if not maker.make_rows:  # a table's ordinary rows are hard already
        hard += hard_cases.every_kind()

    branches = Branches(source.graph, source.folder, build.graph)
    for case in (*ordinary, *hard):
        case.branches = branches.taken(case.inputs)
    live = {i: name for i, (name, _) in enumerate(build.graph.outputs) if maker.roles.live_outputs[i]}
    coverage = Coverage(live, branches.all)
    hard += coverage.seek([*ordinary, *hard], _candidates(hard_cases, maker, build, branches))

    allowance = allow_for_quantisation(reference, ties, [*ordinary, *hard]) if quantised else None
    return Expected(reference.name, ordinary, hard, hard_cases.untried, coverage, allowance)
