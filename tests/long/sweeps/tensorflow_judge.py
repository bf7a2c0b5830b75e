"""What the TensorFlow and TFLite sweeps share: a case's inputs, and the verdict on its model file."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from compiler import pipeline
from compiler.errors import CompileError, UnsupportedAttributeError, UnsupportedOperatorError
from compiler.importer.tvm_startup import load_tvm
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.request.job import Job
from compiler.runtime import Model
from sweeps.hard_values import ABSOLUTE, difference, hard_arrays
from sweeps.ledger import Outcome

NOT_FINITE = ("nan", "infinite")
DRAWS = 3  # of ordinary values


@dataclass(frozen=True)
class Input:
    """Without a type it has the case's. `free` lists the axes that a case's form with free sizes leaves open."""

    shape: tuple[int, ...]
    dtype: str | None = None
    draw: Callable[[np.random.Generator], object] | None = None  # where only some values are valid
    free: tuple[int, ...] = (0,)

    def __str__(self):
        return ("x".join(map(str, self.shape)) or "scalar") + (f":{self.dtype}" if self.dtype else "")

    def typed(self, dtype):
        return replace(self, dtype=self.dtype or dtype)

    def declared(self, free):
        return [-1 if free and axis in self.free else extent for axis, extent in enumerate(self.shape)]

    def ordinary(self, random):
        if self.draw:
            return np.asarray(self.draw(random), self.dtype).reshape(self.shape)
        if self.dtype.startswith("float"):
            return np.asarray(random.standard_normal(self.shape), self.dtype)
        return np.asarray(
            random.integers(0 if self.dtype == "bool" else 1, 2 if self.dtype == "bool" else 9, self.shape), self.dtype
        )


def data(*shape, dtype=None, free=(0,)):
    return Input(shape, dtype, None, free)


def between(low, high, *shape, dtype="int32", free=()):
    """Values from `low` up to `high`, which is left out."""
    if dtype.startswith("float"):
        return Input(shape, dtype, lambda random: random.uniform(low, high, shape), free)
    return Input(shape, dtype, lambda random: random.integers(low, high, shape), free)


def one_of(*choices, dtype="int32", free=()):
    return Input(np.shape(choices[0]), dtype, lambda random: choices[random.integers(len(choices))], free)


def weights(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def trials(inputs, without=()) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Ordinary values, then each kind of hard value: in every input at once, and in each by itself."""
    random = np.random.default_rng(0)
    for _ in range(DRAWS * (3 if any(slot.draw for slot in inputs) else 1)):
        yield "ordinary", [slot.ordinary(random) for slot in inputs]
    hard = [{} if slot.draw else dict(hard_arrays(slot.shape, slot.dtype, random)) for slot in inputs]
    for kind in dict.fromkeys(kind for arrays in hard for kind in arrays if kind not in without):
        able = [i for i, arrays in enumerate(hard) if kind in arrays]
        for chosen in [able, *([i] for i in able if len(able) > 1)]:
            yield kind, [hard[i][kind] if i in chosen else slot.ordinary(random) for i, slot in enumerate(inputs)]


def _largest(array):
    return float(np.abs(array[np.isfinite(array)].astype("f8")).max(initial=0))


def allowance(arrays, expected, sums):
    """An output is judged by its own scale. One that adds terms up may also lose what rounding does to those."""
    unit = 100 * ABSOLUTE if expected.dtype == np.float16 else ABSOLUTE
    if sums:
        return unit * np.prod([max(_largest(array), 1) for array in arrays])
    if expected.dtype == np.float16:  # the frameworks round each step to it
        return unit
    return unit * min(_largest(expected), 1) + np.finfo("f4").tiny


def _first_difference(run, answers, compare):
    for kind, feeds, expected in answers:
        for number, (ours, theirs) in enumerate(zip(run(feeds), expected, strict=True)):
            if text := compare(list(feeds.values()), np.asarray(ours), theirs):
                return f"output {number} on {kind} values: {text}"
    return None


def close_enough(sums):
    return lambda arrays, ours, theirs: difference(ours, theirs, allowance(arrays, theirs, sums))


def _answers(reference, names, inputs, without):
    for kind, arrays in trials(inputs, without):
        feeds = dict(zip(names, arrays, strict=True))
        try:
            yield kind, feeds, reference(feeds)
        except Exception:  # the framework refuses these values, with an error of its own kind
            continue


def judge_file(path: Path, options, inputs, without, compare) -> Outcome:
    """Runs the converted graph in ONNX Runtime. Where that differs or cannot run it, the compiled artifact decides.

    NEO_SWEEP_COMPILED=1 has every case compiled, and verified as a job would be.
    """
    load_tvm()
    from compiler.importer.source_model import import_source

    always_compile = bool(os.environ.get("NEO_SWEEP_COMPILED"))
    job = Job.create(path, verify=always_compile, **options)
    try:
        _, source = pipeline.load(job, path.parent, lambda *progress: None)
        reference = source.open_reference()
        answers = list(_answers(reference.run, [spec.name for spec in source.inputs], inputs, without))
        if not answers:
            return Outcome("left out", "the framework cannot run it")
        if not always_compile:
            import_source(source)
            if _agrees_in_onnx_runtime(source.graph, answers, compare):
                return Outcome("right")
        pipeline.compile_job(job, path.parent, lambda *progress: None)
    except (UnsupportedOperatorError, UnsupportedAttributeError) as error:
        return Outcome("refused", str(error))
    except CompileError as error:
        return Outcome("wrong", f"it fails, and is not refused by name: {error}")
    with Model(path.parent / "artifact", threads=1) as model:
        try:
            text = _first_difference(model.run, answers, compare)
        except RuntimeError as error:
            text = f"the artifact fails: {error}"
    return Outcome("wrong", text) if text else Outcome("right", "compiled")


def _agrees_in_onnx_runtime(graph, answers, compare):
    try:
        return not _first_difference(open_converted_reference(graph, "the sweep").run, answers, compare)
    except Exception:  # ONNX Runtime's errors share no base class
        return False
