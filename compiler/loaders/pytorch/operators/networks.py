"""Attention, activations, normalisation and losses."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from compiler.errors import InputError
from compiler.loaders.pytorch.operators.arguments import Conversion, any_over, on_floats, read_dtype, refusal, sum_over
from compiler.loaders.pytorch.operators.functions import log1p
from compiler.loaders.pytorch.terms import Term, Writer

_NO_REDUCTION, _MEAN = 0, 1
_NEAREST, _REFLECTION = 1, 2


def _hidden_rows(o: Writer, scores: Term, axis: int) -> Term:
    return ~any_over(o, ~scores.equals(-math.inf), [axis], keep=True)


def _causal_mask(o: Writer, query: Term, key: Term) -> Term:
    rows, columns = (o.Range(o.constant(0, torch.int64), x.extent(-2), 1) for x in (query, key))
    return columns <= o.Unsqueeze(rows, [1])


def _repeat_heads(o: Writer, x: Term, query: Term) -> Term:
    """Each head of keys or values serves a group of the query's heads."""
    heads = query.extent(-3)
    return o.Gather(x, o.Range(o.constant(0, torch.int64), heads, 1) / (heads / x.extent(-3)), axis=-3)


def attention(
    o: Writer,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None,
    dropout: float,
    causal: bool,
    scale: Any = None,
    grouped: bool = False,
) -> Term:
    """A query whose every key is hidden gives zeros.

    Such rows are found in the mask and cleared in the result, so that the two products and the softmax between them
    remain the chain that the compiler fuses.
    """
    if dropout:
        raise InputError("The model's attention has dropout, which makes every result random. Call model.eval() first.")
    order = [*range(key.rank - 2), key.rank - 1, key.rank - 2]
    if grouped:
        key, value = (_repeat_heads(o, x, query) for x in (key, value))
    dtype = query.dtype
    scale = 1 / o.Sqrt(query.extent(-1).to(dtype)) if scale is None else o.term(scale, dtype)
    if dtype == torch.float16:  # the product could overflow
        scores = o.MatMul(query * scale, o.Transpose(key, perm=order))
    else:
        scores = o.MatMul(query, o.Transpose(key, perm=order)) * scale
    zero = o.constant(0, dtype)
    bias = o.Where(_causal_mask(o, query, key), zero, -math.inf) if causal else None
    if mask is None:
        return o.MatMul(o.Softmax(scores if bias is None else scores + bias, axis=-1), value)
    given = o.Where(mask, zero, -math.inf) if mask.dtype == torch.bool else mask.to(dtype)
    bias = given if bias is None else bias + given
    hidden = _hidden_rows(o, bias, -1)
    weights = o.Softmax(scores + o.Where(hidden, 0, bias), axis=-1)
    return o.Where(hidden, 0, o.MatMul(weights, value))


def _cpu_attention(o: Writer, query: Term, key: Term, value: Term, *settings: Any) -> list[Term]:
    """The form that retracing records. Only training reads its second result."""
    dropout, causal, mask, scale = settings
    grouped = query.shape[1] != key.shape[1]
    result = attention(o, query, key, value, mask, dropout, causal, scale, grouped)
    return [result, sum_over(o, query, [-1])]


def _softmax(kind: str, o: Writer, x: Term, axis: int, dtype: Any = None) -> Term:
    x = x.to(read_dtype(dtype))
    if x.known_shape == ():
        return o.Squeeze(o.node(kind, o.Unsqueeze(x, [0]), axis=0), [0])
    return o.node(kind, x, axis=axis)


def _safe_softmax(o: Writer, x: Term, axis: int, dtype: Any = None) -> Term:
    hidden = _hidden_rows(o, x, axis) if x.rank else x.equals(-math.inf)
    return o.Where(hidden, 0, _softmax("Softmax", o, x, axis, dtype))


def _batch_norm(o: Writer, x: Term, scale: Term | None, shift: Term | None, *rest: Any) -> list[Term]:
    """Outside training, the two statistics that it saves are empty."""
    mean, variance, _, epsilon = rest
    scale = scale or o.Expand(o.constant(1, mean.dtype), o.Shape(mean))
    shift = shift or o.Expand(o.constant(0, mean.dtype), o.Shape(mean))
    empty = o.constant([], mean.dtype)
    return [o.BatchNormalization(x, scale, shift, mean, variance, epsilon=float(epsilon)), empty, empty]


def _softplus(o: Writer, x: Term, beta: Any, threshold: Any) -> Term:
    beta = o.term(beta, x.dtype)
    return o.Where(x * beta > o.term(threshold, x.dtype), x, o.Softplus(x * beta) / beta)


def _hard_shrink(o: Writer, x: Term, limit: Term) -> Term:
    """NaN stays NaN."""
    return o.Where(abs(x) <= limit, 0, x)


def _soft_shrink(o: Writer, x: Term, limit: Term) -> Term:
    return o.Where(abs(x) <= limit, 0, o.Where(x > 0, x - limit, x + limit))


def _log_sigmoid(o: Writer, x: Term) -> Term:
    return -o.Softplus(-x)


def _reduced(o: Writer, loss: Term, reduction: int, count: Term | None = None) -> Term:
    if reduction == _NO_REDUCTION:
        return loss
    total = sum_over(o, loss)
    return total / (count or o.Size(loss)).to(loss.dtype) if reduction == _MEAN else total


def _binary_cross_entropy(o: Writer, x: Term, target: Term, weight: Term | None, reduction: int) -> Term:
    loss = (target - 1) * o.Max(log1p(o, -x), -100) - target * o.Max(o.Log(x), -100)
    return _reduced(o, loss * weight if weight else loss, reduction)


def _binary_cross_entropy_with_logits(
    o: Writer, x: Term, target: Term, weight: Term | None, positive_weight: Term | None, reduction: int
) -> Term:
    target = target.to(x.dtype)
    softened = o.Softplus(-x)
    loss = (1 - target) * x + (softened * ((positive_weight - 1) * target + 1) if positive_weight else softened)
    return _reduced(o, loss * weight if weight else loss, reduction)


def _along_classes(o: Writer, weight: Term, rank: int) -> Term:
    return o.Reshape(weight, [-1, *[1] * (rank - 2)])


def _class_losses(
    o: Writer, logs: Term, rank: int, target: Term, weight: Term | None, ignored: int
) -> tuple[Term, Term, Term]:
    """For each target: its loss, its weight, and whether it counts."""
    axis = min(rank - 1, 1)
    target = target.to(torch.int64) if rank > 1 else o.Reshape(target.to(torch.int64), [])
    counts = ~target.equals(ignored)
    classes = o.Where(counts, target, 0)
    picked = o.Squeeze(o.GatherElements(logs, o.Unsqueeze(classes, [axis]), axis=axis), [axis])
    shares = o.Where(counts, o.Gather(weight, classes), 0) if weight else counts.to(logs.dtype)
    return o.Where(counts, -picked * shares, 0), shares, counts


def _nll_loss(o: Writer, logs: Term, target: Term, weight: Term | None, reduction: int, ignored: int) -> Term:
    loss, shares, _ = _class_losses(o, logs, logs.rank, target, weight, ignored)
    return _reduced(o, loss, reduction, sum_over(o, shares))


def _cross_entropy(
    o: Writer, x: Term, target: Term, weight: Term | None, reduction: int, ignored: int, smoothing: float = 0.0
) -> Term:
    axis = min(x.rank - 1, 1)
    logs = o.LogSoftmax(x, axis=axis)
    weighted = logs * _along_classes(o, weight, x.rank) if weight else logs
    spread = smoothing / x.extent(axis).to(x.dtype)
    if target.is_float:
        return _reduced(o, -sum_over(o, weighted * (target.to(x.dtype) * (1 - smoothing) + spread), [axis]), reduction)
    loss, shares, counts = _class_losses(o, logs, x.rank, target, weight, ignored)
    if smoothing:
        loss = loss * (1 - smoothing) - o.Where(counts, sum_over(o, weighted, [axis]), 0) * spread
    return _reduced(o, loss, reduction, sum_over(o, shares))


def _multi_margin_loss(
    o: Writer, x: Term, target: Term, order: Any, margin: Any, weight: Term | None, reduction: int
) -> Term:
    """A shortfall of NaN adds nothing."""
    scores = o.Flatten(x, axis=max(x.rank - 1, 0))
    classes = o.Reshape(target, [-1, 1])
    shortfall = o.term(margin, x.dtype) - o.GatherElements(scores, classes, axis=1) + scores
    is_other = ~o.Range(o.constant(0, torch.int64), scores.extent(1), 1).equals(classes)
    cost = shortfall if order == 1 else shortfall * shortfall
    cost = cost * o.Gather(o.Reshape(weight, [-1]), classes) if weight else cost
    loss = o.ReduceMean(o.Where(is_other & (shortfall > 0), cost, 0), [1], keepdims=0)
    return _reduced(o, loss if target.rank else o.Reshape(loss, []), reduction)


def _kl_divergence(o: Writer, x: Term, target: Term, reduction: int, log_target: bool) -> Term:
    if log_target:
        return _reduced(o, o.Exp(target) * (target - x), reduction)
    return _reduced(o, o.Where(target.equals(0), 0, target * o.Log(target)) - target * x, reduction)


def _grid_sample(o: Writer, x: Term, grid: Term, mode: Any, padding: Any, corners: Any) -> Any:
    """PyTorch rounds after reflecting, and ONNX before."""
    if (mode, padding) == (_NEAREST, _REFLECTION):
        raise refusal("grid_sampler", ", in nearest mode with reflection")
    return NotImplemented


CONVERSIONS: dict[str, Conversion] = {
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "kl_div": _kl_divergence,
    "scaled_dot_product_attention": attention,
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_attention,
    "softmax": partial(_softmax, "Softmax"),
    "log_softmax": partial(_softmax, "LogSoftmax"),
    "_safe_softmax": _safe_softmax,
    "softplus": _softplus,
    "hardshrink": on_floats(_hard_shrink),
    "softshrink": on_floats(_soft_shrink),
    "log_sigmoid": on_floats(_log_sigmoid),
    "log_sigmoid_forward": lambda o, x: [_log_sigmoid(o, x), x],  # only training reads the second
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "multi_margin_loss": _multi_margin_loss,
    "cross_entropy_loss": _cross_entropy,
    **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _nll_loss),
}
PROGRAM_CONVERSIONS: dict[str, Conversion] = {"_native_batch_norm_legit_no_training": _batch_norm}
