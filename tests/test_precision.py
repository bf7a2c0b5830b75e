"""--precision, and the option that turns Winograd's method off."""

import numpy as np
import onnx
import pytest

from commands import neo
from compiler.errors import InputError, VerificationError
from compiler.kernels import dot_products
from compiler.passes.integer_products import MAX_PAIR
from compiler.precision import int8
from compiler.runtime import Model
from graphs import Net, compile_here, needs_qemu, quantised, reference, tiny


def network():
    """With every kind of product that can be narrowed, and some that cannot."""
    net = Net(opset=11)
    x = net.Relu(net.Conv(net.input("batch", 3, 10, 9, name="image"), net.normal(16, 3, 3, 3) / 5, pads=[1] * 4))
    y = net.Conv(x, net.normal(16, 16, 3, 3) / 12, pads=[1] * 4)
    y = net.Relu(net.Add(net.BatchNormalization(y, *net.normal(3, 16), np.abs(net.normal(16)) + 1), x))
    y = net.Conv(net.Conv(y, net.normal(16, 1, 3, 3) / 3, group=16), net.normal(24, 16, 1, 1) / 4)
    y = net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.normal(20, 24) / 5, net.normal(20), transB=1)
    return net.model(net.MatMul(net.Tanh(y), net.normal(20, 7)))


@pytest.fixture
def samples(tmp_path):
    np.savez(tmp_path / "samples.npz", image=Net(seed=1).normal(12, 3, 10, 9))
    return tmp_path / "samples.npz"


def test_int8_reports_its_true_error(tmp_path, samples):
    folder, result = compile_here(network(), tmp_path, precision="int8", sample_inputs=samples, dump_ir=tmp_path / "ir")
    feeds = dict(np.load(samples))
    (ours,), (exact,) = Model(folder).run(feeds), reference(network(), feeds)
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert 1e-3 < error < 0.05 and result["metadata"]["Verification"]["Float32Error"] == pytest.approx(error, 0.01)
    assert (tmp_path / "ir/3-optimised.txt").read_text().count("packing=<") in (4, 5)  # the image's, on some CPUs


def test_the_bound_on_the_error_fails_the_job(tmp_path, samples, cache):
    onnx.save(network(), tmp_path / "model.onnx")
    job = (
        "compile",
        tmp_path / "model.onnx",
        "-o",
        tmp_path / "out",
        "--precision",
        "int8",
        "--sample-inputs",
        samples,
    )
    failed = neo(*job, "--max-error", "1e-3")
    assert failed.returncode == 4 and "over the limit of 0.001" in failed.stderr
    assert not list(tmp_path.glob("out/*"))
    assert "against float32" in neo(*job, "--max-error", "0.05").stderr


@pytest.mark.parametrize(("target", "mode"), [("ml_c7g", "emulated"), ("ml_c7i", None)])
def test_bfloat16(target, mode, tmp_path):
    if mode:
        needs_qemu(target)
    result = compile_here(network(), tmp_path, target, precision="bfloat16", dump_ir=tmp_path / "ir")[1]
    record = result["metadata"]["Verification"]
    assert 1e-4 < record["Float32Error"] < 0.01 and mode in (None, record["Mode"])
    assert (tmp_path / "ir/3-optimised.txt").read_text().count("Packing.BFLOAT16") == 5


@pytest.mark.parametrize("channels", [2, 3, 5])
def test_bfloat16_through_padded_words_and_winograd(channels, seed, tmp_path):
    """The job checks the artifact against ONNX Runtime, which rounds in the same places."""
    net = Net(seed=seed)
    x = net.input(1, channels, *net.random.integers(50, 60, 2).tolist())
    y = net.Relu(net.Conv(x, net.normal(64, channels, 3, 3) / 5, pads=[1] * 4))
    model = net.model(net.Conv(y, net.normal(64, 64, 3, 3) / 24, pads=[1] * 4))
    record = compile_here(model, tmp_path, "ml_c7a", precision="bfloat16", dump_ir=tmp_path / "ir")[1]["metadata"]
    graph = (tmp_path / "ir/3-optimised.txt").read_text()
    assert graph.count("Packing.BFLOAT16") == 1 and "winograd=4" in graph
    assert 1e-4 < record["Verification"]["Float32Error"] < 0.01


def test_a_faulty_narrow_kernel_fails_the_job(tmp_path, samples, monkeypatch):
    right = dot_products.multiply_add
    monkeypatch.setattr(dot_products, "multiply_add", lambda p, cpu, x, w, total: right(p, cpu, x >> 8, w, total))
    with pytest.raises(VerificationError, match="rounding to int8"):
        compile_here(network(), tmp_path, precision="int8", sample_inputs=samples)


@pytest.mark.parametrize(
    ("model", "target", "precision", "message"),
    [
        (network, "ml_c4", "int8", "--sample-inputs"),
        (network, "ml_c5", "bfloat16", "no bfloat16 dot-product instructions.*ml_c7a, ml_c7i"),
        (network, "rasp3b", "int8", "no int8 dot-product instructions"),
        (network, "rk3399", "int8", "GPU code computes in float32"),
        (network, "ml_c4", "float8", "unknown"),
        (tiny, "ml_c7i", "bfloat16", "This model has none"),
        (quantised, "ml_c7i", "bfloat16", "is quantised"),
    ],
)
def test_refusals(model, target, precision, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compile_here(model(), tmp_path, target, precision=precision)


def test_samples_that_are_not_finite(tmp_path):
    np.savez(tmp_path / "bad.npz", image=np.full((1, 3, 10, 9), np.inf, "f4"))
    with pytest.raises(InputError, match="NaN or infinite"):
        compile_here(network(), tmp_path, precision="int8", sample_inputs=tmp_path / "bad.npz")


def test_winograd_can_be_turned_off(tmp_path):
    net = Net()
    model = net.model(net.Conv(net.input(1, 32, 24, 24), net.normal(32, 32, 3, 3), pads=[1] * 4))
    net.feeds["x0"][0, 0, 9, 9] = np.nan
    folder, result = compile_here(model, tmp_path, compiler_options='{"winograd": false}')
    assert np.isnan(Model(folder).run(net.feeds)[0]).sum() == 32 * 9 and not result["notes"]
    with pytest.raises(InputError, match="true or false"):
        compile_here(model, tmp_path, compiler_options={"winograd": "never"})


def test_rounded_weights_cannot_saturate_and_add_no_bias(seed):
    random = np.random.default_rng(seed)
    weights, means = random.standard_normal((40, 32, 3, 3), "f4"), random.random(32, "f4")
    rounded = int8._on_grid(weights, means)
    units = np.array([np.diff(np.unique(row)).min() for row in rounded]).reshape(-1, 1, 1, 1)
    steps = (rounded / units).round()
    assert np.abs(steps).max() <= 127 and np.abs(steps[:, ::2] + steps[:, 1::2]).max() <= MAX_PAIR
    assert np.abs((rounded - weights) / units).max() < 1.001

    def bias(of):
        return np.abs(np.einsum("ocij,c->o", (of - weights) / units, means)).mean()

    assert bias(rounded) < bias((weights / units).round() * units) / 5
