"""Every operator of PyTorch's OpInfo database, traced and exported, through the loader and beside PyTorch.

    PYTHONPATH=tests/helpers:tests/long python -m sweeps.pytorch_operators [PATTERN ...] [--resume FILE]

A case is one operator, type and kind of file. An exported case is compiled. For a traced one, ONNX Runtime runs the
converted graph. Where it cannot, or disagrees with PyTorch, the compiled artifact decides, since ONNX Runtime has
faults of its own. NEO_SWEEP_COMPILED=1 compiles every case.
"""

import gc
import logging
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch._export import utils as export_utils
from torch.export import exported_program
from torch.testing._internal.common_methods_invocations import op_db

from compiler.errors import CompileError, InputError, first_line
from compiler.importer.tvm_startup import load_tvm
from compiler.loaders.base import read_source
from compiler.loaders.pytorch.loader import PyTorchModelLoader
from compiler.loaders.source import LoadSettings
from compiler.onnx_tools.session import open_session
from compiler.runtime import ModelError
from graphs import compile_file
from sweeps.hard_values import ABSOLUTE, difference
from sweeps.ledger import Outcome, known_refusals, run_sweep
from sweeps.pytorch_samples import Calls, is_elementwise, samples_of
from sweeps.pytorch_undefined import UNINITIALISED, orders_ties_freely

KNOWN_REFUSALS = known_refusals(Path(__file__).with_name("pytorch_refusals.txt"))
CASES = {
    f"{op.full_name} {dtype} {form}": (op, getattr(torch, dtype), form)
    for op in op_db
    for dtype in ("float32", "int64", "bool")
    for form in ("traced", "exported")
    if getattr(torch, dtype) in op.supported_dtypes("cpu") and not re.search(UNINITIALISED, op.name)
}
_ALWAYS_COMPILE = bool(os.environ.get("NEO_SWEEP_COMPILED"))
_EXACT_KINDS = ("zeros", "ties")  # nudging these would excuse the very faults that they look for
_UNSUPPORTED = re.compile(r"operators that are not supported: (?!aten\.[\w.]+, )|draws random")  # for any arguments
_SPARE = np.zeros(1, np.float32)
_SECONDS, _BYTES = 600, 10 << 30  # a hard integer may be a count or a size


class _BrokenFileError(Exception):
    """PyTorch cannot run the file that it saved."""


def _inputs(samples, kind):
    return [_SPARE, *(x for sample in samples for x in sample.trials.get(kind, sample.trials["sample"]))]


def _save(samples, form, folder):
    module = Calls(samples).eval()
    tensors = tuple(torch.from_numpy(x.copy()) for x in _inputs(samples, "sample"))
    path = Path(folder, "model.pt")
    if form == "traced":
        torch.jit.trace(module, tensors, check_trace=False).save(path)
        torch.jit.load(path)(*(x.clone() for x in tensors))
    else:
        with path.open("wb") as file:
            torch.export.save(torch.export.export(module, tensors), file)
    return path


def _rounding(reference, feeds, expected):
    """How far each of PyTorch's outputs moves when its inputs change in their last bits."""
    generator = np.random.default_rng(0)
    moves = [np.zeros(y.shape) for y in expected]
    for _ in range(6):
        nudged = {
            name: np.asarray(x * (1 + 2.0**-22 * generator.uniform(-1, 1, x.shape)), x.dtype)
            if x.dtype.kind == "f"
            else x
            for name, x in feeds.items()
        }
        try:
            results = reference(nudged)
        except Exception:  # such as a probability that is now over 1
            continue
        for i, (y, other) in enumerate(zip(expected, results, strict=True)):
            if y.dtype.kind == "f" and y.shape == other.shape:
                moves[i] = np.fmax(moves[i], np.nan_to_num(np.abs(y.astype("f8") - other), posinf=0))
    return moves


def _allowance(op, expected):
    """A sum's error follows its largest terms, but one element's result is judged alone."""
    scale = float(np.abs(expected[np.isfinite(expected)].astype("f8")).max(initial=0))
    return ABSOLUTE * (min(max(scale, 1e-30), 1) if is_elementwise(op) else max(scale, 1))


def _has_ties(sample, kind):
    values = sample.trials.get(kind, sample.trials["sample"])[0]
    return np.unique(values).size < values.size


def _faults(samples, source, run):
    """Words for each kind of value on which `run` differs from PyTorch."""
    reference = source.open_reference().run
    owners = [sample for sample in samples for _ in range(sample.outputs)]
    for kind in dict.fromkeys(kind for sample in samples for kind in sample.trials):
        feeds = dict(zip((spec.name for spec in source.inputs), _inputs(samples, kind), strict=True))
        try:
            expected = reference(feeds)
        except Exception as error:  # a saved graph may refuse what the operator took
            if kind == "sample":
                raise _BrokenFileError(first_line(error)) from error
            continue
        try:
            outputs = run(feeds)
        except ModelError as error:
            yield f"{kind}: {error}"
            continue
        moves = None
        for i, (sample, ours, theirs) in enumerate(zip(owners, outputs, expected, strict=True)):
            if orders_ties_freely(sample) and (i % 2 or sample.outputs == 1) and _has_ties(sample, kind):
                continue
            allowance = _allowance(sample.op, theirs)
            fault = difference(ours, theirs, allowance)
            if fault and not kind.startswith(_EXACT_KINDS):
                moves = moves or _rounding(reference, feeds, expected)
                fault = difference(ours, theirs, allowance + 4 * moves[i])
            if fault:
                yield f"{kind}: {fault} of {sample}"
                break


def _runtime_agrees(samples, source):
    try:
        session = open_session(source.graph.SerializeToString())
        return not any(_faults(samples, source, lambda feeds: session.run(None, feeds)))
    except Exception:  # ONNX Runtime's errors share no base class
        return False


def _compiled_faults(samples, source, path):
    with mock.patch.object(PyTorchModelLoader, "_read", return_value=source):  # it has been converted already
        model, _ = compile_file(path, verify=False)
    with model:
        return list(_faults(samples, source, model.run))


def _judge_together(samples, form):
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = _save(samples, form, folder)
        except Exception as error:  # PyTorch raises every kind
            return Outcome("left out", first_line(error))
        examples = path.with_name("samples.npz")  # some operators take only special values
        np.savez(examples, *_inputs(samples, "sample"))
        try:
            source = read_source(PyTorchModelLoader([path]), LoadSettings(sample_inputs=examples))
            if form == "traced" and not _ALWAYS_COMPILE and _runtime_agrees(samples, source):
                return Outcome("right")
            faults = _compiled_faults(samples, source, path)
        except _BrokenFileError as error:
            return Outcome("left out", str(error))
        except InputError as error:
            return Outcome("left out" if "Framework cannot load" in error.message else "refused", error.message)
        except CompileError as error:
            faults = [str(error)]
    return Outcome("wrong", "; ".join(faults)) if faults else Outcome("right")


def _outcomes(samples, form):
    """Splits a model that fails, so that one sample's refusal cannot hide another's wrong answer."""
    whole = _judge_together(samples, form)
    if whole.verdict in ("right", "wrong") or len(samples) == 1:
        return [whole]
    alike = defaultdict(list)
    for sample in samples:
        alike[sample.kernels].append(sample)
    if len(alike) > 1:
        return [outcome for part in alike.values() for outcome in _outcomes(part, form)]
    if _UNSUPPORTED.search(whole.reason):
        return [whole]  # these samples all use the same operators
    return [_judge_together([sample], form) for sample in samples]


def _outcomes_of_refused(samples, form):
    """Where a refusal is expected, one sample shows it for all that use the same operators, and costs less."""
    first = _judge_together(samples[:1], form)
    rest = samples[1:]
    if _UNSUPPORTED.search(first.reason):
        rest = [sample for sample in rest if sample.kernels != samples[0].kernels]
    return [first, *(_outcomes(rest, form) if rest else [])]


def judge(name):
    """A case is wrong if any of its samples is, and otherwise refused if any is."""
    op, dtype, form = CASES[name]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), torch.no_grad():
        samples = samples_of(op, dtype)
        if not samples:
            return Outcome("left out", "no sample suits a model")
        outcomes = (_outcomes_of_refused if name in KNOWN_REFUSALS else _outcomes)(samples, form)
    return min(outcomes, key=lambda outcome: ("wrong", "refused", "right", "left out").index(outcome.verdict))


def _judge_within_limits(name):
    resource.setrlimit(resource.RLIMIT_AS, (_BYTES, _BYTES))
    signal.alarm(_SECONDS)
    for stream in (sys.stdout, sys.stderr):  # the exporters print each graph that they fail on
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    try:
        return judge(name)
    except Exception as error:  # a fault of ours must not end the sweep
        return Outcome("wrong", f"{type(error).__name__}: {first_line(error)}")


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _judge_apart(name):
    """PyTorch's kernels and exporters can crash."""
    try:
        return _worker().submit(_judge_within_limits, name).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        return Outcome("wrong", "the process died")


def _hasten_exports():
    """Each export lists all of PyTorch's operators and patches them for every device: most of a small one's time."""
    export_utils._collect_all_valid_cia_ops_for_namespace = cache(export_utils._collect_all_valid_cia_ops_for_namespace)
    for keys in (exported_program._AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE, exported_program._BACKEND_KEYS_TO_OVERRIDE):
        keys[:] = [key for key in keys if key.name.endswith(("CPU", "Meta"))]


def main():
    load_tvm()
    torch.set_num_threads(1)
    logging.disable()
    _hasten_exports()
    judge("abs float32 exported")  # so that a new worker has nothing left to import
    gc.freeze()
    gc.set_threshold(100_000)
    return run_sweep(CASES, _judge_apart, KNOWN_REFUSALS)


if __name__ == "__main__":
    sys.exit(main())
