"""Seeded property tests of what is done only for speed, against ONNX's evaluator, which is plain numpy."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from compiler.ir import ops
from compiler.kernels.bands import Bands
from compiler.kernels.elementwise import Elementwise
from compiler.passes import specialise
from compiler.runtime import Model
from compiler.targets import find_target, runs_here
from compiler.verify.emulator import Emulator
from graphs import Net, assert_same, build_here, instructions, needs_qemu, operators, shaped_like

ROWS = ["ml_c5", "ml_c4", "ml_c6g"]


def cramped(row):
    """With caches so small that small models are cut into bands."""
    target = shaped_like(row)
    return replace(target, cpu=target.cpu.with_caches(8, 64))


def pick(net, choices):
    return choices[net.random.integers(len(choices))]


def runners(target, artifact, outputs, folder):
    if runs_here(target.cpu):
        return [Model(artifact, threads) for threads in (1, 3, 11)]
    return [Emulator(target.cpu, artifact, ["float32"] * outputs, folder)]


def plain_convolution(image, weights, pads):
    """In float64. It also gives the sum of the terms' magnitudes, which bounds what rounding can do."""
    padded = np.pad(image.astype("f8"), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    with np.errstate(invalid="ignore"):
        pairs = [(windows, weights), (np.abs(windows), np.abs(weights))]
        return [np.einsum("ncyxij,fcij->nfyx", *pair, optimize=True) for pair in pairs]


def check(net, outputs, target, folder, *feeds, rtol=1e-4, **options):
    """Returns the build."""
    model = net.model(*outputs)
    built, _ = build_here(model, folder, target, verify=False, **options)
    evaluator = ReferenceEvaluator(model)
    ways = runners(target, built.folder, len(outputs), folder)
    for inputs in feeds or [net.feeds]:
        expected = evaluator.run(None, inputs)
        for runner in ways:
            assert_same(outputs, runner.run(inputs), expected, rtol)
    return built


def winograd_sides(built):
    return [op.winograd for op in operators(built.graph, ops.Conv)]


def calls_of(built, kind):
    return [call for call in built.program.calls() if isinstance(call.kernel, kind)]


def conv(net, x, channels, filters, size=1, groups=1, **geometry):
    weights = net.normal(filters, channels // groups, size, size) / np.float32(size * np.sqrt(channels // groups))
    return net.Conv(x, weights, net.normal(filters), group=groups, **geometry)


@pytest.mark.parametrize("row", ROWS)
def test_winograd(row, seed, tmp_path):
    net = Net(seed=[seed, ROWS.index(row)])
    outputs = []
    for batch, sides, widths in [(1, range(29, 50), [33, 48, 70]), (2, range(9, 17), [64, 65]), (1, [10], [131])]:
        channels, filters, pads = pick(net, widths), pick(net, widths), [pick(net, [0, 1, 1, 2]) for _ in range(4)]
        x = net.input(batch, channels, pick(net, sides), pick(net, sides))
        outputs.append(net.Relu(conv(net, x, channels, filters, 3, pads=pads)))
    outputs.append(net.Add(conv(net, x, channels, channels, 3, pads=[1] * 4), x))
    built = check(net, outputs, cramped(row), tmp_path)
    assert winograd_sides(built).count(0) <= 1 and 4 in winograd_sides(built) and calls_of(built, Bands)


def test_winograd_on_a_free_image(tmp_path):
    net = Net()
    y = conv(net, net.input("batch", 40, "height", "width", name="x"), 40, 36, 3, pads=[1] * 4)
    feeds = ({"x": net.normal(n, 40, h, w)} for n, h, w in [(1, 1, 1), (3, 6, 13), (1, 45, 31)])
    assert winograd_sides(check(net, [y], shaped_like("ml_c4"), tmp_path, *feeds)) == [4]


@pytest.mark.parametrize("row", ROWS)
def test_winograd_keeps_an_outlier_to_the_windows_that_hold_it(row, seed, tmp_path):
    """Each pixel of the output is judged by its own window's scale, and by no larger one."""
    net = Net(seed=[seed, ROWS.index(row)])
    layers = []
    for batch, channels, sides in [(1, pick(net, [33, 70]), range(29, 40)), (2, 131, range(5, 8))]:
        x = net.input(batch, channels, pick(net, sides), pick(net, sides))
        units = np.float32(10.0 ** net.random.integers(-3, 4, (channels, 1, 1)))
        weights, pads = net.normal(pick(net, [40, 67]), channels, 3, 3) / units, net.random.integers(0, 4, 4).tolist()
        layers.append((x, units, weights, pads, net.Conv(x, weights, pads=pads)))
    target = cramped(row)
    built, _ = build_here(net.model(*(layer[-1] for layer in layers)), tmp_path, target, verify=False)
    assert 0 not in winograd_sides(built)
    runner = runners(target, built.folder, 2, tmp_path)[-1]

    for fill in (np.nan, np.inf, -3.4e38, 1e20, -1e7, 0.0):
        feeds, expected = {}, []
        for x, units, weights, pads, _ in layers:
            image = feeds[x] = net.normal(*net.feeds[x].shape) * units
            top, left = net.random.integers(0, 4, 2)
            image[..., top : top + 4, left : left + 5] = fill
            image.flat[net.random.integers(0, image.size, 4)] = fill
            expected.append(plain_convolution(image, weights, pads))
        for actual, (exact, scale) in zip(runner.run(feeds), expected, strict=True):
            fits = scale < 1e38  # beyond that, the order of a sum decides whether it overflows
            assert (np.abs(actual[fits] - exact[fits]) <= 1e-4 * scale[fits]).all(), fill
            assert np.isnan(actual[np.isnan(scale)]).all() and not np.isfinite(actual[np.isinf(scale)]).any()


def test_winograd_stores_the_taps_and_transforms_them_once(tmp_path):
    net = Net()
    weights = net.normal(64, 64, 3, 3) / 24
    shared = net.Identity(weights)
    y = net.Conv(net.Conv(net.input(1, 64, 32, 32), shared, pads=[1] * 4), shared, pads=[1] * 4)
    built = check(net, [y], shaped_like("ml_c4"), tmp_path)
    assert winograd_sides(built) == [4, 4] and len(built.program.preparation) == 1
    assert (built.folder / "compiled.params").stat().st_size < 1.1 * weights.nbytes


@pytest.mark.parametrize("row", ROWS)
def test_layers_in_bands(row, seed, tmp_path):
    net = Net(seed=[seed, ROWS.index(row)])

    def geometry(size):
        dilation = pick(net, [1, 1, 2])
        pads = [pick(net, range((size - 1) * dilation + 1)) for _ in range(4)]
        return {"strides": [pick(net, [1, 2]), pick(net, [1, 2])], "dilations": [dilation] * 2, "pads": pads}

    def block(x, channels, size, **geometry):
        wide = pick(net, [19, 24, 33])
        y = conv(net, net.Relu(conv(net, x, channels, wide)), wide, wide, size, wide, **geometry)
        return conv(net, net.Sigmoid(y), wide, channels)

    x = net.input(2, 5, pick(net, range(61, 90)), pick(net, range(17, 24)))
    stem = conv(net, net.input(1, 3, pick(net, range(170, 190)), 47), 3, 24, 5, strides=[2, 2], pads=[2, 1, 2, 3])
    outputs = [
        net.Add(block(x, 5, 3, pads=[1] * 4), x),
        conv(net, conv(net, x, 5, 20), 20, 3, pads=[0, 0, 3, 1]),
        conv(net, net.Mul(excited := conv(net, x, 5, 20), net.GlobalAveragePool(excited)), 20, 3, 3, pads=[1] * 4),
        block(x, 5, size := pick(net, [2, 3, 5]), **geometry(size)),
        conv(net, net.MaxPool(stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 24, 7, 3, pads=[1] * 4),
    ]
    assert len(operators(check(net, outputs, cramped(row), tmp_path).graph, ops.Chain)) >= 2


def test_bands_of_a_free_image(tmp_path):
    net = Net()
    y = conv(net, net.input("batch", 3, "height", 40, name="x"), 3, 16, 3, strides=[1, 2], pads=[1] * 4)
    y = conv(net, conv(net, y, 16, 16, 3, 16, pads=[1] * 4), 16, 16, 3, 16, strides=[2, 2], pads=[1] * 4)
    feeds = ({"x": net.normal(n, 3, h, 40)} for n, h in [(1, 1), (2, 2), (3, 7), (1, 50)])
    assert operators(check(net, [y], cramped("ml_c4"), tmp_path, *feeds).graph, ops.Chain)


@pytest.mark.parametrize("row", ROWS)
def test_attention(row, seed, tmp_path):
    net = Net(seed=[seed, ROWS.index(row)])
    heads, queries, keys, depth = (
        pick(net, [1, 3]),
        pick(net, [50, 97, 131]),
        pick(net, [9, 70, 197]),
        pick(net, [5, 32]),
    )
    q, k = net.input(2, heads, queries, depth), net.Transpose(net.input(2, keys, heads, depth), perm=[0, 2, 3, 1])
    scores = net.Add(net.Div(net.MatMul(q, k), 3.0), net.input(2, 1, pick(net, [1, queries]), keys))
    weights = net.Softmax(scores)
    mixed = net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), net.input(heads, keys, width := pick(net, [7, 40])))
    y = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, queries, heads * width])
    assert len(check(net, [y], cramped(row), tmp_path).program.calls()) == 1


@pytest.mark.parametrize("row", ROWS)
def test_transposing_copies(row, seed, tmp_path):
    net = Net(seed=[seed, ROWS.index(row)])
    shapes = [[pick(net, [4, 5, 8, 13, 16, 35]) for _ in range(3)] for _ in range(3)]
    orders = ([0, 2, 1], [2, 1, 0], [2, 0, 1])
    outputs = [net.Transpose(net.input(*shape), perm=order) for shape, order in zip(shapes, orders, strict=True)]
    outputs.append(net.Transpose(net.input("rows", "columns", name="free")))
    feeds = (net.feeds | {"free": net.normal(*shape)} for shape in [(1, 1), (9, 26), (16, 3)])
    check(net, outputs, shaped_like(row), tmp_path, *feeds, rtol=0)


def test_only_a_dead_residual_is_overwritten(tmp_path):
    net = Net()
    x = y = conv(net, net.input("batch", 5, 9, 7, name="x"), 5, 19)
    for _ in range(3):
        y = net.Relu(net.Add(conv(net, conv(net, y, 19, 6), 6, 19), y))
    y = net.Add(conv(net, y, 19, 19, 3, pads=[1] * 4), y)
    built = check(
        net,
        [net.Mul(y, net.GlobalMaxPool(net.Mul(x, y)))],
        shaped_like("ml_c4"),
        tmp_path,
        {"x": net.normal(3, 5, 9, 7)},
    )
    calls = [[view.buffer for view in call.arguments] for call in built.program.calls()]
    assert sum(buffers[-1] in buffers[:-1] for buffers in calls) == 2


def test_concatenations_are_written_in_place(tmp_path):
    net = Net()
    x = net.input(2, 6, 9, 7)
    a, b, c = (net.Relu(conv(net, x, 6, filters)) for filters in (5, 17, 3))
    joined = net.Concat(net.Concat(a, b, axis=1), c, a, axis=1)
    outputs = [net.GlobalAveragePool(conv(net, joined, 30, 4)), net.GlobalMaxPool(b)]
    built = check(net, outputs, shaped_like("ml_c4"), tmp_path)
    assert len(calls_of(built, Elementwise)) == 2  # the input's layout, and the second place of `a`


@pytest.mark.parametrize(
    ("row", "dtype", "largest", "instruction"),
    [
        ("ml_c4", "uint8", 127, "pmaddwd"),
        ("ml_c4", "int8", 64, "pmaddubsw"),
        ("ml_c4", "uint8", 200, "pmaddwd"),
        ("ml_c6i", "int8", 127, "vpdpbusd"),
        ("ml_c6g", "uint8", 127, "sdot"),
        ("MACOS_ARM64", "int8", 127, "sdot"),
        ("rasp4b_64", "uint8", 127, "smlal"),
    ],
)
def test_integer_products_are_exact(row, dtype, largest, instruction, seed, tmp_path, monkeypatch):
    """Integers this small are exact in float32 too, so the two ways must agree to the bit."""
    net, target, cpu = Net(21, seed), find_target(row), find_target(row).cpu
    zero, limits = np.array(net.random.integers(1, 100), dtype), np.iinfo(dtype)
    if row in ("ml_c6g", "rasp4b_64"):
        needs_qemu(row)
    elif not runs_here(target.cpu):  # as a twin does: the target's program, in this machine's instructions
        monkeypatch.setattr(
            "compiler.codegen.placement.specialise", lambda graph, _, *rest: specialise(graph, cpu, *rest)
        )
        target = shaped_like(row)

    def bytes_in(*shape):
        value = net.random.choice(np.r_[limits.min : limits.max, [limits.max] * 100].astype(dtype), shape)
        return net.DequantizeLinear(net.input(value=value), 0.5, zero)

    def weights(*shape):
        steps = net.random.integers(-min(largest, 127), largest + 1, shape).astype("int8" if largest < 128 else "int16")
        steps.flat[:2] = largest
        return net.DequantizeLinear(steps, 0.25)

    shared = bytes_in(2, 20, 7, 5)
    outputs = [
        net.Add(net.Conv(shared, weights(20, 20, 3, 3), pads=[1] * 4), shared),
        net.Conv(shared, weights(30, 20, 1, 1), strides=[2, 2]),
        net.Conv(bytes_in(1, 72, 15, 14), weights(65, 72, 3, 3), pads=[2, 0, 1, 1]),
        net.Conv(bytes_in(1, 8, 9), weights(34, 4, 3), pads=[1, 1], group=2, dilations=[2]),
        net.Conv(shared, weights(20, 1, 3, 3), pads=[1] * 4, group=20),
        net.Conv(bytes_in(2, 37, 9, 21), weights(37, 1, 5, 5), pads=[2, 0, 1, 3], group=37, strides=[2, 2]),
        net.MatMul(net.Transpose(bytes_in(3, 36, 11), perm=[0, 2, 1]), weights(36, 17)),
    ]
    floats = net.normal(8, 5).round(3) * 1024 // 1
    unsuitable = [net.MatMul(bytes_in(3, 7), weights(7, 5)), net.MatMul(bytes_in(3, 8), floats)]
    planes, pixels = bytes_in(2, 3, 9, 37), net.Transpose(bytes_in(1, 6, 8, 7), perm=[0, 3, 1, 2])
    images = [
        net.Conv(planes, weights(9, 3, 5, 5), pads=[2] * 4, strides=[2, 2]),
        net.Conv(pixels, weights(5, 7, 1, 1)),
    ]
    (unsuitable if instruction == "smlal" else outputs).extend(images)
    built = check(net, outputs + unsuitable, target, tmp_path, rtol=0)
    assert len(instructions(built.graph)) == len(outputs) and instruction in instructions(built.graph)
    assert instruction != "pmaddwd" or 2 in winograd_sides(built)


def test_quantised_data_stays_in_bytes_between_layers(tmp_path):
    net = Net(21)

    def rounded(x):
        return net.DequantizeLinear(net.QuantizeLinear(x, 2.0**-3, np.uint8(100)), 2.0**-3, np.uint8(100))

    def layer(x, channels=16, size=1, **geometry):
        steps = net.random.integers(-60, 60, (16, channels, size, size), np.int8)
        return rounded(net.Conv(x, net.DequantizeLinear(steps, 2.0**-7), **geometry))

    x = rounded(net.MaxPool(layer(rounded(net.input(1, 16, 12, 12))), kernel_shape=[2, 2]))
    y = rounded(net.Add(layer(x), layer(layer(x, 1, 3, group=16, pads=[1] * 4))))
    built = check(net, [layer(rounded(net.Add(layer(y), y)))], find_target("host"), tmp_path, rtol=0)
    stored = [node.output.dtype for node in built.graph.nodes if isinstance(node.op, ops.Conv | ops.Pool)]
    assert stored == ["uint8"] * 6 + ["float32"]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_an_activations_bounds_join_the_quantisers(dtype, seed, tmp_path):
    net = Net(21, seed)
    x, outputs = net.input(value=np.arange(-700, 700, dtype="f4").reshape(2, -1) / 4), []
    for low, high in np.sort(net.random.integers(-600, 600, (8, 2)).astype("f4") / 4):
        grid = 1.0, np.array(net.random.integers(0, 100), dtype)
        steps = net.QuantizeLinear(net.Clip(x, low, high), *grid)
        outputs += [steps, net.DequantizeLinear(net.QuantizeLinear(net.Relu(x), *grid), *grid)]
    check(net, outputs, shaped_like("ml_c4"), tmp_path, rtol=0)
