"""Tabular models from each minor release of their library, against the outputs that the release itself gave."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import estimators
from compiler.errors import InputError, VerificationError
from compiler.loaders.base import read_source
from compiler.loaders.factory import choose_loader
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.source import LoadSettings
from compiler.loaders.tabular import lightgbm_files
from compiler.loaders.tabular.sklearn import linear
from compiler.loaders.tabular.sklearn import releases as sklearn_releases
from compiler.loaders.tabular.versions import parse_version
from compiler.loaders.tabular.xgboost import files as xgboost_files
from compiler.request.compiler_options import read_options
from damage import assert_loads_or_is_refused, damaged, with_a_number_changed
from graphs import compile_file, convert_file
from recorded.record_tabular import RELEASES
from recordings import read_recordings

pytestmark = pytest.mark.filterwarnings("ignore")
EVERY_RELEASE = [(library, release) for library in RELEASES for release in " ".join(RELEASES[library].values()).split()]


def recorded(library, case):
    """Its file's name and content, and its outputs."""
    files, outputs = read_recordings(f"{library}.zip.xz")
    ((name, content),) = files[case].items()
    return name, content, outputs[case]


def written(folder, library, case, change=lambda content: content):
    name, content, _ = recorded(library, case)
    (folder / name).write_bytes(change(content))
    return folder / name


def rows_for(library, case):
    return estimators.unseen_rows(case.split()) if library == "scikit-learn" else estimators.booster_rows(case)


def assert_as_recorded(actual, library, case):
    for ours, theirs in zip(actual, recorded(library, case)[2], strict=True):
        assert ours.shape == theirs.shape, case
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5 * min(np.nanmax(np.abs(theirs)), 1), err_msg=case)


def load(path, **options):
    return read_source(choose_loader([path], None, {"data": [1, 5]}), LoadSettings(read_options(options)))


def check_case(folder, library, case):
    path = written(folder, library, case)
    options = {"best_iteration": "best" in case}
    if re.match(r"(0\.\d+|1\.[0-3])\.?[^/]*/(dart-)?forest(-unsampled)? best (json|deprecated)", case):
        with pytest.raises(InputError, match="does not show how many trees a round has"):
            load(path, **options)
        options["num_parallel_tree"] = 3
    source = load(path, **options)
    inputs = {"data": rows_for(library, case)}
    assert_as_recorded(open_converted_reference(source.graph, library).run(inputs), library, case)
    if "converted from" not in (reference := source.open_reference()).name:
        assert_as_recorded(reference.run(inputs), library, case)


@pytest.mark.parametrize(("library", "release"), EVERY_RELEASE)
def test_the_conversion_and_its_reference_keep_each_releases_meaning(library, release, tmp_path):
    cases = [case for case in read_recordings(f"{library}.zip.xz")[0] if case.startswith(f"{release}/")]
    assert len(cases) > 20
    for case in cases:
        check_case(tmp_path, library, case)


@pytest.mark.parametrize(
    ("library", "case", "by_library"),
    [
        ("xgboost", "3.4.1/quantiles 2.0 ubj", False),
        ("xgboost", "3.3.0/dart three json", False),
        ("xgboost", "3.3.0/expectiles 3.3", False),
        ("xgboost", "3.5.0/squared-log1p positive", False),
        ("xgboost", "3.3.0/wrapper-dart two piped", False),
        ("xgboost", "1.6.2/categories 1.6 json", False),
        ("xgboost", "3.1.3/named categories", True),
        ("xgboost", "1.5.2/forest best json", True),
        ("scikit-learn", "1.5.2/logistic-cholesky three", False),
        ("scikit-learn", "1.6.1/logistic-cholesky three", True),
        ("scikit-learn", "0.23.2/forest three", False),
        ("scikit-learn", "1.10.0/extra-categories three", False),
    ],
)
def test_artifacts_name_a_stand_in(library, case, by_library, tmp_path):
    """With XGBoost 3.2 installed. Later versions also read the newer files."""
    case = next(name for name in read_recordings(f"{library}.zip.xz")[0] if name.startswith(case))
    path = written(tmp_path, library, case)
    ours, result = compile_file(path, compiler_options={"best_iteration": "best" in case})
    assert_as_recorded(ours.run(rows_for(library, case)), library, case)
    if by_library or parse_version(xgboost.__version__) < (3, 3):
        assert ("converted from" not in result.metadata["Verification"]["Reference"]) == by_library


def test_an_unexplained_disagreement_with_the_library_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "_scheme", lambda estimator: "ovr")
    with pytest.raises(VerificationError):
        compile_file(written(tmp_path, "scikit-learn", "1.6.1/logistic text"))


@pytest.mark.parametrize(
    ("case", "takes_nan"),
    [("1.3.2/tree text", True), ("1.3.2/forest three", False), ("1.5.2/extra two", False), ("1.6.1/extra two", True)],
)
def test_nan_is_refused_where_the_release_refused_it(case, takes_nan, tmp_path):
    run = convert_file(written(tmp_path, "scikit-learn", case))
    with nullcontext() if takes_nan else pytest.raises(ValueError, match="refuses"):
        assert np.isfinite(run(estimators.unseen_rows(["nan"]))[1]).all()


def test_the_newest_release_that_we_claim_is_recorded():
    newest = dict(EVERY_RELEASE)
    assert parse_version(newest["xgboost"])[:2] == xgboost_files.NEWEST
    assert parse_version(newest["scikit-learn"])[:2] == sklearn_releases.NEWEST
    assert newest["lightgbm"].startswith(f"{lightgbm_files.NEWEST_RELEASE}.")


UBJ_VERSION = b"version[#L\0\0\0\0\0\0\0\3i\3i"


@pytest.mark.parametrize(
    ("library", "case", "old", "new", "message"),
    [
        ("xgboost", "3.5.0/softprob three json", b"[3,5,0]", b"[3,6,0]", r"XGBoost 3\.6\.0.* 3\.5\b"),
        ("xgboost", "3.5.0/softprob three ubj", UBJ_VERSION + b"\5", UBJ_VERSION + b"\12", r"3\.10\.0.* 3\.5\b"),
        ("xgboost", "3.5.0/softprob three pkl", UBJ_VERSION + b"\5", UBJ_VERSION + b"\6", r"3\.6\.0.* 3\.5\b"),
        ("xgboost", "3.5.0/wrapper-dart two piped 1.0", UBJ_VERSION + b"\5", UBJ_VERSION + b"\6", r"3\.6\.0.* 3\.5\b"),
        ("lightgbm", "4.7.0/plain", b"version=v4", b"version=v5", r"v5.*v4.*LightGBM 4\.7"),
        ("lightgbm", "2.0.12/plain", b"version=v2\n", b"", r"before 2\.0\.12"),
        ("scikit-learn", "1.10.0/lasso", b"1.10.0", b"1.11.0", r"scikit-learn 1\.11\.0.* 1\.10\b"),
        ("scikit-learn", "1.10.0/scalers", b"1.10.0", b"2.0rc1", r"scikit-learn 2\.0\b.* 1\.10\b"),
        ("scikit-learn", "0.23.2/lasso", b"0.23.2", b"0.21.3", r"0\.21\.3.*oldest supported is 0\.22"),
    ],
)
def test_an_unknown_version_is_refused_naming_both(library, case, old, new, message, tmp_path):
    path = written(tmp_path, library, case, lambda content: content.replace(old, new))
    with pytest.raises(InputError, match=message):
        compile_file(path, framework="lightgbm" if library == "lightgbm" else None)


def test_a_later_patch_release_is_taken(tmp_path):
    case = "3.5.0/softprob three json"
    path = written(tmp_path, "xgboost", case, lambda content: content.replace(b"[3,5,0]", b"[3,5,9]"))
    assert_as_recorded(convert_file(path)(estimators.booster_rows()), "xgboost", case)


def test_a_file_that_does_not_show_its_release_is_refused_where_that_matters(tmp_path):
    def other_base_score(content):  # so that the hessians fit neither reading, as when rows have weights
        return content.replace(np.float32(0.3).tobytes(), np.float32(0.4).tobytes(), 1)

    with pytest.raises(InputError, match=r"1\.3\.0 and a margin from 1\.3\.1.*save it as JSON"):
        load(written(tmp_path, "xgboost", "1.3.1/logitraw two deprecated", other_base_score))
    with pytest.raises(InputError, match=r"changed its meaning in LightGBM 2\.2\.3"):
        load(written(tmp_path, "lightgbm", "2.2.3/forest two", lambda content: re.sub(rb"-(?=\d\.)", b"", content)))
    with pytest.raises(InputError, match="num_parallel_tree is '0'"):
        load(written(tmp_path, "xgboost", "1.2.1/forest best json"), best_iteration=True, num_parallel_tree=0)


@pytest.mark.parametrize(
    ("library", "case"),
    [
        ("xgboost", "1.2.1/dart three deprecated"),
        ("xgboost", "3.2.0/categories 1.6 ubj"),
        ("xgboost", "3.4.1/vectors pair 2.0 json"),
        ("lightgbm", "4.7.0/categories"),
    ],
)
@settings(max_examples=40)
@given(st.data())
def test_damage_is_the_files_fault(library, case, tmp_path_factory, data):
    name, content, _ = recorded(library, case)
    is_text = content.isascii()
    changed = data.draw(damaged(content) | with_a_number_changed(content) if is_text else damaged(content))
    assert_loads_or_is_refused(tmp_path_factory, library, {name: changed})
