"""OpenCL on a real driver, and the CUDA launcher against a stand-in. `test_kernels.py` covers the schedules."""

import ctypes
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from skl2onnx import to_onnx

import estimators
from commands import python
from compiler.errors import InputError, VerificationError
from compiler.gpu import nvrtc, text
from compiler.runtime import Model, ModelError
from compiler.runtime.self_test import self_test
from compiler.targets import host_cpu
from compiler.toolchain.zig import run_cc
from compiler.verify import runners
from graphs import (
    Net,
    assert_matches,
    classifier,
    compile_here,
    load,
    needs_opencl,
    shaped_like,
    tiny,
    transformer,
)

RUN = """if True:
    import sys, numpy as np
    from compiler.runtime import Model, ModelError
    try:
        with Model(sys.argv[1]) as model:
            for rows in (100, 100, 100, 300, 100):
                print("run", rows, flush=True)
                model.run(np.full((rows, 4), rows, "f4"))
    except ModelError as error:
        print("error", error)
"""


@pytest.fixture
def opencl():
    needs_opencl()
    return shaped_like("rk3399")


def test_an_opencl_artifact(opencl, tmp_path):
    folder, result = compile_here(transformer(), tmp_path, opencl)
    assert result.metadata["Requirements"]["TargetDeviceType"] == "opencl"
    assert result.metadata["Verification"]["Mode"] == "native" and self_test(folder)
    with Model(folder) as model:
        with pytest.raises(ModelError, match="index is out of range in layer 'embed'"):
            model.run(np.array([[1, 99]]))
        assert np.isfinite(model.run(np.array([[1, 9]]))[0]).all()
        products = [seconds for _, seconds, operations in model._profile(np.array([[1, 9]]), 1) if operations]
        assert len(products) == 3 and min(products) > 0  # the projections, the attention, and the last layer
    runtime = ctypes.CDLL(str(folder / "libdlr.so"))
    assert runtime.GetDLRDeviceType(bytes(folder)) == 4
    assert runtime.CreateDLRModel(ctypes.byref(ctypes.c_void_p()), bytes(folder), 1, 0) == -1


def test_types_and_loops(opencl):
    net = Net()
    a, b = net.input(value=np.array([7, -7, 0, -128, 5], "i1")), net.input(value=np.array([2, 2, -3, 1, -1], "i1"))
    half = net.input(3, 5, dtype="float16")
    outputs = [net.Div(a, b), net.Mod(a, b), net.Mul(a, a), net.Less(a, b), net.Cast(half, to=6), net.Abs(half)]
    assert_matches(net, [*outputs, net.CumSum(net.input(4, 3), np.array(0))], target=opencl)
    with pytest.raises(ModelError, match="divided by zero"):
        load(net.model(outputs[0]), opencl).run({**net.feeds, b: np.zeros(5, "i1")})


def test_a_broken_gpu_kernel_fails_a_cuda_job(opencl, tmp_path, monkeypatch):
    result = compile_here(classifier(), tmp_path, "jetson_nano")[1]
    assert result.metadata["Requirements"]["TargetDeviceType"] == "gpu" and "self-test" in result.notes[0]
    assert "GPU kernels were checked in a twin" in result.notes[1]
    monkeypatch.setitem(text._FLOAT, "maximum", "{0}")
    with pytest.raises(VerificationError):
        compile_here(classifier(), tmp_path, "jetson_nano")


def test_without_any_gpu_driver_the_summary_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "_on_gpu", lambda folder: None)
    result = compile_here(tiny(), tmp_path, "LINUX_X86_64_NVIDIA")[1]
    assert result.metadata["Verification"]["Mode"] == "host-twin" and "NOT run" in result.notes[-1]


def test_a_forest_is_built_for_the_cpu_and_answers_to_every_device(tmp_path):
    model = to_onnx(estimators.fit("boosting"), estimators.unseen_rows()[:1])
    folder, result = compile_here(model, tmp_path, shaped_like("jetson_nano"))
    assert result.metadata["Requirements"]["TargetDeviceType"] == "cpu"
    assert "built for this device's CPU" in result.notes[0]
    runtime, handle = ctypes.CDLL(str(folder / "libdlr.so")), ctypes.byref(ctypes.c_void_p())
    for device, status in ((1, 0), (2, 0), (4, 0), (3, -1), (8, -1)):
        assert runtime.CreateDLRModel(handle, bytes(folder), device, 0) == status
        runtime.DeleteDLRModel(handle)


def test_cuda_options_and_the_extra(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"sm_37 is not supported.*sm_53"):
        compile_here(tiny(), tmp_path, "ml_p3", compiler_options={"gpu_code": "sm_37"})
    old = {"gpu-code": "sm_72", "cuda-ver": "10.2", "trt-ver": "7.1.3"}
    result = compile_here(tiny(), tmp_path, "LINUX_X86_64_NVIDIA", compiler_options=old, verify=False)[1]
    assert "'trt-ver' has no effect" in result.notes[0] and not (tmp_path / "objects/image1").exists()
    nvrtc.library.cache_clear()
    monkeypatch.setattr(nvrtc, "PACKAGE", "not-installed")
    with pytest.raises(InputError, match=r"pip install 'neo-compile\[cuda\]'"):
        compile_here(tiny(), tmp_path, "ml_p3")


@pytest.fixture(scope="module")
def driver_calls(tmp_path_factory):
    """Runs a model of two kernels on the stand-in, and returns the lines that it printed."""
    folder = tmp_path_factory.mktemp("cuda")
    for name, flags in {"recent": [], "cuda9": ["-DBEFORE_GRAPHS"]}.items():
        (folder / name).mkdir()
        source = Path(__file__).with_name("cuda_stand_in.c")
        run_cc(host_cpu(), ["-shared", "-fPIC", "-O1", *flags, source], folder / name / "libcuda.so.1")
    net = Net()
    model = net.model(net.Softmax(net.Softmax(net.input("batch", 4))))
    artifact = compile_here(model, folder, shaped_like("jetson_orin"), verify=False)[0]

    def calls(driver="recent", **settings):
        return python(RUN, artifact, env={"LD_LIBRARY_PATH": str(folder / driver), **settings}).splitlines()

    return calls


def by_run(calls):
    starts = [number for number, call in enumerate(calls) if call.startswith("run")]
    return [calls[start + 1 : stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def assert_everything_was_released(calls):
    count = Counter(call.split()[0] for call in calls)
    assert count["cuDevicePrimaryCtxRetain"] == calls.count("cuDevicePrimaryCtxRelease 0")
    assert count["cuStreamCreate"] == count["cuStreamDestroy_v2"]
    assert count["cuGraphCreate"] == count["cuGraphDestroy"]
    return count


def test_a_repeated_shape_is_one_graph_and_only_inputs_and_outputs_travel(driver_calls):
    calls = driver_calls()
    first, second, third, larger, again = by_run(calls)
    assert "cuLaunchKernel 100" in first and "cuLaunchKernel 300" in larger
    assert [call for call in second if "Node" in call] == ["cuGraphAddKernelNode 0", "cuGraphAddKernelNode 1"]
    assert [call for call in third if "Synchronize" not in call] == [
        *("cuMemcpyHtoDAsync_v2 1600", "cuGraphLaunch 0"),
        *("cuMemcpyDtoHAsync_v2 1600", "cuMemcpyDtoHAsync_v2 4"),
    ]
    # The larger batch moved the memory whose addresses the graph held.
    assert "cuGraphExecDestroy 0" in larger and "cuGraphInstantiate 0" in again
    count = assert_everything_was_released(calls)
    assert count["cuMemAlloc_v2"] == count["cuMemFree_v2"] and count["cuModuleLoadData"] == count["cuModuleUnload"] == 1
    assert count["cuMemAllocHost_v2"] == count["cuMemFreeHost"] and count["cuGraphExecDestroy"] == 2


def test_a_driver_without_graphs_launches_each_kernel(driver_calls):
    assert "cuLaunchKernel 100" in by_run(driver_calls("cuda9"))[2]


def test_an_old_driver_gets_ptx(driver_calls):
    calls = driver_calls(STAND_IN_OLD="1")
    assert [call for call in calls if "LoadData" in call] == ["cuModuleLoadData 1", "cuModuleLoadData 0"]
    assert "cuLaunchKernel 300" in calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("cuInit", "There is no CUDA device"),
        ("cuModuleLoadData", "cannot load the model's kernels"),
        ("cuMemAlloc_v2", "CUDA failed in cuMemAlloc_v2: out of memory"),
        ("cuLaunchKernel", "CUDA failed in cuLaunchKernel"),
        ("cuMemAllocHost_v2", "CUDA failed in cuMemAllocHost_v2: out of memory"),
        ("cuGraphAddKernelNode", "CUDA failed in cuGraphAddKernelNode"),
        ("cuGraphInstantiate", "CUDA failed in cuGraphInstantiate"),
    ],
)
def test_a_failing_driver_gives_an_error(driver_calls, function, message):
    calls = driver_calls(STAND_IN_FAILS=function)
    assert message in next(call for call in calls if call.startswith("error"))
    assert_everything_was_released(calls)
