"""OpInfo's samples of an operator, as a module to save and as inputs to try on it."""

import os
import random
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from sweeps.hard_values import hard_arrays
from sweeps.pytorch_undefined import has_meaning

# Samples of one operator, chosen by a fixed seed. Its other types repeat the same arguments, and get a quarter as many.
MOST_SAMPLES = int(os.environ.get("NEO_SWEEP_SAMPLES", 12))
_MOST_ELEMENTS = 4000


def is_elementwise(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)


@dataclass
class Sample:
    """One call of an operator. Its tensors become a model's inputs, and its other arguments constants."""

    op: object
    leaves: list
    structure: pytree.TreeSpec
    outputs: int = 0
    kernels: frozenset = frozenset()  # the ATen operators that it runs
    trials: dict[str, list[np.ndarray]] = field(default_factory=dict)  # inputs that PyTorch takes, by kind of value

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self.structure)
        return [leaf for leaf in pytree.tree_leaves(self.op(*arguments, **keywords)) if leaf is not None]

    def __str__(self):
        leaves = [f"{x.numpy().dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return str(pytree.tree_unflatten(leaves, self.structure))


class Calls(torch.nn.Module):
    """Several samples in one model, since an export costs far more than an operator does."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, spare, *tensors):
        """`spare` gives the model an input where its operator takes none."""
        remaining = iter(tensors)
        return tuple(y for sample in self.samples for y in sample([next(remaining) for _ in sample.tensors]))


class _KernelLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = set()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.kernels.add(kernel)
        return kernel(*args, **kwargs or {})


def _hard_inputs(arrays):
    """Hard values in each tensor alone, and in all the tensors of one type together."""
    generator = np.random.default_rng(0)
    hard = [dict(hard_arrays(x.shape, x.dtype, generator)) for x in arrays]
    groups = [[i] for i in range(min(len(arrays), 4))]
    alike = [i for i, x in enumerate(arrays) if x.dtype == arrays[0].dtype]
    for group in groups + [alike] * (len(alike) > 1):
        for kind in hard[group[0]]:
            place = group[0] if len(group) == 1 else "all"
            yield f"{kind} in {place}", [hard[i][kind] if i in group else x for i, x in enumerate(arrays)]
    for i in groups[1:]:
        if arrays[i[0]].ndim and arrays[i[0]].dtype.kind in "bf":
            hiding = arrays[i[0]].copy()
            hiding[..., :1] = hiding[:1] = False if hiding.dtype == bool else -np.inf
            yield f"hidden row in {i[0]}", [hiding if j in i else x for j, x in enumerate(arrays)]


def _is_plain(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.numel() <= _MOST_ELEMENTS


def _results(sample, arrays):
    """None where PyTorch refuses the inputs."""
    try:
        return sample([torch.from_numpy(x.copy()) for x in arrays])
    except Exception:  # operators raise every kind
        return None


def _as_sample(op, given):
    """None for what a model cannot hold: inputs that are empty, sparse or complex, and results that are not tensors."""
    sample = Sample(op, *pytree.tree_flatten(((given.input, *given.args), given.kwargs)))
    if not all(_is_plain(x) and x.numel() and not x.is_complex() and x.dtype != torch.bfloat16 for x in sample.tensors):
        return None
    arrays = [x.detach().numpy().copy() for x in sample.tensors]
    with _KernelLog() as log:
        results = _results(sample, arrays)
    if not results or not all(map(_is_plain, results)):
        return None
    sample.outputs = len(results)
    sample.kernels = frozenset(log.kernels)
    sample.trials["sample"] = arrays
    return sample


def _variety(sample):
    """Samples of an element-wise operator that differ only in their sizes are the same to an exporter."""
    if not is_elementwise(sample.op):
        return str(sample)
    return str([(x.dtype, x.dim() > 0) if isinstance(x, torch.Tensor) else x for x in sample.leaves])


def samples_of(op, dtype):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    candidates = list(op.sample_inputs_func(op, "cpu", dtype, False))
    random.Random(0).shuffle(candidates)
    if is_elementwise(op):  # the largest have room for every pair of hard values
        candidates.sort(key=lambda given: -given.input.numel())
    is_repeat = dtype != torch.float32 and torch.float32 in op.supported_dtypes("cpu")
    most = MOST_SAMPLES // 4 if is_repeat else MOST_SAMPLES
    chosen = {}
    for sample in filter(None, (_as_sample(op, given) for given in candidates)):
        chosen.setdefault(_variety(sample), sample)
        if len(chosen) == most:
            break
    for sample in chosen.values():
        for kind, arrays in _hard_inputs(sample.trials["sample"]):
            results = has_meaning(sample, kind) and _results(sample, arrays)
            if results and len(results) == sample.outputs and all(map(_is_plain, results)):
                sample.trials[kind] = arrays
    return list(chosen.values())
