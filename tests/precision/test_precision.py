"""--precision, and the option that turns Winograd's method off."""

import json

import numpy as np
import onnx
import pytest

from commands import neo
from compiler.artifact.signature import TensorSpec
from compiler.errors import GateError, InputError, VerificationError
from compiler.ir import ops
from compiler.kernels.gemm import dot_products
from compiler.precision import int8
from compiler.precision.held_out import split_samples
from compiler.precision.weights import on_grid
from compiler.request import gates
from compiler.request.job import Gates
from compiler.runtime import Model
from compiler.targets.instructions import PMADDUBSW
from graphs import Net, build_here, compile_here, instructions, needs_qemu, operators, quantised, reference, tiny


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
    built, result = build_here(network(), tmp_path, precision="int8", sample_inputs=samples)
    (feeds,) = split_samples(
        [dict(np.load(samples))], [TensorSpec("image", "float32", ("n", 3, 10, 9))], "int8"
    ).measuring
    (ours,), (exact,) = Model(built.folder).run(feeds), reference(network(), feeds)
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert 1e-3 < error < 0.05 and result.metadata["Verification"]["Float32Error"] == pytest.approx(error, 0.01)
    assert len(instructions(built.graph)) == 6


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
    failed = neo(*job, "--max-error", "1e-6")
    assert failed.returncode == 4 and "within the limit of 1e-06" in failed.stderr
    assert not list(tmp_path.glob("out/*"))
    assert "against float32" in neo(*job, "--max-error", "0.05").stderr


def unlike_scales(last):
    """A classifier whose first feature is so large that a plain 8 bits would leave nothing of the others."""
    net = Net()
    scales = np.float32([1e4, *[1] * 15])
    scores = net.MatMul(net.input("rows", 16, name="x"), net.normal(16, 4) / scales[:, None])
    return net.model(last(net, scores)), net.normal(400, 16) * scales


@pytest.mark.parametrize("has_samples", [True, False])
def test_features_of_unlike_scales_survive(has_samples, tmp_path):
    model, rows = unlike_scales(lambda net, scores: net.Softmax(scores))
    np.savez(tmp_path / "x.npz", x=rows[:200])
    built, result = build_here(
        model, tmp_path, precision="int8", sample_inputs=tmp_path / "x.npz" if has_samples else None
    )
    (ours,), (exact,) = Model(built.folder).run(rows), reference(model, {"x": rows})
    assert instructions(built.graph) and np.linalg.norm(ours - exact) < 0.02 * np.linalg.norm(exact)
    assert any("generated inputs" in note for note in result.notes) != has_samples


@pytest.mark.parametrize("has_offset", [False, True])
def test_a_ruined_classifier_fails_by_default(has_offset, tmp_path, monkeypatch):
    """Should the search go wrong, the samples that it did not see still stop the job. An offset hides the error."""
    monkeypatch.setattr(int8, "channel_factors", lambda matrices, peaks: np.ones(16, "f4"))
    monkeypatch.setattr(int8, "choose_schemes", lambda model, choices, *rest: [choices[0].schemes[0]])
    model, rows = unlike_scales(lambda net, y: net.Add(y, np.full(4, 1000, "f4")) if has_offset else net.Softmax(y))
    np.savez(tmp_path / "x.npz", x=rows)
    _, result = compile_here(model, tmp_path, precision="int8", sample_inputs=tmp_path / "x.npz")
    answers = result.metadata["Verification"]["Answers"]
    assert answers["Total"] == 100 and answers["Changed"] > 30
    with pytest.raises(GateError, match=f"share of changed answers.* {answers['Changed']} of 100 answers") as failure:
        gates.enforce(Gates(), result)
    assert ("over the limit of 0.1 (--max-error)" in str(failure.value)) != has_offset


def test_a_layer_that_would_break_the_bound_stays_in_float_and_is_named(tmp_path):
    net = Net()
    x = net.Relu(net.MatMul(net.input("rows", 32, name="x"), net.normal(32, 32), name="first"))
    large = net.normal(32, 16) * 300  # the two halves cancel, and leave what 8 bits cannot hold
    weights = np.hstack([large + net.normal(32, 16), large])
    halves = net.Split(net.MatMul(x, weights, name="delicate"), num_outputs=2, axis=1, outputs=2)
    model = net.model(net.MatMul(net.Sub(*halves), net.normal(16, 80), name="last"))
    np.savez(tmp_path / "x.npz", x=net.normal(200, 32))
    built, result = build_here(model, tmp_path, precision="int8", sample_inputs=tmp_path / "x.npz")
    record = result.metadata["Verification"]
    assert record["FloatLayers"] == ["delicate"] and record["Float32Error"] < 0.04
    assert len(instructions(built.graph)) == 2 and "stay in float32: delicate." in result.notes[0]


@pytest.mark.parametrize("target", ["host", "ml_c4", "rasp4b_64"])
def test_loud_channels_do_not_keep_a_layer_in_float(target, seed, tmp_path):
    """The outputs' differences hold none of what the loud channels add, but would hold their rounding error."""
    net = Net(seed=seed)
    loud = net.random.choice(256, 5, replace=False)
    x = net.input("rows", 256, name="x")
    weights = net.normal(2, 256, 24)
    weights[1, loud] = weights[0, loud] / 2
    first = net.MatMul(x, weights[0], name="first")
    second = net.Gemm(x, weights[1].T.copy(), net.normal(24), transB=1, alpha=2.0, name="second")
    model = net.model(net.Sub(first, second))
    rows = net.normal(400, 256)
    rows[:, loud] *= 1000
    np.savez(tmp_path / "x.npz", x=rows[:200])
    built, result = build_here(model, tmp_path, target, precision="int8", sample_inputs=tmp_path / "x.npz")
    record = result.metadata["Verification"]
    assert not record.get("FloatLayers") and record["Float32Error"] < 0.02
    assert len(operators(built.graph, ops.MatMul)) == 4 and len(instructions(built.graph)) == 2
    assert result.metadata["Rows"]["Independent"]
    if target != "rasp4b_64":
        (ours,), (exact,) = Model(built.folder).run(rows[200:]), reference(model, {"x": rows[200:]})
        assert np.linalg.norm(ours - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("target", ["host", "LINUX_X86_64", "rasp4b_64"])
def test_without_samples_each_row_has_its_own_scale(target, seed, tmp_path):
    built, result = build_here(network(), tmp_path, target, precision="int8")
    assert len(instructions(built.graph)) >= 5 and result.metadata["Rows"]["Independent"]
    if target != "rasp4b_64":
        images = Net(seed=seed).normal(4, 3, 10, 9) * np.float32([1, 1e-2, 1, 1e6]).reshape(4, 1, 1, 1)
        run = Model(built.folder).run
        (ours,), (exact,) = run(images), reference(network(), {"image": images})
        assert np.linalg.norm(ours[:3] - exact[:3]) < 0.05 * np.linalg.norm(exact[:3])
        assert np.array_equal(run(images[:1])[0], ours[:1])
        images[2, 0, 0, 0] = np.nan
        assert np.isnan(run(images)[0]).all(axis=1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_that_are_listed_as_inputs_too(ir_version, tmp_path, samples):
    model = network()
    model.ir_version = ir_version
    listed = (onnx.helper.make_tensor_value_info(it.name, it.data_type, it.dims) for it in model.graph.initializer)
    model.graph.input.extend(listed)
    built, _ = build_here(model, tmp_path, precision="int8", sample_inputs=samples)
    assert len(instructions(built.graph)) == 6


def test_sums_of_16_bit_rows_cannot_overflow(tmp_path):
    net = Net()
    weights = np.sign(net.normal(4096, 8))
    built, _ = build_here(net.model(net.MatMul(net.input(8, 4096), weights)), tmp_path, "ml_c4", precision="int8")
    assert instructions(built.graph) == ["pmaddwd"]
    np.testing.assert_allclose(np.diag(Model(built.folder).run(weights.T.copy())[0]), 4096, rtol=1e-5)


@pytest.mark.parametrize("shape", [("rows", 2), (1, 2)])
def test_no_sample_both_calibrates_and_measures(shape, seed):
    count = int(np.random.default_rng(seed).integers(2, 400))
    rows = np.arange(2.0 * count).reshape(count, 2)
    samples = [{"x": part, "y": -part} for part in np.split(rows, count if shape[0] == 1 else 1)]
    split = split_samples(samples, [TensorSpec(name, "float64", shape) for name in "xy"], "int8")
    both = [*split.calibrating, *split.measuring]
    assert sum(len(sample["x"]) for sample in split.measuring) == max(count // 4, 1)
    assert np.array_equal(np.sort(np.concatenate([sample["x"] for sample in both]), axis=0), rows)
    assert all(np.array_equal(sample["x"], -sample["y"]) for sample in both)


def test_one_sample_is_too_few(tmp_path):
    np.savez(tmp_path / "one.npz", image=Net().normal(1, 3, 10, 9))
    with pytest.raises(InputError, match="at least two samples"):
        compile_here(network(), tmp_path, precision="int8", sample_inputs=tmp_path / "one.npz")


def test_a_batch_gives_each_target_the_artifact_of_its_own_compile(tmp_path, samples, cache):
    onnx.save(network(), tmp_path / "model.onnx")
    entry = {"model": "model.onnx", "targets": ["ml_c6i", "ml_c4"], "precision": "int8", "sample_inputs": samples.name}
    (tmp_path / "jobs.json").write_text(json.dumps([entry]))
    assert neo("batch", tmp_path / "jobs.json", "-o", tmp_path / "batch").returncode == 0
    options = ("--target", "ml_c4", "--precision", "int8", "--sample-inputs", samples, "--no-cache")
    assert neo("compile", tmp_path / "model.onnx", "-o", tmp_path / "alone", *options).returncode == 0
    batch, alone = ((tmp_path / folder / "model-ml_c4.tar.gz").read_bytes() for folder in ("batch", "alone"))
    assert batch == alone


@pytest.mark.parametrize(("target", "mode"), [("ml_c7g", "emulated"), ("ml_c7a", None)])
def test_bfloat16(target, mode, tmp_path):
    if mode:
        needs_qemu(target)
    built, result = build_here(network(), tmp_path, target, precision="bfloat16")
    record = result.metadata["Verification"]
    assert 1e-4 < record["Float32Error"] < 0.01 and mode in (None, record["Mode"])
    assert len(instructions(built.graph)) == 5


@pytest.mark.parametrize("channels", [2, 3, 5])
def test_bfloat16_through_padded_words_and_winograd(channels, seed, tmp_path):
    """The job checks the artifact against ONNX Runtime, which rounds in the same places."""
    net = Net(seed=seed)
    x = net.input(1, channels, *net.random.integers(50, 60, 2).tolist())
    y = net.Relu(net.Conv(x, net.normal(64, channels, 3, 3) / 5, pads=[1] * 4))
    model = net.model(net.Conv(y, net.normal(64, 64, 3, 3) / 24, pads=[1] * 4))
    built, result = build_here(model, tmp_path, "ml_c7a", precision="bfloat16")
    assert instructions(built.graph) == ["vdpbf16ps"] and operators(built.graph, ops.Conv)[-1].winograd == 4
    assert 1e-4 < result.metadata["Verification"]["Float32Error"] < 0.01


def test_a_faulty_narrow_kernel_fails_the_job(tmp_path, samples, monkeypatch):
    right = dot_products.multiply_add
    monkeypatch.setattr(dot_products, "multiply_add", lambda p, cpu, x, w, total: right(p, cpu, x >> 8, w, total))
    with pytest.raises(VerificationError, match="rounding to int8"):
        compile_here(network(), tmp_path, precision="int8", sample_inputs=samples)


@pytest.mark.parametrize(
    ("model", "target", "precision", "message"),
    [
        (network, "ml_c5", "bfloat16", "no bfloat16 dot-product instructions.*ml_c7a, ml_c7i"),
        (network, "LINUX_RISCV64", "int8", "no int8 dot-product instructions"),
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
    np.savez(tmp_path / "bad.npz", image=np.full((2, 3, 10, 9), np.inf, "f4"))
    with pytest.raises(InputError, match="NaN or infinite"):
        compile_here(network(), tmp_path, precision="int8", sample_inputs=tmp_path / "bad.npz")


def test_winograd_can_be_turned_off(tmp_path):
    net = Net()
    model = net.model(net.Conv(net.input(1, 32, 24, 24), net.normal(32, 32, 3, 3), pads=[1] * 4))
    net.feeds["x0"][0, 0, 9, 9] = np.nan
    folder, result = compile_here(model, tmp_path, compiler_options='{"winograd": false}')
    assert np.isnan(Model(folder).run(net.feeds)[0]).sum() == 32 * 9 and not result.notes
    with pytest.raises(InputError, match="true or false"):
        compile_here(model, tmp_path, compiler_options={"winograd": "never"})


def test_rounded_weights_cannot_saturate_and_add_no_bias(seed):
    random = np.random.default_rng(seed)
    weights, means = random.standard_normal((40, 32, 3, 3), "f4"), random.random(32, "f4")
    steps, units = on_grid(weights, means, limits_pairs=True)
    steps = steps.astype(int)
    units = units.reshape(-1, 1, 1, 1)
    rounded = steps * units
    assert np.abs(steps).max() <= 127 and np.abs(steps[:, ::2] + steps[:, 1::2]).max() <= PMADDUBSW.largest_pair
    assert np.abs((rounded - weights) / units).max() < 1.001

    def bias(of):
        return np.abs(np.einsum("ocij,c->o", (of - weights) / units, means)).mean()

    assert bias(rounded) < bias((weights / units).round() * units) / 5
