"""Ordinary inputs, drawn from fixed seeds, that suit a model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from compiler.artifact.samples import Inputs
from compiler.ir.forest_rows import hard_batches, source_for
from compiler.ir.graph import Graph
from compiler.loaders.source import SourceModel
from compiler.verify.roles import find_roles

_ATTEMPTS = 5


def _power_above(size: float) -> float:
    return 2.0 ** math.ceil(math.log2(min(size, 1e30))) if size > 0 else 0.0


def _rough_ranges(samples: Sequence[Inputs]) -> Iterator[tuple[str, tuple[float, float]]]:
    """Each input's range, widened to zero and to powers of two, so that no value of a sample reaches the artifact."""
    for name in samples[0] if samples else ():
        values = np.concatenate([sample[name].ravel() for sample in samples])
        values = values[np.isfinite(values)]
        if values.size:
            yield name, (-_power_above(-values.min().item()), _power_above(values.max().item()))


def is_mask(name: str, dtype: np.dtype[np.generic]) -> bool:
    return "mask" in name.lower() or dtype.kind == "b"


class InputMaker:
    def __init__(self, graph: Graph, samples: Sequence[Inputs], source: SourceModel) -> None:
        self.inputs = graph.inputs
        self.make_rows = source.make_rows or source_for(graph)
        self.flags = source.optional_columns
        self.dtypes = {name: np.dtype(value.dtype) for name, value in graph.inputs.items()}
        self.offsets = source.offsets
        roles = find_roles(graph)
        self.roles = replace(
            roles, steering=roles.steering | set(self.offsets)
        )  # so that no hard value is tried in them
        self.ranges = dict(_rough_ranges(samples))
        for name, details in source.details.items():
            if "categories" in details and self.dtypes[name].kind == "i":
                self.ranges[name] = (0, len(details["categories"][0]["values"]) - 1)

    def tabular(self) -> Iterator[Inputs]:
        """For a model of rows, whose library may refuse some of these."""
        for name, value in self.inputs.items():
            if self.make_rows and self.dtypes[name].kind == "f" and isinstance(columns := value.shape[1], int):
                yield from (
                    {name: x}
                    for x in hard_batches(self.make_rows, value.shape[0], columns, self.dtypes[name], self.flags)
                )

    def attempts(self, shapes: Mapping[str, tuple[int, ...]], seed: int) -> Iterator[Inputs]:
        """Ever tamer values, for models that refuse the first or answer them with NaN."""
        for attempt in range(_ATTEMPTS):
            random = np.random.default_rng([seed, attempt])
            arrays = {name: self._array(random, name, shape, attempt) for name, shape in shapes.items()}
            for name, values in self.roles.switches.items():
                if (turn := (seed + attempt) % (len(values) + 1)) < len(values):  # and last, none of them
                    arrays[name] = np.full(shapes[name], values[turn])
            for name, offsets in self.offsets.items():
                length = shapes[offsets.of][0] if offsets.of else 0
                arrays[name] = np.sort(random.integers(0, length, shapes[name], endpoint=True))
                if offsets.ends_too:
                    arrays[name][-1:] = length
                arrays[name][:1] = 0
            yield {name: np.asarray(array).astype(self.dtypes[name]) for name, array in arrays.items()}

    def _array(self, random: np.random.Generator, name: str, shape: tuple[int, ...], attempt: int) -> np.ndarray:
        dtype = self.dtypes[name]
        if is_mask(name, dtype):
            flags = np.asarray(random.random(shape) < 0.75)
            if shape and flags.size:
                flags[..., 0] = True  # attention over nothing is undefined
            return flags
        if dtype.kind != "f":
            low, high = self._integer_range(name, attempt)
            values = random.integers(low, high, shape, dtype, endpoint=True)
            if attempt == 0 and self._may_be_a_mask(name) and shape:
                values[..., 1:] *= random.random(values[..., 1:].shape) < 0.75
            return values
        if attempt > 0:
            return random.uniform(*((1.1, 2.0) if attempt == 2 else (0.1, 0.9)), shape)
        if name in self.ranges:
            return random.uniform(*self.ranges[name], shape)
        return random.standard_normal(shape, np.float32)

    def _may_be_a_mask(self, name: str) -> bool:
        """Then it gets some zeros too, which are safe where nothing is divided by an integer."""
        return name not in self.roles.tables and name not in self.ranges and not self.roles.divides

    def _integer_range(self, name: str, attempt: int) -> tuple[int, int]:
        limits = np.iinfo(self.dtypes[name])
        if name in self.roles.tables:
            low, high = 0, min(max(self.roles.tables[name] - 1, 0), limits.max)
        elif name in self.ranges:
            least, most = self.ranges[name]
            low, high = max(int(least), limits.min), min(int(most), limits.max)
        else:
            low, high = (limits.min, limits.max) if limits.bits == 8 else (1, 9)
        return ((low, high), (1, max(1, high // 2)), (0, 1), (1, 1), (0, 0))[attempt]
