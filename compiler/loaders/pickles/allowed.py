"""The exact globals that a model file may name, and what each is read as."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.loaders.pickles.stored import Stored, placeholder


def qualified(modules: Mapping[str, str]) -> frozenset[str]:
    """From modules to their members, both separated by spaces."""
    return frozenset(f"{m}.{name}" for key, names in modules.items() for m in key.split() for name in names.split())


def _binary(kind: type) -> Any:
    """Never from a number, which would allocate that many bytes."""
    return lambda data=b"", _=None: kind(data.encode("latin-1") if isinstance(data, str) else memoryview(data))


def _plain(dtype: Any) -> np.dtype[Any]:
    if np.dtype(dtype).hasobject:  # its bytes would be taken for pointers
        raise ValueError("an array of objects is stored as raw bytes")
    return np.dtype(dtype)


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    array = np.frombuffer(data, _plain(dtype))
    return (array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)).copy()


def _instance(kind: Any, *_: Any) -> Any:
    return kind() if isinstance(kind, type) and issubclass(kind, Stored | dict) else None


def _index(kind: Any, parts: Mapping[str, Any]) -> Any:
    """A pandas Index, such as a ColumnTransformer's columns, as a list."""
    data = parts.get("data")
    held = data.state if isinstance(data, Stored) and isinstance(data.state, tuple) else [data]
    return next((part.tolist() for part in held if isinstance(part, np.ndarray)), _instance(kind))


class _Bunch(dict[str, Any]):
    def __setstate__(self, state: Any) -> None:
        pass


_CONTAINERS = (list, dict, tuple, set, frozenset, slice, range, int, float, bool, complex)
_NUMBERS = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool_ bool"
_NUMPY = {
    "multiarray._reconstruct": lambda *_: np.empty(0),
    "multiarray.scalar": lambda dtype, data: np.frombuffer(_binary(bytes)(data), _plain(dtype))[0],
    "numeric._frombuffer": _from_buffer,
}

# These build data, and are called.
BUILDERS: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in _CONTAINERS},
    **{f"numpy.{name}": getattr(np, name) for name in _NUMBERS.split()},
    **{f"numpy.{core}.{name}": builder for core in ("core", "_core") for name, builder in _NUMPY.items()},
    "builtins.bytearray": _binary(bytearray),
    "builtins.bytes": _binary(bytes),
    "_codecs.encode": _binary(bytes),
    "copyreg._reconstructor": _instance,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda _=None: defaultdict(),
    "numpy.dtype": np.dtype,
    "pandas.core.indexes.base._new_Index": _index,
    "sklearn.utils.Bunch": _Bunch,
    "sklearn.utils._bunch.Bunch": _Bunch,
}

ARRAY_WRAPPERS = qualified({"joblib.numpy_pickle sklearn.externals.joblib.numpy_pickle": "NumpyArrayWrapper"})

_METRICS = (
    "accuracy_score balanced_accuracy_score f1_score fbeta_score precision_score recall_score jaccard_score log_loss "
    "brier_score_loss matthews_corrcoef cohen_kappa_score"
)
_ERRORS = (
    "r2_score explained_variance_score max_error mean_absolute_error mean_squared_error root_mean_squared_error "
    "mean_squared_log_error root_mean_squared_log_error median_absolute_error mean_absolute_percentage_error "
    "mean_poisson_deviance mean_gamma_deviance"
)
_LOSSES = (
    "HalfSquaredError AbsoluteError PinballLoss HuberLoss HalfPoissonLoss HalfGammaLoss HalfTweedieLoss "
    "HalfTweedieLossIdentity HalfBinomialLoss HalfMultinomialLoss ExponentialLoss"
)
_COMPILED_LOSSES = " ".join(f"Cy{name} __pyx_unpickle_Cy{name}" for name in _LOSSES.split())
_SGD_LOSSES = "Hinge SquaredHinge Log ModifiedHuber SquaredLoss Huber EpsilonInsensitive SquaredEpsilonInsensitive"
_DISTRIBUTIONS = "uniform_gen norm_gen expon_gen reciprocal_gen loguniform_gen beta_gen gamma_gen lognorm_gen"
_DISTANCES = " ".join(
    f"{name}Distance{bits}"
    for name in ("Euclidean", "Manhattan", "Chebyshev", "Minkowski")
    for bits in ("", "32", "64")
)

# The functions of one element that a FunctionTransformer may hold, and where each is found.
_NUMPY_FUNCTIONS = (
    "absolute arcsinh arctan cbrt ceil cos cosh exp exp2 expm1 fabs floor log log10 log1p log2 negative positive rint "
    "sign sin sinh sqrt square tan tanh"
)
FUNCTIONS = {
    **dict.fromkeys(
        qualified({"numpy numpy.core._multiarray_umath numpy._core._multiarray_umath": _NUMPY_FUNCTIONS}), "numpy"
    ),
    **dict.fromkeys(
        qualified({"scipy.special scipy.special._ufuncs scipy.special._special_ufuncs": "exp10 expit logit"}),
        "scipy.special",
    ),
}
_SCORES = qualified(
    {
        "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
        "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    }
)


def function_name(function: Any) -> str | None:
    kind = getattr(function, "kind", "")
    return kind.rpartition(".")[2] if kind in FUNCTIONS else None


# The parts of estimators that predicting needs. They are built for the reference only.
PARTS = frozenset(FUNCTIONS) | qualified(
    {
        "scipy._lib.array_api_compat.numpy._aliases scipy._external.array_api_compat.numpy._aliases": "asarray",
        "scipy.interpolate._bsplines": "BSpline _BSpline",
        "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
        "sklearn.metrics._dist_metrics sklearn.neighbors._dist_metrics": f"newObj {_DISTANCES}",
        "sklearn.metrics._scorer sklearn.model_selection._classification_threshold": "_CurveScorer",
        "sklearn.neighbors._ball_tree": "newObj BallTree",
        "sklearn.neighbors._kd_tree": "newObj KDTree",
        "scipy.sparse.csr scipy.sparse._csr": "csr_matrix csr_array",
        "sklearn._loss.link": "IdentityLink LogLink LogitLink HalfLogitLink MultinomialLogit Interval",
        "sklearn._loss.loss": _LOSSES,
        "sklearn.compose._column_transformer": "_RemainderColsList",
        "sklearn.ensemble._hist_gradient_boosting.binning": "_BinMapper",
        "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
        "sklearn.preprocessing._label sklearn.preprocessing.label": "LabelBinarizer LabelEncoder",
        "sklearn.tree._tree": "Tree",
        "xgboost.core": "Booster",
        "lightgbm.basic": "Booster",
    }
)

# What training leaves behind. These are never imported.
LEFTOVERS = _SCORES | qualified(
    {
        "builtins": "object getattr str",
        "functools": "partial",
        "joblib.memory": "Memory",
        "numpy": "ndarray number object_ matrix",
        "numpy.ma.core numpy.ma": "_mareconstruct MaskedArray",
        "numpy.random": "__RandomState_ctor",
        "numpy.random._pickle": "__randomstate_ctor __generator_ctor __bit_generator_ctor",
        "numpy.random._mt19937": "MT19937",
        "numpy.random._pcg64": "PCG64",
        "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
        "pandas pandas.core.indexes.base": "Index",
        "pandas pandas.core.indexes.range": "RangeIndex",
        "pandas pandas.core.arrays.string_": "StringDtype",
        "pandas.arrays pandas.core.arrays.string_": "StringArray",
        "pandas.arrays pandas.core.arrays.string_arrow": "ArrowStringArray",
        "pandas pandas._libs.missing": "NA",
        "pandas._libs.internals": "BlockValuesRefs",
        "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
        "pyarrow.lib": "_restore_array py_buffer type_for_alias",
        "scipy.stats._continuous_distns": _DISTRIBUTIONS,
        "scipy.stats._discrete_distns": "randint_gen",
        "scipy.stats._distn_infrastructure": "rv_frozen rv_continuous_frozen rv_discrete_frozen",
        "sklearn._loss._loss _loss": _COMPILED_LOSSES,
        "sklearn._loss.glm_distribution": "TweedieDistribution PoissonDistribution GammaDistribution "
        "NormalDistribution DistributionBoundary",
        "sklearn.compose._column_transformer": "make_column_selector",
        "sklearn.ensemble._gb_losses": "LeastSquaresError LeastAbsoluteError HuberLossFunction QuantileLossFunction "
        "BinomialDeviance MultinomialDeviance ExponentialLoss",
        "sklearn.ensemble._hist_gradient_boosting.loss": "LeastSquares LeastAbsoluteDeviation Poisson "
        "BinaryCrossEntropy CategoricalCrossEntropy",
        "sklearn.linear_model._glm.link": "IdentityLink LogLink",
        "sklearn.linear_model._sgd_fast": _SGD_LOSSES,
        "sklearn.metrics._classification": _METRICS,
        "sklearn.metrics._ranking": "roc_auc_score average_precision_score top_k_accuracy_score",
        "sklearn.metrics._regression": _ERRORS,
        "sklearn.metrics._scorer": "_passthrough_scorer _PassthroughScorer _Scorer _PredictScorer _ProbaScorer "
        "_ThresholdScorer _MultimetricScorer",
        "sklearn.model_selection._search_successive_halving": "_refit_callable _SubsampleMetaSplitter",
        "sklearn.model_selection._split": "KFold StratifiedKFold GroupKFold StratifiedGroupKFold RepeatedKFold "
        "RepeatedStratifiedKFold ShuffleSplit StratifiedShuffleSplit GroupShuffleSplit TimeSeriesSplit LeaveOneOut "
        "LeaveOneGroupOut PredefinedSplit _CVIterableWrapper",
        "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
        "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
        "sklearn.utils.validation": "check_array",
        "xgboost.callback": "EarlyStopping EvaluationMonitor",
        "xgboost.compat": "XGBoostLabelEncoder",
    }
)

_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Globals:
    """Resolves a file's globals. One that is not listed becomes a placeholder too, and is noted."""

    def __init__(self, estimators: frozenset[str]) -> None:
        self._known = estimators | PARTS | LEFTOVERS | ARRAY_WRAPPERS
        self.unlisted: dict[str, None] = {}

    def find(self, module: str, name: str) -> Any:
        kind = f"{_PYTHON_2.get(module, module)}.{name}"
        if builder := BUILDERS.get(kind):
            # A file can set attributes on what it is given, so it never gets a function that is shared.
            return builder if isinstance(builder, type) else lambda *arguments: builder(*arguments)
        if kind == "numpy.core._ufunc_reconstruct":  # before numpy 1.20, a function is stored as a call to this
            return lambda inner_module, inner_name: self.find(inner_module, inner_name)
        if kind not in self._known:
            self.unlisted[kind] = None
        return placeholder(kind)
