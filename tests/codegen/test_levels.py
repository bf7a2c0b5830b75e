"""Portable artifacts: their levels, and the one copy of the weights that those share."""

import json
import platform
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from commands import neo
from compiler.errors import VerificationError
from compiler.kernels.gemm import micro_kernels
from compiler.runtime import Model, ModelError
from compiler.targets import find_target, runs_here
from compiler.targets.cpus import AVX2, AVX512, SSE2, ZEN_LEVEL
from compiler.targets.emulators import qemu_command
from graphs import Net, classifier, compile_here, needs_qemu, quantised, reference, tiny

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
PORTABLE = find_target("LINUX_X86_64")


def every_layout(net):
    """Plain, Winograd's, grouped, streamed, narrow and tied weights, whose widths fill no panel."""
    x = net.Conv(net.input(1, 48, 20, 20), net.normal(96, 48, 3, 3) / 20, pads=[1] * 4)
    x = net.Conv(x, net.normal(96, 16, 3, 3) / 12, group=6)
    table = net.Identity(net.normal(333, 96))
    tokens = net.Gather(table, net.input(value=np.arange(0, 333, 9)))
    steps = net.random.integers(-127, 128, (96, 1001), np.int8)
    return [
        net.Conv(x, net.normal(211, 96, 1, 1)),
        net.MatMul(tokens, net.Transpose(table)),
        net.MatMul(tokens, net.DequantizeLinear(steps, net.normal(1001), axis=1)),
        net.MatMul(net.input(1, 640), net.normal(640, 437)),
        net.MatMul(net.input(2, 512), net.Cast(net.normal(512, 555).astype("bfloat16"), to=1)),
    ]


def integer_layouts(net):
    def product(dtype, zeros):
        limits = np.iinfo(dtype)
        steps = net.random.integers(limits.min + 1, limits.max, (512, 301), dtype, endpoint=True)
        data = net.DequantizeLinear(net.input(value=net.random.integers(0, 256, (9, 512), np.uint8)), 0.5, np.uint8(3))
        return net.MatMul(data, net.DequantizeLinear(steps, np.full(301, 0.25, "f4"), zeros.astype(dtype), axis=1))

    return [product("int8", np.zeros(301)), product("uint8", net.random.integers(0, 256, 301))]


def weight_bytes(net):
    return sum(len(tensor.raw_data) for tensor in net.weights)


@pytest.mark.parametrize("layouts", [every_layout, integer_layouts])
def test_every_level_is_right_from_one_copy_of_the_weights(layouts, seed, tmp_path, monkeypatch):
    net = Net(21, seed)
    model = net.model(*layouts(net))
    folder, result = compile_here(model, tmp_path, "LINUX_X86_64")
    levels = list(result.metadata["Requirements"]["Levels"])
    narrow = ["amx", "avx512-vnni", "avx512", "avx-vnni", "avx2", "sse2"]
    assert levels == (narrow if layouts is integer_layouts else ["avx512", "avx2", "sse2"])
    assert set(result.metadata["Verification"]["Levels"]) == set(levels)
    assert result.sizes["Weights"] < 1.06 * weight_bytes(net)
    for cpu in PORTABLE.levels:
        if cpu.level in levels and runs_here(cpu.without_tiles()):
            monkeypatch.setenv("NEO_CPU_LEVEL", cpu.without_tiles().level)
            loaded = Model(folder)
            assert loaded.cpu_level == cpu.without_tiles().level
            for ours, theirs in zip(loaded.run(net.feeds), reference(model, net.feeds), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("winograd", [True, False])
def test_zen_gets_a_level_only_where_it_would_take_other_tiles(winograd, tmp_path):
    net = Net()
    model = net.model(net.Conv(net.input(1, 256, 7, 7), net.normal(256, 256, 3, 3) / 48, pads=[1] * 4))
    folder, result = compile_here(model, tmp_path, "LINUX_X86_64", compiler_options={"winograd": winograd})
    levels = result.metadata["Requirements"]["Levels"]
    assert list(levels) == [*["avx512-zen"] * winograd, "avx512", "avx2", "sse2"]
    assert not any("avx512vnni" in features for features in levels.values())
    assert set(result.metadata["Verification"]["Levels"]) == set(levels)
    assert result.sizes["Weights"] < 1.06 * weight_bytes(net)
    assert (Model(folder).cpu_level == "avx512-zen") == (winograd and runs_here(ZEN_LEVEL))


def test_bytes_stay_bytes_where_the_instruction_takes_16_bits(tmp_path):
    net = Net(21)
    _, result = compile_here(net.model(*integer_layouts(net)), tmp_path, "ml_c4")
    assert result.sizes["Weights"] < 1.06 * weight_bytes(net)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    return compile_here(classifier(), tmp_path_factory.mktemp("portable"), "LINUX_X86_64")[0]


@pytest.mark.parametrize(("core", "level"), [("qemu64", "sse2"), ("SandyBridge", "sse2"), ("Haswell", "avx2")])
def test_an_older_cpu_takes_its_own_level(core, level, portable):
    needs_qemu("LINUX_X86_64")
    command = [*qemu_command(replace(PORTABLE.cpu, qemu_name=core)), portable / "self_test"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and f"CPU level: {level}\n" in done.stdout


def test_the_variable_only_lowers_the_level(portable, monkeypatch):
    best = Model(portable).cpu_level
    assert best == next(cpu.level for cpu in (AVX512, AVX2, SSE2) if runs_here(cpu))
    for limit, level in (("amx", best), ("AVX", "sse2"), ("", best), ("sse2", "sse2")):
        monkeypatch.setenv("NEO_CPU_LEVEL", limit)
        assert Model(portable).cpu_level == level
    assert json.loads(neo("bench", portable, "--seconds", "0.01", "--json").stdout)["CpuLevel"] == "sse2"
    monkeypatch.setenv("NEO_CPU_LEVEL", "avx3")
    with pytest.raises(ModelError, match=r"NEO_CPU_LEVEL is 'avx3'.* avx2"):
        Model(portable)


def test_a_fault_at_the_lowest_level_fails_the_job(tmp_path, monkeypatch):
    right = micro_kernels.VectorTotals._multiply_add

    def faulty(totals, data, weights, total):
        return right(totals, data + data if totals.b.cpu.level == "sse2" else data, weights, total)

    monkeypatch.setattr(micro_kernels.VectorTotals, "_multiply_add", faulty)
    with pytest.raises(VerificationError, match="At the CPU level sse2"):
        compile_here(classifier(), tmp_path, "LINUX_X86_64")


@pytest.mark.parametrize(
    ("target", "model", "levels"),
    [
        ("LINUX_ARM64", tiny, {"neon": []}),
        ("LINUX_ARM64", quantised, {"i8mm": ["dotprod", "i8mm"], "dotprod": ["dotprod"], "neon": []}),
        ("ml_c7g", classifier, {"neon": []}),
        ("ml_c6g", quantised, {"dotprod": ["dotprod"]}),
    ],
)
def test_only_the_features_that_kernels_use_are_required(target, model, levels, tmp_path):
    needs_qemu(target)
    folder, result = compile_here(model(), tmp_path, target)
    assert result.metadata["Requirements"]["Levels"] == levels
    for level, core in {"neon": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max"}.items():
        if level in levels:
            command = [*qemu_command(replace(find_target(target).cpu, qemu_name=core)), "./self_test"]
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
            assert done.returncode == 0 and f"CPU level: {level}\n" in done.stdout


def test_sapphire_rapids_takes_amx_or_float32_for_bfloat16(tmp_path):
    _, result = compile_here(classifier(), tmp_path, "ml_c7i", precision="bfloat16")
    levels = result.metadata["Requirements"]["Levels"]
    assert list(levels) == ["amx", "avx512"] and "avx512bf16" not in levels["amx"]
