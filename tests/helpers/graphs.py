"""Small builders: ONNX graphs, and artifacts compiled from them inside the test's own process."""

import ctypes.util
import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from compiler import pipeline
from compiler.codegen.build import Build
from compiler.ir import ops
from compiler.loaders.base import read_source
from compiler.loaders.factory import choose_loader
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.source import LoadSettings
from compiler.onnx_tools.session import open_session
from compiler.request.job import Job
from compiler.runtime import Model
from compiler.targets import Device, find_target, host_cpu, runs_here
from compiler.targets.emulators import qemu_command
from compiler.verify import stage
from compiler.verify.emulator import Emulator
from exported_tests import assert_same, export

HOSTILE = '</td><script>document.title="run"</script><img src=x onerror=alert(1)> & $body "\''


class Net:
    """`net.Conv(x, weights, pads=...)` adds a node and returns its output's name. Arrays become weights."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.feeds = [], [], [], {}

    def normal(self, *shape, dtype="float32"):
        return np.asarray(self.random.standard_normal(shape), dtype)

    def input(self, *shape, name=None, value=None, dtype="float32"):
        name = name or f"x{len(self.inputs)}"
        if value is not None:
            value = np.asarray(value)
            shape, dtype = shape or value.shape, value.dtype
        elif all(isinstance(extent, int) for extent in shape):
            value = self.normal(*shape, dtype=dtype)
        self.feeds[name] = value
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.float32(operand) if isinstance(operand, float) else operand
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)

        def add(*operands, outputs=1, name=None, **attributes):
            name = name or f"{kind}_{len(self.nodes)}"
            results = [f"{name}:{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(kind, list(map(self._name, operands)), results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        results = map(helper.make_empty_tensor_value_info, outputs)
        graph = helper.make_graph(self.nodes, "test", self.inputs, list(results), self.weights)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def classifier(seed=0, batch="batch"):
    """Input `image` [batch, 3, 12, 12]; outputs probabilities and features."""
    net = Net(seed=seed)
    x = net.Relu(net.Conv(net.input(batch, 3, 12, 12, name="image"), net.normal(16, 3, 3, 3) / 5, pads=[1] * 4))
    features = net.Flatten(net.GlobalAveragePool(x), name="features")
    return net.model(net.Softmax(net.MatMul(features, net.normal(16, 5)), name="scores"), features)


def transformer():
    """One block of attention, from `ids` [batch, length] under 10."""
    net = Net()
    x = net.Gather(net.normal(10, 24), net.input("batch", "length", name="ids", dtype="int64"), name="embed")
    q, k, v = (net.MatMul(x, net.normal(24, 24) / 5) for _ in range(3))
    mixed = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    y = net.LayerNormalization(net.Add(x, mixed), net.normal(24), net.normal(24))
    return net.model(net.Mul(y, net.Erf(net.MatMul(y, net.normal(24, 24) / 5))))


def quantised(channels=8, filters=12):
    """Two convolutions between QuantizeLinear and DequantizeLinear, as ONNX's quantiser writes them."""
    net, zero = Net(), np.int8(-3)
    x = net.DequantizeLinear(net.QuantizeLinear(net.input(1, channels, 12, 14), 0.03, zero), 0.03, zero)
    for depth in (channels, filters):
        steps = net.random.integers(-127, 128, (filters, depth, 3, 3), np.int8)
        steps[:, 0, 0, 0] = 127
        weights = net.DequantizeLinear(steps, net.random.uniform(0.001, 0.002, filters).astype("f4"), axis=0)
        y = net.Conv(x, weights, net.normal(filters), pads=[1] * 4)
        x = net.DequantizeLinear(net.QuantizeLinear(y, 0.04, zero), 0.04, zero)
    return net.model(x)


def tiny(factor=2.0):
    net = Net()
    return net.model(net.Mul(net.input("batch", 4, name="x"), factor, name="y"))


def shaped_like(target):
    """That target's vector width, registers and caches, in instructions that run here."""
    row = find_target(target)
    return row.for_cpu(row.cpu.in_instructions_of(host_cpu()))


def gpu_like(target):
    """That target's GPU kernels, on this machine's OpenCL device. NEO_TEST_TARGET names a real one instead."""
    if "NEO_TEST_TARGET" in os.environ:
        return find_target(os.environ["NEO_TEST_TARGET"])
    needs_opencl()
    row = shaped_like(target)
    return replace(row, gpu=replace(row.gpu, device=Device.OPENCL))


def needs_qemu(target):
    if not qemu_command(find_target(target).cpu):
        pytest.skip(f"needs qemu-user and the C library for {target}")


def needs_opencl():
    if not any(Path("/etc/OpenCL/vendors").glob("*.icd")) or not ctypes.util.find_library("OpenCL"):
        pytest.skip("needs OpenCL, such as Debian's pocl-opencl-icd and ocl-icd-libopencl1")


def compile_here(model, folder, target="host", **options):
    """Returns the unpacked artifact, and the pipeline's result."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    job = Job.create(folder / "model.onnx", target=target if isinstance(target, str) else None, **options)
    job = job if isinstance(target, str) else replace(job, target=target)
    return folder / "artifact", pipeline.compile_job(job, folder, lambda *progress: None)


@contextmanager
def watching_builds():
    """Yields a list that gets the build of each entry at the best level, with its final graph and its program."""
    builds = []
    with mock.patch.object(stage, "verify", wraps=stage.verify) as verify:
        yield builds
    (best, *_), folder = verify.call_args.args[2:4]
    builds += [Build(*entry, best.target, folder) for entry in zip(best.graphs, best.programs, strict=True)]


def build_here(model, folder, target="host", **options):
    """Returns the build, and the pipeline's result."""
    with watching_builds() as builds:
        _, result = compile_here(model, folder, target, **options)
    return builds[0], result


def computing_steps(build):
    """The kind of each of its nodes that does more than name a layout, with the operations in its formula."""
    steps = [(type(node.op).__name__, {part.op for part in node.formula_parts()}) for node in build.graph.nodes]
    return [step for step in steps if step[0] not in ("Reshape", "Slice", "Transpose")]


def imported(model):
    """The model's graph before any pass."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        converted = pipeline.convert(Job.create(Path(folder, "model.onnx")), Path(folder), lambda *progress: None)
        return converted.take_graph(None)


def operators(graph, kind):
    return [node.op for node in graph.walk() if isinstance(node.op, kind)]


def instructions(graph):
    """The names of the dot-product instructions that its products use, one for each product."""
    return [op.instruction.name for op in operators(graph, ops.Conv | ops.MatMul) if op.instruction]


def compile_file(path, **options):
    """Compiles any model, with verification, and returns it loaded, with the pipeline's result."""
    with tempfile.TemporaryDirectory() as folder:
        result = pipeline.compile_job(Job.create(path, **options), Path(folder), lambda *progress: None)
        return Model(Path(folder, "artifact")), result


def load(model, target="host", **options):
    with tempfile.TemporaryDirectory() as folder:
        return Model(compile_here(model, folder, target, verify=False, **options)[0], threads=3)


def reference(model, feeds):
    return open_session(model.SerializeToString()).run(None, feeds)


def assert_close(actual, expected, name=""):
    """To a tabular library's outputs, whose float types vary between its versions."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape, name
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=name)


def assert_matches(net, outputs, *feeds, target=None, rtol=1e-4, **options):
    """Our artifact and ONNX Runtime agree on every output. NEO_TEST_TARGET moves the test to a GPU or an emulator.

    With NEO_TEST_EXPORT, a test for CUDA is not run, but saved in that folder for a machine that has the GPU.
    """
    model, target = net.model(*outputs), target or find_target(os.environ.get("NEO_TEST_TARGET", "host"))
    with tempfile.TemporaryDirectory() as work:
        folder, result = compile_here(model, work, target, verify=False, **options)
        if "NEO_TEST_EXPORT" in os.environ and result.metadata["Requirements"]["TargetDeviceType"] == "gpu":
            cases = [(inputs, reference(model, inputs)) for inputs in feeds or [net.feeds]]
            export(folder, cases, rtol, Path(os.environ["NEO_TEST_EXPORT"]))
            return
        types = [output["dtype"] for output in result.metadata["Model"]["Outputs"]]
        ours = Model(folder, threads=3) if runs_here(target.cpu) else Emulator(target.cpu, folder, types, Path(work))
        for inputs in feeds or [net.feeds]:
            assert_same(outputs, ours.run(inputs), reference(model, inputs), rtol)


def convert_file(path, **options):
    """A loader's graph, run without compiling it: a quick way to test a conversion."""
    source = read_source(choose_loader([Path(path)], None, options.pop("input_shape", None)), LoadSettings(**options))
    reference = open_converted_reference(source.graph, "the source")
    return lambda rows: reference.run({source.inputs[0].name: rows})
