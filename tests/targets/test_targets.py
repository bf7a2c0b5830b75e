"""The table of targets, their options, their inner loops, and their artifacts under emulation."""

import os
import re
import tarfile
from dataclasses import replace
from pathlib import Path

import botocore.session
import numpy as np
import pytest
from skl2onnx import to_onnx

import estimators
from compiler.errors import InputError
from compiler.kernels.forest_walk import ForestWalk
from compiler.kernels.gemm.product import Product
from compiler.request.job import ARCHIVE_NAME
from compiler.runtime import Model, ModelError
from compiler.targets import catalogue, find_target
from compiler.toolchain.zig import run_cc
from compiler.verify import runners
from compiler.verify.emulator import Emulator
from graphs import Net, classifier, compile_here, needs_qemu, quantised, reference, tiny, transformer
from listings import assembly, deep_convolution, inner_loop

NEO_DEVICES = """
    lambda ml_m4 ml_m5 ml_m6g ml_c4 ml_c5 ml_c6g ml_p2 ml_p3 ml_g4dn ml_inf1 ml_inf2 ml_trn1 ml_eia2 jetson_tx1
    jetson_tx2 jetson_nano jetson_xavier rasp3b rasp4b imx8qm deeplens rk3399 rk3288 aisage sbe_c qcs605 qcs603
    sitara_am57x amba_cv2 amba_cv22 amba_cv25 x86_win32 x86_win64 coreml jacinto_tda4vm imx8mplus
"""
REFUSED = "|".join(
    [
        "ml_inf[12]|ml_trn1|ml_eia2|coreml|.*_NNA|ANDROID_ARM_EABIHF.*",
        "(ANDROID_.*|LINUX_X86|LINUX_ARM_EABI(HF)?)_NVIDIA",  # the rest are GPUs that no such system has
        ".*_X86(_64)?_MALI|(.*_ARM.*|LINUX_X86)_INTEL_GRAPHICS",
    ]
)
MODELS = {
    "cnn": classifier,
    "transformer": transformer,
    "int8": quantised,
    "forest": lambda: to_onnx(estimators.fit("boosting text"), estimators.unseen_rows()[:1]),
}
LONG = os.environ.get("NEO_TEST_LONG")  # the rows that take a first link of their own


def emulated(target, model, folder, monkeypatch):
    monkeypatch.setattr(runners, "runs_here", lambda cpu: False)
    record = compile_here(model, folder, replace(find_target(target), gpu=None))[1].metadata["Verification"]
    assert record["Mode"] == "emulated" and record["Samples"] >= 3
    return record


def test_every_name_of_neo_has_an_answer():
    platforms = [
        f"{system}_{architecture}{accelerator}"
        for system in ("LINUX", "ANDROID")
        for architecture in ("X86_64", "X86", "ARM64", "ARM_EABI", "ARM_EABIHF")
        for accelerator in ("", "_NVIDIA", "_MALI", "_INTEL_GRAPHICS", "_NNA")
    ]
    assert len(set(NEO_DEVICES.split())) == 37
    for name in NEO_DEVICES.split() + platforms:
        if re.fullmatch(REFUSED, name):
            with pytest.raises(InputError, match="nearest target that works is") as refusal:
                find_target(name)
            nearest = re.search(r"nearest target that works is (\w+)", str(refusal.value))[1]
            assert find_target(nearest).name == nearest
        else:
            assert find_target(name.swapcase()).name == name


def test_the_page_is_current():
    assert "\n".join(catalogue.markdown()) in (Path(__file__).parents[2] / "docs/targets.md").read_text()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "target",
    ["imx8mplus", "ml_c7g", "rasp3b", "deeplens"]  # Cortex-A53, Neoverse V1, ARMv7 and Nehalem
    + ["LINUX_X86", "LINUX_ARM_EABI", "LINUX_RISCV64", "LINUX_X86_64_MUSL", "ml_c6g", "rasp4b_64", "rasp5"]
    * bool(LONG),
)
def test_under_qemu(target, model, tmp_path, monkeypatch):
    needs_qemu(target)
    assert emulated(target, MODELS[model](), tmp_path, monkeypatch)["Error"] < 1e-4


if os.environ.get("NEO_WINE"):

    @pytest.mark.parametrize("model", MODELS)
    @pytest.mark.parametrize("target", ["x86_win64", "x86_win32"])
    def test_under_wine(target, model, tmp_path, monkeypatch):
        monkeypatch.setenv("TVM_NUM_THREADS", "3")
        assert emulated(target, MODELS[model](), tmp_path, monkeypatch)["Error"] < 1e-4

    @pytest.mark.parametrize("target", ["x86_win64", "x86_win32"])
    def test_threads_under_wine(target, tmp_path, monkeypatch):
        monkeypatch.setenv("TVM_NUM_THREADS", "3")
        folder, feeds = compile_here(classifier(), tmp_path, target)[0], {"image": Net().normal(300, 3, 12, 12)}
        outputs = Emulator(find_target(target).cpu, folder, ["float32"] * 2, tmp_path).run(feeds)
        np.testing.assert_allclose(outputs[0], reference(classifier(), feeds)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("target", "older", "missing"), [("ml_c6g", "cortex-a53", "dotprod"), ("rasp3b", "cortex-a9,neon=off", "neon")]
)
def test_a_missing_instruction_set_is_named(target, older, missing, tmp_path):
    needs_qemu(target)
    folder, cpu = compile_here(quantised(), tmp_path, target, verify=False)[0], find_target(target).cpu
    with pytest.raises(ModelError, match=f"this CPU lacks {missing}"):
        Emulator(replace(cpu, qemu_name=older), folder, ["float32"], tmp_path).run({})


@pytest.mark.parametrize(
    ("target", "runtime", "magic"),
    [
        *[("x86_win64", "dlr.dll", b"MZ")] * bool(LONG),
        ("MACOS_ARM64", "libdlr.dylib", b"\xcf\xfa\xed\xfe"),
        ("qcs605", "libdlr.so", b"\x7fELF"),
    ],
)
def test_other_systems_get_their_own_libraries(target, runtime, magic, tmp_path, monkeypatch):
    monkeypatch.delenv("NEO_WINE", raising=False)
    net = Net()
    x = net.input(3, 5)
    wide = net.Cast(x, to=11)  # these call the system's libm
    model = net.model(net.Mod(net.Atanh(net.Sin(x)), x, fmod=1), net.Round(net.Pow(net.Exp(wide), wide)))
    folder, result = compile_here(model, tmp_path, target)
    with tarfile.open(tmp_path / ARCHIVE_NAME) as tar:
        assert all(tar.extractfile(name).read().startswith(magic) for name in (runtime, "compiled.so"))
    with pytest.raises(ModelError, match=f"compiled for {target.upper()}"):
        Model(tmp_path / ARCHIVE_NAME)
    assert "self-test" in result.notes[-1]
    if target == "qcs605":
        (installable,) = folder.glob("libneo_*.so")
        assert installable.name.encode() in (folder / "compiled.so").read_bytes()  # as its soname
        assert "not on its Adreno GPU" in result.notes[0] and b"GLIBC" not in (folder / runtime).read_bytes()


def test_walks_down_trees_are_not_joined_into_gathers(tmp_path):
    _, listing = assembly(ForestWalk, MODELS["forest"](), "ml_c5", tmp_path)
    assert "cmp" in listing and not re.search(r"vp?gather", listing)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("imx8mplus", r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]"),
        ("rasp4b_64", r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]"),
        ("ml_c6g", r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]"),
        ("ml_c6g", r"sdot\s+v\d+\.4s, v\d+\.16b, v\d+\.4b\[\d\]"),
        ("rasp3b", r"vm(la|ul)\.f32\s+q\d+, q\d+, d\d+\[\d\]"),
        ("ml_c5", r"vfmadd231ps.*zmm"),
        ("ml_c4", r"vfmadd231ps.*ymm"),
        ("ml_c4", r"vpmaddwd.*ymm"),
        ("ml_c5", r"vpmaddwd.*zmm"),
        ("ml_c6i", r"vpdpbusd.*zmm"),
        ("ml_c7a", r"vdpbf16ps.*zmm"),
        ("ml_c7g", r"bfmmla\s+v\d+\.4s"),
        ("ml_c7g", r"smmla\s+v\d+\.4s"),
        ("rasp4b_64", r"sadalp\s+v\d+\.4s"),
        ("imx8mplus", r"sadalp\s+v\d+\.4s"),
        ("rasp4b", r"vpadal.s16\s+q"),
        ("lambda", r"vmulps.*ymm"),
        ("LINUX_X86_64", r"mulps.*xmm"),
        ("LINUX_X86", r"mulps.*xmm"),
    ],
)
def test_the_inner_loop_is_vector_multiply_adds_without_spills(target, instruction, tmp_path):
    precision = "int8" if re.match("s|vp", instruction) else "bfloat16" if "bf" in instruction else "float32"
    model, options = deep_convolution(precision)
    tile, body = inner_loop(model, target, tmp_path, **options)
    count = len(re.findall(instruction, body))
    assert count and count % (tile.rows * tile.panel // tile.lanes) == 0, body
    assert_no_spills(body)


def test_an_epilogues_constants_do_not_push_totals_out(tmp_path):
    net = Net()
    scores = net.Mul(net.MatMul(net.input("rows", 64), net.input(64, 1500)), 0.125)
    tile, body = inner_loop(net.model(scores), "ml_c4", tmp_path)
    assert (tile.rows, tile.vectors) == (4, 3)  # which takes every register
    assert_no_spills(body)


def assert_no_spills(body):
    spills = [
        line
        for line in body.splitlines()
        if re.search(r"\b([qdv]\d+|[xyz]mm\d+)\b", line) and re.search(r"\b[re]?sp\b", line)
    ]
    assert not spills and not re.search(r"(?m)^\s+(st[rp1]\s+[q{]|vst|v?mov\w+\s+%.mm\d+, .*\()", body), body


@pytest.mark.parametrize(
    ("target", "options", "vectors", "feature"),
    [
        ("LINUX_X86_64", {"mcpu": "skylake-avx512"}, "AVX-512", "avx512bw"),
        ("LINUX_X86_64", {"mattr": ["+avx2"]}, "AVX2", "fma"),
        ("ml_c5", {"mcpu": "ivybridge"}, "AVX", "avx"),
        ("ml_c5", {"mattr": "-avx512f"}, "AVX2", "avx2"),
        ("LINUX_ARM64", {"mcpu": "cortex-a76"}, "NEON", "dotprod"),
        ("LINUX_X86_64", {"mcpu": "alderlake"}, "AVX2", "avxvnni"),
        ("LINUX_X86_64", {"mcpu": "sapphirerapids"}, "AVX-512", "avx512vnni"),
        ("LINUX_ARM_EABIHF", {"mcpu": "cortex-a7", "mattr": ["+neon", "+vfpv4"]}, "NEON", "neon"),
        ("LINUX_ARM_EABIHF", {"mattr": ["-neon"]}, "none", "vfpv3"),
    ],
)
def test_mcpu_and_mattr(target, options, vectors, feature, tmp_path):
    needs = compile_here(quantised(), tmp_path, target, compiler_options=options, verify=False)[1].metadata[
        "Requirements"
    ]
    assert needs["VectorInstructions"] == vectors and feature in needs["CpuFeatures"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("LINUX_ARM64", {"mcpu": "cortex-a533"}, "Did you mean 'cortex-a53'"),
        ("LINUX_ARM64", {"mcpu": "skylake"}, "unknown for aarch64"),
        ("ml_c4", {"mattr": ["+avx22"]}, "Did you mean 'avx2'"),
        ("LINUX_ARM_EABI", {"mcpu": "arm1176jzf-s"}, "lacks vfpv3"),
        ("ANDROID_ARM64", {"ANDROID_PLATFORM": 19}, "API level from 21"),
        ("ml_p3", {"gpu-code": "volta"}, "like 'sm_72'"),
        ("ml_p3", {"gpu-cod": "sm_70"}, "Did you mean 'gpu-code'"),
        ("rasp4", {}, "Did you mean rasp4b"),
    ],
)
def test_bad_options(target, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compile_here(tiny(), tmp_path, target, compiler_options=options)


def test_every_cpu_or_gpu_instance_type_of_sagemaker_up_to_hopper_is_a_name():
    shape = botocore.session.get_session().get_service_model("sagemaker").shape_for("ProductionVariantInstanceType")
    for name in shape.enum:
        family = name.split(".")[1]
        if re.fullmatch(r"[cmrt]\d\w*|[gp][2-5]\w*|g6e?", family) and int(family[1]) <= 7:
            assert find_target(name).name == f"ml_{family}"
    with pytest.raises(InputError, match="closed Neuron compiler"):
        find_target("ml.inf2.8xlarge")


def test_the_linker_works_around_erratum_843419(tmp_path):
    """An ADRP in a page's last two words, and a load through its result two words later."""
    (tmp_path / "code.s").write_text(
        ".text\n.balign 4096\n.globl f\nf: .space 4088\nadrp x0, d\nldr x1, [x1]\nldr x0, [x0, :lo12:d]\nret\n"
        ".data\n.balign 8\nd: .quad 0\n"
    )
    run_cc(find_target("imx8mplus").cpu, ["-shared", tmp_path / "code.s"], tmp_path / "code.so", one_off=True)
    words = np.frombuffer((tmp_path / "code.so").read_bytes(), "<u4")
    (at,) = np.flatnonzero(words == 0xF9400021)
    assert words[at + 1] >> 26 == 0b000101  # a branch, to the load's new place


@pytest.mark.parametrize("target", ["imx8mplus", "LINUX_ARM64", "rasp4b_64"])
def test_kernels_work_around_erratum_835769(target, tmp_path):
    """A 64-bit multiply-add must not follow a memory access."""
    net = Net()
    y = net.Conv(net.input("batch", 20, "height", "width"), net.normal(24, 20, 3, 3), pads=[1] * 4, strides=[2, 2])
    _, listing = assembly(Product, net.model(y), target, tmp_path)
    assert re.search(r"\tmadd\tx", listing) and not re.search(r"\t(ld|st|prf).*\n\t(madd|msub)\tx", listing)
