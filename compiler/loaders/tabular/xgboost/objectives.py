"""For each objective and version: the margin that a base score stands for, and the prediction that a margin gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tabular.versions import Version
from compiler.loaders.tabular.xgboost.files import BoosterFile
from compiler.loaders.tabular.xgboost.forensics import starts_from_margin

_EPSILON = np.float32(1e-6)  # XGBoost's kRtEps


def _logit(score: np.ndarray) -> np.ndarray:
    return -np.log(1 / score - 1)


def _bounded_logit(score: np.ndarray) -> np.ndarray:
    return _logit(np.clip(score, _EPSILON, 1 - _EPSILON))


def _bounded_log(score: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(score, _EPSILON))


def _expectile_margins(score: np.ndarray) -> np.ndarray:
    gaps = np.maximum(np.diff(score) - _EPSILON, _EPSILON)
    return np.concatenate([score[:1], gaps + np.log(-np.expm1(-gaps))])


def _unchanged(o: OnnxWriter, margins: Wire) -> Wire:
    return margins


def _sigmoid(o: OnnxWriter, margins: Wire) -> Wire:
    return o.Sigmoid(margins)


def _exp(o: OnnxWriter, margins: Wire) -> Wire:
    return o.Exp(margins)


def _expm1(o: OnnxWriter, margins: Wire) -> Wire:
    y = o.Sub(o.Exp(o.cast(margins, "float64")), 1.0)
    lowest = np.nextafter(np.float32(-1), np.float32(0))
    return o.cast(o.Clip(y, float(lowest), float(np.finfo(np.float32).max)), "float32")


def _sorted(o: OnnxWriter, margins: Wire) -> Wire:
    count = margins.shape[1]
    return margins if count == 1 else o.TopK(margins, [count], axis=1, largest=0, outputs=2)[0]


def _expectiles(o: OnnxWriter, margins: Wire) -> Wire:
    """The first margin is an expectile. Each later one gives, through softplus, the step to the next."""
    wide = o.cast(margins, "float64")
    softplus = o.Add(o.Max(wide, 0.0), o.Log(o.Add(o.Exp(o.Neg(o.Abs(wide))), 1.0)))
    is_first = np.arange(margins.shape[1] or 0) == 0
    steps = o.Where(is_first, wide, o.Add(softplus, float(_EPSILON)))
    return o.cast(o.CumSum(steps, 1), "float32")


@dataclass(frozen=True)
class Link:
    to_margin: Callable[[np.ndarray], np.ndarray] = np.asarray
    to_prediction: Callable[[OnnxWriter, Wire], Wire] = _unchanged
    since: Version = ()


_PLAIN = "reg:linear reg:squarederror reg:squaredlogerror reg:pseudohubererror reg:absoluteerror reg:normal"
_LOGISTIC = "binary:logistic reg:logistic"

# For each objective, its meanings, oldest first.
_LINKS = {
    name: links
    for names, links in {
        f"{_PLAIN} rank:pairwise rank:ndcg rank:map": [Link()],
        _LOGISTIC: [Link(_logit, _sigmoid), Link(_bounded_logit, _sigmoid, since=(3, 2))],
        "binary:logitraw": [Link(_logit), Link(since=(1, 3, 1))],
        "binary:hinge": [Link(to_prediction=lambda o, y: o.cast(o.Greater(y, 0.0), "float32"))],
        "multi:softprob": [Link(to_prediction=lambda o, y: o.Softmax(y, axis=1))],
        "multi:softmax": [Link(to_prediction=lambda o, y: o.cast(o.ArgMax(y, axis=1), "float32"))],
        "reg:gamma survival:aft": [Link(np.log, _exp)],
        "count:poisson reg:tweedie survival:cox": [Link(np.log, _exp), Link(_bounded_log, _exp, since=(3, 5))],
        "reg:quantileerror": [Link(), Link(to_prediction=_sorted, since=(3, 4))],
        "reg:expectileerror": [Link(_expectile_margins, _expectiles)],
        "reg:squaredlog1perror": [Link(np.log1p, _expm1)],
    }.items()
    for name in names.split()
}


def link_of(objective: str, version: Version) -> Link:
    if objective not in _LINKS:
        raise InputError(f"the objective {objective!r} is not supported.")
    return [link for link in _LINKS[objective] if link.since <= version][-1]


def _logitraw_margins(file: BoosterFile) -> np.ndarray:
    """For a legacy file of 1.3, which has no patch number."""
    if not 0 < file.base_score[0] < 1:  # 1.3.0 refuses it
        return file.base_score
    readings = [file.base_score, _logit(file.base_score)]
    fitting = [m for m in readings if file.statistics and starts_from_margin(file.statistics[0], float(m[0]))]
    if len(fitting) != 1:
        raise InputError(
            "the base_score of binary:logitraw is a probability in XGBoost 1.3.0 and a margin from 1.3.1, and this "
            "file does not show which saved it. With that version, load it and save it as JSON."
        )
    return fitting[0]


def base_margins(file: BoosterFile, version: Version) -> np.ndarray:
    """What that version of XGBoost adds to the trees' or the weights' sums."""
    if version < (1, 0):  # these store the margin itself
        return np.array(file.base_score)
    with np.errstate(all="ignore"):
        if file.objective == "binary:logitraw" and version == (1, 3):
            margins = _logitraw_margins(file)
        else:
            margins = link_of(file.objective, version).to_margin(file.base_score)
    if file.weights is not None:  # gblinear gives every output the first
        return np.full_like(margins, margins[0])
    return np.array(margins)
