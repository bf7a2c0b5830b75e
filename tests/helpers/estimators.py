"""Small fitted scikit-learn models, for any version from 0.22 on: `recorded/tabular_cases.py` runs this in each.

Training values lie on a grid, and test rows on one twice as fine, so that many fall exactly on a tree's threshold.
"""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import sklearn
from sklearn import (
    calibration,
    cluster,
    compose,
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    dummy,
    feature_selection,
    impute,
    kernel_ridge,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    svm,
    tree,
)
from sklearn import linear_model as lm
from sklearn import model_selection as ms
from sklearn import preprocessing as pre
from sklearn.pipeline import make_pipeline as pipe
from sklearn.pipeline import make_union

VERSION = tuple(map(int, re.findall(r"\d+", sklearn.__version__)[:2]))
with suppress(ImportError), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from sklearn.experimental import enable_halving_search_cv, enable_hist_gradient_boosting  # noqa: F401
if VERSION < (0, 24):
    from sklearn.experimental import enable_hist_gradient_boosting  # noqa: F401
from sklearn import ensemble as en  # noqa: E402

NAMES = ["age", "height", "score", "kind", "zone"]


def rows(count, seed, traits=(), step=0.25):
    """Three measurements, then two categories."""
    random = np.random.RandomState(seed)
    x = np.round(random.randn(count, 5) * [1, 2, 3, 0, 0] / step) * step + [0, 10, -3, 0, 0]
    x[:, 3] = random.choice([0, 1, 2, 5], count, p=[0.5, 0.4, 0.05, 0.05])
    x[:, 4] = random.choice([1, 3, 4, 7] if seed and "unknown" in traits else [1, 3, 4], count)
    if "negative" in traits:
        x[::3] *= -1
    if "empty" in traits and not seed:
        x[:, 1] = np.nan
    if "nan" in traits:
        x[random.rand(count, 5) < [0.15, 0, 0.15, 0.1, 0]] = np.nan
    return x


def unseen_rows(traits=()):
    return rows(150, 1, traits, step=0.125).astype("f4")


def booster_rows(name=""):
    """With missing values, zeros, and category codes that are unknown, fractional or out of range."""
    x = unseen_rows(["nan", "unknown"])[:72]
    x[:24, 3] = np.resize([-1, -0.5, 0.5, 31, 32, 100, 2**24, 2.5], 24)
    x[16:40, 4] = np.resize([-3, -0.5, 3.5, 31, 32, 1000], 24)
    x[40:48, :3] *= np.eye(8, 3) == 0
    return np.nan_to_num(x) if "marked" in name else x  # a model with its own mark for missing values refuses NaN


def targets(x, traits):
    x = np.nan_to_num(x)
    y = x[:, 0] + 0.4 * (x[:, 1] - 10) + (x[:, 3] == 1) - (x[:, 4] == 3) + np.random.RandomState(2).randn(len(x)) / 2
    choices = {
        "two": (y > 0) * 1,
        "three": np.digitize(y, [-0.6, 0.6]) * 5 - 1,
        "text": np.array(["low", "<mid>", "high", "très"])[np.digitize(y, [-1, 0, 1])],
        "rare": np.where(np.arange(len(y)) == 7, 2, y > 0),
        "positive": np.exp(y / 2),
        "pair": np.stack([y, x[:, 2]], 1),
        "flags": np.stack([y > 0, x[:, 2] > -3], 1) * 1,
    }
    return next((choices[name] for name in traits if name in choices), y)


def _onehot(**settings):
    return pre.OneHotEncoder(**{"sparse_output" if VERSION >= (1, 2) else "sparse": False}, **settings)


def _columns(encoder, measured=(0, 1, 2), coded=(3, 4), **settings):
    numbers = pipe(impute.SimpleImputer(), pre.StandardScaler())
    measured = list(measured) if isinstance(measured, tuple) else measured
    return compose.ColumnTransformer([("numbers", numbers, measured), ("codes", encoder, list(coded))], **settings)


def _few(kind, **settings):
    return kind(**{"max_iter" if "Hist" in kind.__name__ else "n_estimators": 4}, **settings)


def _mlp(kind, **settings):
    return pipe(pre.StandardScaler(), kind(hidden_layer_sizes=(6, 4), max_iter=30, learning_rate_init=0.03, **settings))


def _random_search():
    from scipy import stats

    return ms.RandomizedSearchCV(lm.Ridge(), {"alpha": stats.uniform(0.1, 10)}, n_iter=2, cv=2, scoring="r2")


Hist, HistClassifier = en.HistGradientBoostingRegressor, en.HistGradientBoostingClassifier
_ENCODE = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
_LOG = "log_loss" if VERSION >= (1, 1) else "log"

# A name's later words are its traits. A version is the first that has the feature, or with a minus, the first without.
MODELS = {
    "tree text": tree.DecisionTreeClassifier,
    "tree pair": tree.DecisionTreeRegressor,
    "tree two nan 1.3": tree.DecisionTreeClassifier,
    "forest three": lambda: _few(en.RandomForestClassifier, min_samples_leaf=3, class_weight="balanced"),
    "forest nan 1.4": lambda: _few(en.RandomForestRegressor),
    "forest-monotonic two 1.4": lambda: _few(en.RandomForestClassifier, monotonic_cst=[1, 0, -1, 0, 0]),
    "tree-categories two nan unknown 1.10": lambda: tree.DecisionTreeClassifier(categorical_features=[3, 4]),
    "forest-categories nan unknown 1.10": lambda: _few(en.RandomForestRegressor, categorical_features=[4, 0]),
    "extra-categories three nan unknown 1.10": lambda: _few(en.ExtraTreesClassifier, categorical_features=[0, 3]),
    "extra nan 1.6": lambda: _few(en.ExtraTreesRegressor, max_depth=5),
    "extra two": lambda: _few(en.ExtraTreesClassifier),
    "boosting": lambda: _few(en.GradientBoostingRegressor, loss="huber"),
    "boosting-zero": lambda: _few(en.GradientBoostingRegressor, init="zero", loss="quantile"),
    "boosting two": lambda: _few(en.GradientBoostingClassifier),
    "boosting-exponential two": lambda: _few(en.GradientBoostingClassifier, loss="exponential"),
    "boosting text": lambda: _few(en.GradientBoostingClassifier, max_depth=2),
    "boosting-prior rare": lambda: _few(en.GradientBoostingClassifier, learning_rate=1, max_depth=2),
    "histogram nan": lambda: _few(Hist, min_samples_leaf=5),
    "histogram-gamma positive 1.3": lambda: _few(Hist, loss="gamma", min_samples_leaf=5),
    "histogram positive nan 0.23": lambda: _few(Hist, loss="poisson", min_samples_leaf=5),
    "histogram two": lambda: _few(HistClassifier, min_samples_leaf=5),
    "histogram three nan unknown 0.24": lambda: _few(HistClassifier, min_samples_leaf=2, categorical_features=[3, 4]),
    "isolation": lambda: _few(en.IsolationForest, contamination=0.2),
    "isolation nan 1.6": lambda: _few(en.IsolationForest, contamination=0.2),
    "isolation-subset": lambda: _few(en.IsolationForest, max_features=3),
    "linear pair": lm.LinearRegression,
    "ridge-cv": lm.RidgeCV,
    "lasso": lambda: lm.Lasso(0.05),
    "bayesian": lm.BayesianRidge,
    "linear-normalized -1.2": lambda: lm.Ridge(normalize=True),
    "poisson positive 0.23": lambda: lm.PoissonRegressor(),
    "gamma positive 0.23": lambda: lm.GammaRegressor(),
    "tweedie positive 0.23": lambda: lm.TweedieRegressor(power=1.5),
    "tweedie-normal 0.23": lambda: lm.TweedieRegressor(power=0),
    "logistic text": lm.LogisticRegression,
    "logistic two float32": lm.LogisticRegression,
    "logistic-ovr three -1.8": lambda: lm.LogisticRegression(multi_class="ovr"),
    "logistic-multinomial two -1.8": lambda: lm.LogisticRegression(multi_class="multinomial"),
    "logistic-liblinear three -1.8": lambda: lm.LogisticRegression(solver="liblinear"),
    "logistic-cholesky three 1.2": lambda: lm.LogisticRegression(solver="newton-cholesky"),
    "logistic-cholesky two 1.2": lambda: lm.LogisticRegression(solver="newton-cholesky"),
    "logistic-cv-cholesky three 1.2": lambda: lm.LogisticRegressionCV(Cs=2, cv=2, solver="newton-cholesky"),
    "logistic-cv-liblinear three -1.8": lambda: lm.LogisticRegressionCV(Cs=2, cv=2, solver="liblinear"),
    "logistic-cv three": lambda: lm.LogisticRegressionCV(Cs=2, cv=2),
    "ridge three": lm.RidgeClassifier,
    "sgd-log three": lambda: pipe(pre.StandardScaler(), lm.SGDClassifier(loss=_LOG, alpha=0.1)),
    "sgd-huber three": lambda: pipe(pre.StandardScaler(), lm.SGDClassifier(loss="modified_huber", alpha=0.1)),
    "linear-svc two": svm.LinearSVC,
    "svc text": lambda: svm.SVC(probability=True),
    "svc two": lambda: svm.SVC(probability=True, kernel="linear"),
    "svc-scores three": lambda: svm.SVC(kernel="poly", break_ties=True),
    "svc-scores two": lambda: svm.NuSVC(kernel="sigmoid", gamma=0.002),
    "svr": svm.SVR,
    "one-class": svm.OneClassSVM,
    "mlp text": lambda: _mlp(neural_network.MLPClassifier),
    "mlp flags": lambda: _mlp(neural_network.MLPClassifier, activation="logistic"),
    "mlp pair": lambda: _mlp(neural_network.MLPRegressor, activation="tanh"),
    "k-means": lambda: cluster.KMeans(3, n_init=1),
    "k-means-features float32": lambda: pipe(cluster.MiniBatchKMeans(3, n_init=1), lm.Ridge()),
    "pca": lambda: decomposition.PCA(3, whiten=True),
    "union two": lambda: pipe(make_union(decomposition.TruncatedSVD(2), pre.Normalizer()), lm.LogisticRegression()),
    "standard-tree": lambda: pipe(pre.StandardScaler(), tree.DecisionTreeRegressor()),
    "min-max-tree": lambda: pipe(pre.MinMaxScaler((-1, 2)), "passthrough", tree.DecisionTreeRegressor()),
    "scalers": lambda: pipe(pre.RobustScaler(), pre.MaxAbsScaler(), pre.Normalizer(norm="max")),
    "normalizer negative": lambda: pre.Normalizer(norm="max"),
    "min-max-clip negative 0.24": lambda: pre.MinMaxScaler(clip=True),
    "imputer nan empty": lambda: impute.SimpleImputer(),
    "imputer-constant nan empty": lambda: impute.SimpleImputer(strategy="constant", fill_value=3),
    "imputer-keeping nan empty 1.2": lambda: impute.SimpleImputer(keep_empty_features=True),
    "binarizer": lambda: pre.Binarizer(threshold=1),
    "imputer nan": lambda: impute.SimpleImputer(strategy="median", add_indicator=True),
    "imputer-constant": lambda: impute.SimpleImputer(missing_values=1, strategy="constant", fill_value=-7),
    "one-hot three": lambda: pipe(_columns(pre.OneHotEncoder(drop="first")), lm.LogisticRegression()),
    "one-hot nan unknown 0.24": lambda: _columns(_onehot(handle_unknown="ignore"), transformer_weights={"codes": 2}),
    "one-hot-rare unknown 1.1": lambda: _columns(_onehot(handle_unknown="infrequent_if_exist", min_frequency=12)),
    "one-hot-warn unknown 1.6": lambda: _columns(_onehot(handle_unknown="warn", max_categories=2)),
    "one-hot-rare-drop 1.1": lambda: _columns(_onehot(drop="if_binary", max_categories=2)),
    "ordinal-rare nan unknown 1.3": lambda: _columns(pre.OrdinalEncoder(max_categories=2, **_ENCODE)),
    "target two unknown 1.3": lambda: _columns(pre.TargetEncoder()),
    "ordinal": lambda: _columns(pre.OrdinalEncoder(), slice(1, 3), remainder="passthrough"),
    "ordinal nan unknown 1.1": lambda: _columns(pre.OrdinalEncoder(encoded_missing_value=-2, **_ENCODE)),
    "target three unknown 1.4": lambda: _columns(pre.TargetEncoder()),
    "named frame text": lambda: pipe(
        _columns(_onehot(), pd.Index(["score", "age"]), ["zone"], remainder="passthrough"),
        _few(en.RandomForestClassifier),
    ),
    "grid-search frame three": lambda: ms.GridSearchCV(
        pipe(pre.StandardScaler(), svm.SVC()), {"svc__C": [1, 4]}, cv=ms.StratifiedKFold(2), scoring="f1_macro"
    ),
    "random-search": _random_search,
    "halving two 0.24": lambda: ms.HalvingGridSearchCV(lm.LogisticRegression(), {"C": [1, 4]}, cv=2),
}


# These share their converters with those above, so they are only recorded, for what each release stores of them.
_SIBLINGS = {
    "ard": lm.ARDRegression,
    "huber": lm.HuberRegressor,
    "lars-cv": lambda: lm.LassoLarsCV(cv=2),
    "elastic-cv": lambda: lm.ElasticNetCV(cv=2, l1_ratio=[0.5]),
    "multi-task pair": lambda: lm.MultiTaskLasso(0.05),
    "pursuit": lambda: lm.OrthogonalMatchingPursuit(n_nonzero_coefs=3),
    "quantile 1.1": lambda: lm.QuantileRegressor(alpha=0, solver="highs"),
    "sgd-averaged": lambda: pipe(pre.StandardScaler(), lm.SGDRegressor(average=True)),
    "perceptron three": lm.Perceptron,
    "passive-aggressive two -1.10": lambda: lm.PassiveAggressiveClassifier(),
    "ridge-cv text": lm.RidgeClassifierCV,
    "linear-svr": svm.LinearSVR,
    "nu-svr": lambda: svm.NuSVR(nu=0.1),
    "incremental-pca": lambda: decomposition.IncrementalPCA(2),
    "extra-tree three": lambda: tree.ExtraTreeClassifier(max_depth=4),
    "indicator nan": impute.MissingIndicator,
    "mlp-poisson positive 1.7": lambda: _mlp(neural_network.MLPRegressor, loss="poisson"),
    "mlp-stopped two": lambda: _mlp(neural_network.MLPClassifier, early_stopping=True, solver="sgd"),
    "boosting-stopped three": lambda: _few(en.GradientBoostingClassifier, n_iter_no_change=1, subsample=0.8),
    "histogram-stopped 1.1": lambda: _few(Hist, early_stopping=True, loss="quantile", quantile=0.3),
}


def _pair(kind):
    linear, forest = {
        "Classifier": (lm.LogisticRegression, tree.DecisionTreeClassifier),
        "Regressor": (lm.Ridge, tree.DecisionTreeRegressor),
    }[kind]
    return [("linear", linear()), ("tree", forest(max_depth=3))]


def _calibrated(inner, method):
    return calibration.CalibratedClassifierCV(inner, method=method, cv=2)


def _on_target(**settings):
    return compose.TransformedTargetRegressor(lm.Ridge(), **settings)


def _stumps():
    return tree.DecisionTreeClassifier(max_depth=2)


# The sweep of estimators compiles these with their defaults. The recordings hold them with these settings.
BUILT_FROM_OTHERS = {
    "calibrated-sigmoid two": lambda: _calibrated(svm.LinearSVC(), "sigmoid"),
    "calibrated-isotonic text": lambda: _calibrated(_few(en.RandomForestClassifier), "isotonic"),
    "calibrated-boosting three": lambda: _calibrated(_few(en.GradientBoostingClassifier), "sigmoid"),
    "calibrated-temperature three 1.8": lambda: _calibrated(naive_bayes.GaussianNB(), "temperature"),
    "calibrated-temperature two 1.8": lambda: _calibrated(lm.LogisticRegression(), "temperature"),
    "threshold two 1.5": lambda: ms.FixedThresholdClassifier(lm.LogisticRegression(), threshold=0.3, pos_label=0),
    "threshold-tuned two 1.5": lambda: ms.TunedThresholdClassifierCV(svm.LinearSVC(), scoring="f1", cv=2),
    "voting-soft text": lambda: en.VotingClassifier(_pair("Classifier"), voting="soft", weights=[2, 1]),
    "voting-hard three": lambda: en.VotingClassifier([*_pair("Classifier"), ("none", "drop")]),
    "voting": lambda: en.VotingRegressor(_pair("Regressor"), weights=[1, 3]),
    "stacking text": lambda: en.StackingClassifier([*_pair("Classifier"), ("svm", svm.LinearSVC())], cv=2),
    "stacking two": lambda: en.StackingClassifier(_pair("Classifier"), cv=2, passthrough=True),
    "stacking": lambda: en.StackingRegressor(_pair("Regressor"), cv=2),
    "bagging-trees three": lambda: en.BaggingClassifier(_stumps(), 4, max_features=3),
    "bagging-bayes text": lambda: en.BaggingClassifier(naive_bayes.GaussianNB(), 3, max_features=4),
    "bagging-linear": lambda: en.BaggingRegressor(lm.Ridge(), 3, max_features=3),
    "adaboost two": lambda: en.AdaBoostClassifier(n_estimators=6),
    "adaboost-samme three -1.7": lambda: en.AdaBoostClassifier(_stumps(), n_estimators=6, algorithm="SAMME"),
    "adaboost-bayes three": lambda: en.AdaBoostClassifier(naive_bayes.GaussianNB(), n_estimators=3),
    "adaboost": lambda: en.AdaBoostRegressor(n_estimators=7),
    "against-rest text": lambda: multiclass.OneVsRestClassifier(_stumps()),
    "against-rest two": lambda: multiclass.OneVsRestClassifier(svm.LinearSVC()),
    "against-rest flags": lambda: multiclass.OneVsRestClassifier(lm.LogisticRegression()),
    "against-one text": lambda: multiclass.OneVsOneClassifier(lm.LogisticRegression()),
    "output-codes three": lambda: multiclass.OutputCodeClassifier(lm.LogisticRegression(), code_size=3),
    "several pair": lambda: multioutput.MultiOutputRegressor(_few(en.GradientBoostingRegressor)),
    "chain flags": lambda: multioutput.ClassifierChain(lm.LogisticRegression(), order=[1, 0]),
    "chain pair": lambda: multioutput.RegressorChain(lm.Ridge()),
    "target-log positive": lambda: _on_target(func=np.log1p, inverse_func=np.expm1),
    "target-scaled pair": lambda: _on_target(transformer=pre.MinMaxScaler()),
    "target-power": lambda: _on_target(transformer=pre.PowerTransformer()),
    "target-quantile": lambda: _on_target(
        transformer=pre.QuantileTransformer(n_quantiles=30, output_distribution="normal")
    ),
    "function": lambda: pipe(pre.FunctionTransformer(np.abs), pre.FunctionTransformer(np.sqrt)),
    "polynomial": lambda: pre.PolynomialFeatures(3, interaction_only=True),
    "power nan": pre.PowerTransformer,
    "quantile nan": lambda: pre.QuantileTransformer(n_quantiles=40),
    "bins": lambda: pre.KBinsDiscretizer(3, encode="onehot-dense"),
    "bins-uniform": lambda: pre.KBinsDiscretizer(8, encode="ordinal", strategy="uniform"),
    "splines 1.0": lambda: pre.SplineTransformer(include_bias=False),
    "splines-linear 1.0": lambda: pre.SplineTransformer(4, 2, extrapolation="linear"),
    "splines-periodic 1.0": lambda: pre.SplineTransformer(extrapolation="periodic"),
    "best-features two": lambda: pipe(feature_selection.SelectKBest(k=2), lm.LogisticRegression()),
    "features-of-model": lambda: pipe(feature_selection.SelectFromModel(lm.Lasso(0.1)), lm.Ridge()),
    "eliminated three": lambda: feature_selection.RFE(lm.LogisticRegression(), n_features_to_select=3),
    "bayes text": naive_bayes.GaussianNB,
    "bayes-flags two": naive_bayes.BernoulliNB,
    "bayes-counts three": lambda: pipe(pre.MinMaxScaler(), naive_bayes.ComplementNB()),
    "discriminant two": discriminant_analysis.LinearDiscriminantAnalysis,
    "discriminant-axes three": lambda: pipe(
        discriminant_analysis.LinearDiscriminantAnalysis(), lm.LogisticRegression()
    ),
    "quadratic three": discriminant_analysis.QuadraticDiscriminantAnalysis,
    "neighbours text": lambda: pipe(pre.StandardScaler(), neighbors.KNeighborsClassifier(weights="distance")),
    "neighbours pair": lambda: pipe(decomposition.PCA(3), neighbors.KNeighborsRegressor(3, p=1)),
    "centroid three": neighbors.NearestCentroid,
    "kernel-ridge": lambda: kernel_ridge.KernelRidge(kernel="rbf", gamma=0.1),
    "least-squares pair 1.5": cross_decomposition.PLSRegression,
    "ransac": lm.RANSACRegressor,
    "dummy three": lambda: dummy.DummyClassifier(strategy="prior"),
}
EVERY_MODEL = {**MODELS, **_SIBLINGS, **BUILT_FROM_OTHERS}


def is_available(name, version=VERSION):
    bounds = re.findall(r" (-?)(\d+)\.(\d+)", name)
    return all(((int(major), int(minor)) > version) == bool(minus) for minus, major, minor in bounds)


def _given(x, traits):
    return pd.DataFrame(x, columns=NAMES) if "frame" in traits else x


def fit(name):
    model, traits = EVERY_MODEL[name](), name.split()[1:]
    model.set_params(**{key: 0 for key in model.get_params() if key.endswith("random_state")})
    x = rows(120, 0, traits).astype("f4" if "float32" in traits else "f8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        y = targets(x, traits)
        weights = {"sample_weight": np.where(y == 2, 1e-9, 1)} if "rare" in traits else {}
        return model.fit(_given(x, traits), y, **weights)


def answers(name, model):
    """What the artifact should give for `unseen_rows`."""
    traits = name.split()[1:]
    x = _given(unseen_rows(traits).astype("f8" if name == "k-means" else "f4"), traits)
    second = [method for method in ("predict_proba", "decision_function", "transform") if hasattr(model, method)]
    second = [] if name.startswith(("stacking", "voting", "least-squares")) and second == ["transform"] else second
    outputs = [getattr(model, method)(x) for method in ["predict"] * hasattr(model, "predict") + second[:1]]
    if "text" in traits:
        outputs[0] = np.array([list(model.classes_).index(label) for label in outputs[0]])
    return outputs
