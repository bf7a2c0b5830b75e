import json

import numpy as np
import pytest

from commands import neo
from compiler.errors import InputError, VerificationError
from compiler.kernels import scalar_ops
from compiler.runtime.self_test import self_test
from compiler.verify import runners
from graphs import Net, classifier, compile_here, needs_qemu, tiny

BREAK_MULTIPLY = """
import sys
if "compiler.isolation.worker" in sys.orig_argv:
    from compiler.importer.tvm_startup import load_tvm
    load_tvm()
    from compiler.kernels import scalar_ops
    scalar_ops.FUNCTIONS["multiply"] = lambda a, b: a * b * scalar_ops.like(1.01, a)
"""


def verification(model, folder, target="host", **options):
    return compile_here(model, folder, target, **options)[1].metadata["Verification"]


@pytest.fixture
def broken_relu(monkeypatch):
    monkeypatch.setitem(scalar_ops.FUNCTIONS, "maximum", lambda a, b: a)


def test_a_kernel_that_is_one_percent_off_fails_the_job(tmp_path, archive):
    (tmp_path / "sitecustomize.py").write_text(BREAK_MULTIPLY)
    done = neo("compile", archive, "-o", tmp_path / "out", "--json", env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 4, done.stderr
    assert "Output 'y:0' differs from ONNX Runtime" in json.loads(done.stdout)["FailureReason"]
    assert "over the tolerance of 0.001" in done.stderr and not (tmp_path / "out").exists()


def scores(net, spread):
    """Columns so alike that rounding decides between them, if `spread` is small."""
    weights = net.normal(300, 1) + net.normal(300, 8) * np.float32(spread)
    return net.MatMul(net.Relu(net.input(200, 300)), weights)


@pytest.mark.parametrize("opset", [18, 23])
def test_near_ties_are_not_faults(tmp_path, opset):
    net = Net(opset)
    y = scores(net, 2e-7)
    values, indices = net.TopK(y, [3], outputs=2, sorted=0)
    outputs = [net.ArgMax(y, axis=1), values, indices, net.Gather(net.normal(8, 4), indices)]
    assert verification(net.model(*outputs), tmp_path)["NearTies"] > 0
    assert self_test(tmp_path / "artifact")


def test_a_fault_before_argmax_is_not_excused(tmp_path, broken_relu):
    net = Net()
    with pytest.raises(VerificationError, match="Output 'best:0' differs"):
        verification(net.model(net.ArgMax(scores(net, 1), axis=1, name="best")), tmp_path)


def test_generated_integers_stay_within_their_tables(tmp_path):
    net = Net()
    ids, kinds = net.input(4, 50, dtype="int64", name="ids"), net.input(200, dtype="int32", name="kinds")
    words = net.Gather(net.normal(1000, 8), net.Reshape(ids, [-1]))
    verification(net.model(net.Add(words, net.Gather(net.normal(2, 8), net.Cast(kinds, to=7)))), tmp_path)
    stored = np.load(tmp_path / "artifact/check.npz")
    assert 900 < stored["0.input.0"].max() < 1000 and set(stored["0.input.1"]) == {0, 1}


def test_inputs_are_tamed_until_the_outputs_are_finite(tmp_path):
    net = Net()
    verification(net.model(net.Log(net.input(50))), tmp_path)
    assert np.isfinite(np.load(tmp_path / "artifact/check.npz")["0.output.0"]).all()


def test_free_dimensions_are_tried_at_sizes_that_the_model_takes(tmp_path):
    net = Net()
    x = net.input("batch", 2, "height", "width")
    patches = net.Reshape(net.Conv(x, net.normal(3, 2, 5, 5)), [0, 3, -1, 4])
    assert verification(net.model(patches, net.Add(net.input("a", 3), net.input("b", 3))), tmp_path)["Samples"] >= 3
    stored = np.load(tmp_path / "artifact/check.npz")
    assert {1, 3} <= {len(stored[f"{i}.input.0"]) for i in range(stored["samples"])}


@pytest.mark.parametrize("keep", [False, True])
def test_samples_are_checked_but_stored_only_on_request(tmp_path, keep):
    samples = Net().normal(6, 4)
    np.savez(tmp_path / "x.npz", x=samples)
    options = {"sample_inputs": tmp_path / "x.npz", "input_shape": {"x": [2, 4]}, "keep_samples": keep}
    assert verification(tiny(), tmp_path, **options)["Samples"] == 3 + 2
    assert (samples[:2].tobytes() in (tmp_path / "artifact/check.npz").read_bytes()) == keep


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": np.zeros((1, 4))}, r"arrays \['z'\].*inputs are \['x'\]"),
        ({"x": np.zeros((2, 5))}, r"\[2, 5\].*\[batch, 4\]"),
    ],
)
def test_samples_that_do_not_fit(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(InputError, match=message):
        verification(tiny(), tmp_path, sample_inputs=tmp_path / "x.npz")


def test_a_stand_in_reference_is_named(tmp_path):
    net = Net()
    model = net.model(net.Conv(net.input(1, 2, 5, 5, dtype="float64"), net.normal(3, 2, 3, 3, dtype="float64")))
    assert "ONNX Runtime cannot run this model" in verification(model, tmp_path)["Reference"]


def test_skipping_is_recorded(tmp_path):
    assert verification(tiny(), tmp_path, verify=False)["Mode"] == "skipped"
    assert not self_test(tmp_path / "artifact")


def test_a_broken_kernel_fails_under_qemu(tmp_path, broken_relu):
    needs_qemu("linux_arm64")
    with pytest.raises(VerificationError, match="differs from ONNX Runtime"):
        verification(classifier(), tmp_path, "linux_arm64")


def test_a_twin_is_checked_where_the_target_cannot_run(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "runs_here", lambda cpu: False)
    _, result = compile_here(classifier(), tmp_path, "ml_c5")
    assert result.metadata["Verification"]["Mode"] == "host-twin" and result.latency_ms is None
    assert "self-test" in result.notes[0]
