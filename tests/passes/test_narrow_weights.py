"""Weights keep their file's width in the artifact, are stored once, and give ONNX Runtime's answers."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from compiler.runtime import Model
from graphs import Net, assert_same, build_here, reference, shaped_like

ROWS = ["ml_c5", "ml_c4", "ml_c6g"]


def stored_bytes(net, outputs, folder, *feeds, row="ml_c4", l2_kib=64):
    """Checks the answers, and returns the size of the weights and the build."""
    target = shaped_like(row)
    model = net.model(*outputs)
    built, _ = build_here(model, folder, replace(target, cpu=target.cpu.with_caches(8, l2_kib)), verify=False)
    for threads in (1, 3):
        for inputs in feeds or [net.feeds]:
            assert_same(outputs, Model(built.folder, threads).run(inputs), reference(model, inputs))
    return (built.folder / "compiled.params").stat().st_size - 4096, built


def rows_of(net, depth):
    return [{"x": net.normal(rows, depth)} for rows in (1, 2, 7, 50)]


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize(("depth", "columns", "group", "zeros"), [(512, 256, 32, False), (400, 211, 128, True)])
def test_four_bit_weights(row, depth, columns, group, zeros, seed, tmp_path):
    net = Net(21, seed)
    groups = -(-depth // group)
    packed = net.random.integers(0, 256, (columns, groups, group // 2), np.uint8)
    scales = net.random.uniform(0.01, 0.02, columns * groups).astype("f4")
    zero = [net.random.integers(0, 256, columns * -(-groups // 2), np.uint8)] if zeros else []
    settings = {"K": depth, "N": columns, "bits": 4, "block_size": group, "domain": "com.microsoft"}
    y = net.MatMulNBits(net.input("rows", depth, name="x"), packed, scales, *zero, **settings)
    size, _ = stored_bytes(net, [y], tmp_path, *rows_of(net, depth), row=row)
    assert size < 1.2 * (packed.nbytes + scales.nbytes)


def narrow(net, kind, *shape, axis=0):
    """Weights as a file of that kind holds them, and their bytes."""
    if kind in ("float16", "bfloat16"):
        stored = (net.normal(*shape) / 8).astype(getattr(ml_dtypes, kind, kind))
        return net.Cast(stored, to=TensorProto.FLOAT), stored.nbytes
    limits = ml_dtypes.iinfo(kind)
    stored, zero = (net.random.integers(limits.min, limits.max + 1, n).astype(kind) for n in (shape, shape[axis]))
    scales = net.random.uniform(0.001, 0.002, shape[axis]).astype("f4")
    return net.DequantizeLinear(stored, scales, zero, axis=axis), stored.size * limits.bits // 8 + 5 * shape[axis]


KINDS = ["int8", "uint8", "int4", "float16", "bfloat16"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("l2_kib", [64, 4096])
def test_a_matrix_is_widened_in_the_kernel_or_at_load(kind, l2_kib, seed, tmp_path):
    net = Net(21, seed)
    weights, size = narrow(net, kind, 250, 300)
    y = net.Gemm(net.input("rows", 300, name="x"), weights, transB=1)
    stored, built = stored_bytes(net, [y], tmp_path, *rows_of(net, 300), l2_kib=l2_kib)
    assert stored < 1.2 * size and bool(built.program.preparation) == (l2_kib == 4096)


@pytest.mark.parametrize("kind", KINDS)
def test_a_convolution_is_widened_at_load(kind, seed, tmp_path):
    net = Net(21, seed)
    weights, size = narrow(net, kind, 96, 40, 3, 3)
    y = net.Conv(net.input(2, 40, 9, 8), weights, strides=[2, 2], pads=[1] * 4)
    stored, built = stored_bytes(net, [y], tmp_path)
    assert stored < 1.2 * size and built.program.preparation


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_stays_narrow(kind, seed, tmp_path):
    net = Net(21, seed)
    table, size = narrow(net, kind, 500, 64)
    y = net.Gather(table, net.input(value=np.array([[0, 499, -1], [7, 7, -500]])))
    assert stored_bytes(net, [y], tmp_path)[0] < 1.2 * size


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("written_twice", [False, True])
def test_a_tied_embedding_is_stored_once(row, written_twice, tmp_path):
    net = Net()
    table = net.normal(1003, 48)
    shared = net.Identity(table)
    hidden = net.Tanh(net.Gather(shared, net.input("batch", "length", name="ids", dtype="int64")))
    logits = net.MatMul(hidden, table.T.copy() if written_twice else net.Transpose(shared))
    size, built = stored_bytes(net, [logits], tmp_path, {"ids": np.array([[0, 1002, -1, 500]])}, row=row)
    assert size < 1.1 * table.nbytes
    with pytest.raises(RuntimeError, match="index is out of range"):
        Model(built.folder).run(np.array([[1003]]))


def test_products_of_different_heights_share_their_weights(tmp_path):
    net = Net()
    weights = net.normal(128, 200)
    outputs = [net.MatMul(net.input(rows, 128), weights) for rows in (1, 3, 200)]
    assert stored_bytes(net, outputs, tmp_path)[0] < 1.2 * weights.nbytes
