"""Published models, with their own libraries' outputs. `make test-long` runs them all."""

import json
from pathlib import Path

import numpy as np
import pytest

from compiler import compile_model
from compiler.runtime import Model

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"
QUICK = ["onnx-ultraface-rfb320", "darknet-yoloface-50k", "keras-tf24-lstm", "mxnet-sagemaker-mnist"]
QUICK += ["pytorch-sagemaker-mnist-scripted", "tensorflow-fsrcnn-x2", "tflite-kws-int8", "xgboost-sagemaker-py2-pickle"]
FRAMEWORKS = ("darknet", "keras", "mxnet", "pytorch", "tensorflow", "tflite", "sklearn", "xgboost")


def pytest_generate_tests(metafunc):
    others = [case.name for kind in FRAMEWORKS for case in sorted(CASES.glob(f"{kind}-*"))]
    metafunc.parametrize("name", dict.fromkeys(QUICK + others * (metafunc.config.getoption("seeds") > 1)))


@pytest.mark.shared_cases
def test_a_published_model_with_its_framework_detected(name, tmp_path):
    if not (case := CASES / name).is_dir():
        pytest.skip("the shared cases are not beside this checkout")
    spec = json.loads((case / "case.json").read_text())
    options = {"input_shape": spec["input_shape"], "compiler_options": spec.get("compiler_options")}
    result = compile_model(case / "model.tar.gz", tmp_path, **options)
    outputs, expected = Model(result.artifact).run(dict(np.load(case / "input.npz"))), np.load(case / "expected.npz")
    assert len(outputs) == len(expected)
    for i, output in enumerate(outputs):
        np.testing.assert_allclose(output.astype("f8"), expected[str(i)], spec["rtol"], spec["atol"])
