"""AMX's and Arm's micro-kernels, on their real instructions and awkward shapes. Each job checks itself too."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from compiler.targets import find_target, host_cpu
from compiler.targets.instructions import TDPBF16PS, TDPBUSD
from graphs import Net, build_here, instructions, needs_qemu


def layers(net, data, weights):
    """`data` and `weights` make operands of a shape. The sums are of small whole numbers, so they are exact."""

    def size(*choices):
        return int(net.random.choice(choices))

    channels = size(32, 48, 64)
    return [
        net.Conv(data(2, channels, size(5, 9), 7), weights(size(16, 33, 70), channels, 3, 3), pads=[1, 0, 2, 1]),
        net.Conv(data(1, 64, 9, 11), weights(40, 64, 1, 1), strides=[2, size(1, 2)]),
        net.Conv(data(1, 96, size(3, 8), 5), weights(size(7, 64), 96, 1, 1)),
        net.MatMul(data(size(1, 17, 33), 4608), weights(4608, 37)),
        net.MatMul(net.Transpose(data(3, 56, 11), perm=[0, 2, 1]), weights(56, 32)),
        net.MatMul(data("batch", "length", 64), weights(64, 50)),
    ]


def model_in(precision, seed):
    net = Net(21, seed)

    def data(*shape):
        if precision == "int8":
            return net.DequantizeLinear(net.input(*shape, dtype="uint8"), 1.0, np.uint8(77))
        return net.Round(net.Mul(net.input(*shape), 8.0))

    def weights(*shape):
        steps = net.random.integers(-127, 128, shape, np.int8)
        return net.DequantizeLinear(steps, 1.0) if precision == "int8" else steps.astype("f4")

    with np.errstate(invalid="ignore"):
        return net.model(*layers(net, data, weights)), {} if precision == "int8" else {"precision": precision}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    library = tmp_path_factory.mktemp("tiles") / "tiles.so"
    source = Path(__file__).parents[1] / "helpers/tiles_by_signal.c"
    subprocess.run(["cc", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.mark.skipif(host_cpu().architecture.name != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_amx(precision, seed, stand_in, tmp_path):
    cpu = host_cpu().without_tiles().with_dot_products(TDPBUSD, TDPBF16PS).with_caches(32, 256)
    model, options = model_in(precision, seed)
    built, result = build_here(model, tmp_path, find_target("host").for_cpu(cpu), **options)
    assert instructions(built.graph) == ["tdpbusd" if precision == "int8" else "tdpbf16ps"] * 6
    best, fallback = result.metadata["Requirements"]["Levels"]
    assert best == "amx"
    for settings, level in (({"TVM_NUM_THREADS": "3"}, best), ({"WITHHOLD_TILES": "1"}, fallback)):
        environment = os.environ | settings | {"LD_PRELOAD": str(stand_in)}
        done = subprocess.run([built.folder / "self_test"], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and f"CPU level: {level}\n" in done.stdout, done


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("rasp4b_64", "int8", "smlal"),
        ("rasp4b", "int8", "smlal"),
        ("ml_c7g", "int8", "smmla"),
        ("ml_c7g", "bfloat16", "bfmmla"),
    ],
)
@pytest.mark.parametrize("mode", ["emulated", "host-twin"])
def test_arm(target, precision, instruction, mode, seed, tmp_path, monkeypatch):
    needs_qemu(target)
    if mode == "host-twin":
        monkeypatch.setattr("compiler.verify.runners.emulator_command", lambda cpu: None)
    model, options = model_in(precision, seed)
    built, result = build_here(model, tmp_path, target, compiler_options={"winograd": False}, **options)
    record = result.metadata["Verification"]
    assert instructions(built.graph) == [instruction] * 6 and record["Mode"] == mode
    assert record["Error"] < 1e-5
