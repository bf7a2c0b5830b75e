"""The TensorFlow sweep's table of cases, and those for arithmetic, reductions and neural layers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from compiler.loaders.tensorflow.startup import tf
from sweeps.tensorflow_judge import NOT_FINITE, Input, between, data, one_of, weights

ops = tf.raw_ops
FLOAT = ("float32",)
FLOATS = ("float32", "float64", "float16")
SIGNED = ("int32", "int64", "int8")
INTEGERS = (*SIGNED, "uint8")
NUMBERS = (*FLOATS, *INTEGERS)
USUAL = ("float32", "int32", "int64")
MOVED = ("float32", "int64", "bool")  # for operators that only move values
EXTREME = ("large", "huge", *NOT_FINITE)


@dataclass(frozen=True)
class Case:
    build: Callable
    inputs: list[Input]
    free: bool
    without: tuple[str, ...]
    sums: bool


CASES: dict[str, Case] = {}


def case(name, build, *inputs, types=FLOAT, without=(), sums=False, free=True):
    """One case for each type, and one more of the first type with free sizes.

    `without` lists the kinds of hard value for which TensorFlow defines no result, or which leave only rounding error.
    """
    for dtype, is_free in [*((dtype, False) for dtype in types), *([(types[0], True)] if free else [])]:
        full = f"{name} {dtype}{' free' * is_free}"
        while full in CASES:
            full += " again"
        CASES[full] = Case(build, [slot.typed(dtype) for slot in inputs], is_free, tuple(without), sums)


def call(kind, *constants, **attributes):
    """The raw operator, on a case's inputs and then on `constants`."""

    def build(*inputs):
        names = inspect.signature(getattr(ops, kind)).parameters
        return getattr(ops, kind)(**dict(zip(names, [*inputs, *constants], strict=False)), **attributes)

    return build


def raw(kind, inputs, *constants, types=FLOAT, without=(), sums=False, free=True, first=None, **attributes):
    """A case named after the operator and its settings. `first` keeps only that many outputs."""
    settings = [str(x).replace(" ", "") if np.size(x) <= 8 else "x".join(map(str, np.shape(x))) for x in constants]
    settings += [f"{key}={getattr(x, 'name', x)}".replace(" ", "") for key, x in attributes.items()]
    shapes = ",".join(map(str, inputs))
    whole = call(kind, *constants, **attributes)
    build = whole if first is None else lambda *x: list(whole(*x))[:first]
    name = " ".join([kind, shapes, *settings]).replace("\n", "")
    case(name, build, *inputs, types=types, without=without, sums=sums, free=free)


def like(x, value):
    return tf.constant(np.asarray(value).astype(x.dtype.name))


ROWS, CUBE, IMAGE = data(4, 6), data(3, 4, 5), data(2, 7, 6, 4, free=(0, 1, 2))
VOLUME = data(2, 4, 5, 6, 2, free=(0, 1))

for kind in (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"),
    *("Erfc", "Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt", "Ceil", "Floor", "Rint"),
    *("Elu", "Selu", "Sigmoid", "Softplus", "Softsign", "Softmax", "LogSoftmax", "IsFinite", "IsInf", "IsNan"),
):
    raw(kind, [ROWS], types=FLOATS, free=False)
raw("Erf", [ROWS], types=("float32", "float16"), free=False)
raw("Erf", [ROWS], types=["float64"], without=["infinite"], free=False)  # TensorFlow gives NaN
for kind in ("Abs", "Neg", "Sign", "Square", "Round", "Relu", "Relu6"):
    raw(kind, [ROWS], types=(*FLOATS, *SIGNED), free=False)
for alpha in (0.2, -0.5, 3.0):
    raw("LeakyRelu", [ROWS], alpha=alpha, free=False)
for kind in ("Identity", "StopGradient", "ZerosLike", "OnesLike", "Shape", "Size"):
    raw(kind, [CUBE], types=MOVED)
raw("Shape", [CUBE], out_type=tf.int64)
raw("CheckNumerics", [ROWS], message="m")
raw("EnsureShape", [ROWS], shape=[None, 6])
raw("Invert", [ROWS], types=INTEGERS)
raw("LogicalNot", [ROWS], types=["bool"])
case("IdentityN", lambda a, b: tf.identity_n([a, b]), ROWS, data(2, dtype="int64"))
case("PlaceholderWithDefault", lambda x: x * tf.compat.v1.placeholder_with_default(2.0, []), ROWS)
case("PlaceholderWithDefault computed", lambda x: tf.compat.v1.placeholder_with_default(x + 1, None), ROWS)

PAIR = [data(8, 6), data(8, 6)]
COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
for kind in ("Add", "AddV2", "Sub", "Mul", "Div", "Maximum", "Minimum", *COMPARISONS):
    raw(kind, PAIR, types=NUMBERS)
    raw(kind, [data(6, free=()), data(3, 4, 1)], types=("float32", "int64"), free=False)
for kind in ("FloorDiv", "FloorMod", "TruncateDiv"):
    raw(kind, PAIR, types=(*NUMBERS, "int16", "uint32"))
for kind in ("Mod", "TruncateMod", "SquaredDifference"):
    raw(kind, PAIR, types=(*USUAL, "float64"))
for kind, divisor in product(("FloorDiv", "FloorMod", "Mod"), (24, -7)):
    case(f"{kind} by {divisor}", lambda x, k=kind, d=divisor: call(k)(x, like(x, d)), data(40), types=USUAL)
ENDS = one_of([-(2**31), -(2**31) + 1, 2**31 - 1, -(2**31), 2**31 - 1, 0])
for kind in ("FloorDiv", "FloorMod"):
    raw(kind, [ENDS, one_of([7, 7, -7, -7, 2, -3], [-(2**31), 2**31 - 1, -(2**31), 1, 1, 1])], free=False)
for kind in ("RealDiv", "DivNoNan", "Atan2", "Pow"):
    raw(kind, PAIR, types=FLOATS)
raw("Pow", [data(8, 6), between(0, 4, 8, 6)], types=["int32"])
raw("Pow", [between(-9, 9, 8, dtype="int64"), between(0, 20, 8, dtype="int64")], types=["int64"])
for exponent in (0.5, 2.0, 3.0, -1.0, -0.5):
    raw("Pow", [ROWS], exponent, without=["zeros"] * (exponent == -0.5), free=False)  # TensorFlow takes rsqrt(-0.0)
raw("Pow", [ROWS], 3, types=["int32"])
raw("Pow", [between(-1, 2, 9), between(60, 999, 9)], types=["int32"])
for kind in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"):
    raw(kind, PAIR, types=(*INTEGERS, "int16", "uint64"), free=False)
for kind in ("LogicalAnd", "LogicalOr", "Equal", "NotEqual"):
    raw(kind, PAIR, types=["bool"], free=False)
case("AddN", lambda *x: ops.AddN(inputs=x), ROWS, ROWS, ROWS, types=USUAL, sums=True)
raw("ClipByValue", [ROWS, ROWS, ROWS], types=USUAL, without=["nan"])
raw("ClipByValue", [ROWS], -1.0, 2.0)
FLAGS = data(4, 6, dtype="bool")
for kind in ("Select", "SelectV2"):
    raw(kind, [FLAGS, ROWS, ROWS], types=(*NUMBERS, "bool"))
    raw(kind, [data(dtype="bool"), ROWS, ROWS])
    raw(kind, [data(4, dtype="bool"), data(4, 4, 4), data(4, 4, 4)], free=kind == "Select")
raw("SelectV2", [data(4, 1, dtype="bool"), data(6, free=()), data()])
case("SelectV2 beside a division", lambda a, b: tf.where(b > 0, a / b, tf.zeros_like(a)), *PAIR)
case("SelectV2 beside a logarithm", lambda x: tf.where(x > 0, tf.math.log(x), 0.0), ROWS)
for source, target in product((*NUMBERS, "bool"), repeat=2):
    if source != target:
        undefined = EXTREME if "float" in source and "int" in target else ()
        values = between(0, 200, 4, 6, dtype=source) if undefined and target == "uint8" else ROWS
        raw("Cast", [values], DstT=tf.as_dtype(target), types=[source], without=undefined, free=False)

for kind, (axes, keep) in product(("Sum", "Mean", "Max", "Min", "Prod"), [(1, False), ([0, -1], True), ([], False)]):
    overflows = ("huge", "large") if kind == "Prod" else ()
    raw(kind, [CUBE], axes, keep_dims=keep, types=(*USUAL, "uint8"), sums=kind in ("Sum", "Mean"), without=overflows)
for kind, (axes, keep) in product(("All", "Any"), [(1, False), ([0, -1], True), ([], False)]):
    raw(kind, [CUBE], axes, keep_dims=keep, types=["bool"])
for kind in ("Sum", "Max", "Min", "Prod", "Mean"):
    case(f"{kind} of nothing", lambda x, k=kind: call(k, 1)(x[:, :0]), ROWS)
for kind in ("ArgMax", "ArgMin"):
    raw(kind, [CUBE], -1, types=(*NUMBERS, "bool"))
    raw(kind, [CUBE], 0, output_type=tf.int32)
for kind, exclusive, reverse in product(("Cumsum", "Cumprod"), (False, True), (False, True)):
    settings = {"sums": True} if kind == "Cumsum" else {"without": ["huge"]}
    raw(kind, [CUBE], 1 if reverse else -1, exclusive=exclusive, reverse=reverse, types=USUAL, **settings)
raw("Cumprod", [CUBE], 0, exclusive=True, without=["huge"])
raw("Cumprod", [data(3, 1)], 1, exclusive=True)
raw("TopKV2", [data(3, 12)], 5, types=NUMBERS, without=["nan"])
raw("TopKV2", [data(3, 12), between(0, 12)], without=["nan"])
raw("TopKV2", [data(12)], 12, index_type=tf.int64, without=["nan"])
case("TopKV2 sort", lambda x: [tf.sort(x, 0), tf.argsort(x, stable=True)], ROWS, types=USUAL, without=["nan"])
for kind in ("Unique", "UniqueWithCounts"):
    raw(kind, [data(20)], types=(*USUAL, "float64"), without=["nan"])
    raw(kind, [data(20)], out_idx=tf.int64, types=["int32"])
raw("InvertPermutation", [Input((7,), None, lambda random: random.permutation(7))], types=("int32", "int64"))

for a, b in product((False, True), repeat=2):
    raw("MatMul", [data(4, 4), data(4, 4)], transpose_a=a, transpose_b=b, types=USUAL, sums=True)
    raw("BatchMatMulV2", [data(2, 1, 4, 4), data(3, 4, 4, free=())], adj_x=a, adj_y=b, sums=True)
raw("BatchMatMul", [data(2, 3, 4), data(2, 5, 4)], adj_y=True, types=FLOATS, sums=True)
raw("BatchMatMulV3", [data(2, 3, 4), data(2, 4, 5)], Tout=tf.float32, sums=True)
raw("BatchMatMulV3", [data(2, 3, 4), data(2, 5, 4)], adj_y=True, Tout=tf.int32, types=("int8", "uint8"))
for equation, shapes in {
    "ab,bc->ac": [(3, 4), (4, 5)],
    "abc,dc->abd": [(2, 3, 4), (5, 4)],
    "aA,Ab->ab": [(3, 3), (3, 3)],
    "...ij,...kj->...ik": [(2, 3, 4), (2, 5, 4)],
    "aecd,abcd->acbe": [(2, 3, 2, 4), (2, 5, 2, 4)],
    "aii->ai": [(2, 3, 3)],
    "ab->": [(3, 4)],
}.items():
    inputs = [data(*shape, free=()) for shape in shapes]
    case(f"Einsum {equation}", lambda *x, e=equation: ops.Einsum(inputs=x, equation=e), *inputs, sums=True, free=False)
raw("MatrixDeterminant", [data(2, 3, 3)], without=("tiny", *EXTREME), sums=True)
raw("BiasAdd", [CUBE, data(5, free=())], types=USUAL)
raw("BiasAddV1", [ROWS, data(6, free=())])
raw("BiasAdd", [data(2, 4, 4, 4), data(4, free=())], data_format="NCHW")
raw("SoftmaxCrossEntropyWithLogits", [ROWS, between(0, 1, 4, 6, dtype="float32", free=(0,))], first=1, sums=True)
raw("SparseSoftmaxCrossEntropyWithLogits", [ROWS, between(0, 6, 4, free=(0,))], first=1, sums=True)
raw("SparseSoftmaxCrossEntropyWithLogits", [data(2, 6), between(0, 6, 2)], free=False, sums=True)
for merge, blank in product((False, True), (-1, 0)):
    lengths = between(0, 8, 3)
    raw(
        "CTCGreedyDecoder",
        [data(7, 3, 4), lengths],
        merge_repeated=merge,
        blank_index=blank,
        without=["nan"],
        sums=True,
    )

# With NaN or an infinity, a convolution's result depends on whether its algorithm multiplies the padding.
LAYER = {"sums": True, "without": NOT_FINITE}
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
PADDINGS = [{"padding": "SAME"}, {"padding": "VALID"}, EXPLICIT]
for padding, (stride, rate) in product(PADDINGS, [(1, 1), (2, 1), (3, 1), (1, 2)]):
    window = {"strides": [1, stride, stride, 1], "dilations": [1, rate, rate, 1], **padding}
    raw("Conv2D", [IMAGE], weights(3, 2, 4, 5), **window, **LAYER)
    raw("DepthwiseConv2dNative", [IMAGE], weights(2, 3, 4, 2), **window, **LAYER)

    def transposed(x, window=window):
        kernel = weights(3, 2, 4, 4)
        return ops.Conv2DBackpropInput(
            input_sizes=tf.shape(x), filter=kernel, out_backprop=ops.Conv2D(input=x, filter=kernel, **window), **window
        )

    case(f"Conv2DBackpropInput {padding['padding']} {stride} {rate}", transposed, IMAGE, **LAYER)
raw("Conv2D", [IMAGE], weights(1, 1, 2, 6), strides=[1, 2, 1, 1], padding="SAME", **LAYER)
raw("Conv2D", [IMAGE, data(3, 3, 4, 2, free=())], strides=[1] * 4, padding="SAME", types=FLOATS, **LAYER)
case("Conv2D with two batch axes", lambda x: tf.nn.conv2d(x, weights(2, 2, 2, 3), 1, "SAME"), VOLUME, **LAYER)
for padding, stride in product(("SAME", "VALID"), (1, 2)):
    window = {"strides": [1, stride, 1, stride, 1], "padding": padding}
    raw("Conv3D", [VOLUME], weights(2, 3, 3, 2, 3), **window, **LAYER)

    def transposed(x, window=window):
        kernel = weights(1, 3, 3, 2, 2)
        y = ops.Conv3D(input=x, filter=kernel, **window)
        return ops.Conv3DBackpropInputV2(input_sizes=tf.shape(x), filter=kernel, out_backprop=y, **window)

    case(f"Conv3DBackpropInputV2 {padding} {stride}", transposed, VOLUME, **LAYER)
    raw("AvgPool3D", [VOLUME], ksize=[1, 2, 3, 2, 1], **window, sums=True)
    raw("MaxPool3D", [VOLUME], ksize=[1, 2, 3, 2, 1], **window, without=NOT_FINITE)
for padding, (size, stride) in product(("SAME", "VALID"), [(2, 2), (3, 1), (3, 2), (1, 3)]):
    window = {"ksize": [1, size, size, 1], "strides": [1, stride, stride, 1], "padding": padding}
    raw("AvgPool", [IMAGE], **window, sums=True)
    raw("MaxPool", [IMAGE], **window, types=("float32", "int64", "uint8"), without=NOT_FINITE)
    raw("MaxPoolWithArgmax", [IMAGE], **window, include_batch_in_index=stride == 2, without=NOT_FINITE)
    for rate in (1, 2):
        patch = {"ksizes": [1, size, 2, 1], "strides": window["strides"], "rates": [1, rate, 1, 1], "padding": padding}
        raw("ExtractImagePatches", [IMAGE], **patch, types=("float32", "int64"))
raw("MaxPool", [IMAGE], ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], **EXPLICIT, without=NOT_FINITE)
raw("MaxPool", [IMAGE], ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID", without=NOT_FINITE)
raw("MaxPoolV2", [IMAGE], [1, 3, 2, 1], [1, 2, 1, 1], padding="SAME", without=NOT_FINITE)
raw("LRN", [data(2, 3, 3, 8)], without=("huge", *NOT_FINITE))
raw("LRN", [data(2, 3, 3, 8)], depth_radius=1, bias=2.0, alpha=0.3, beta=0.75, without=EXTREME)
STATISTICS = [weights(4), weights(4, seed=1), weights(4, seed=2), np.abs(weights(4, seed=3))]
for kind, layout in product(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), ("NHWC", "NCHW")):
    for training in ({"is_training": False}, {"is_training": True, "exponential_avg_factor": 0.5}):
        build = call(kind, *STATISTICS, data_format=layout, epsilon=0.01, **training)
        case(f"{kind} {layout} {training['is_training']}", lambda x, f=build: f(x)[0], data(2, 4, 3, 4), **LAYER)
for layout, shape in [("NDHWC", (2, 3, 2, 3, 4)), ("NCDHW", (2, 4, 2, 3, 3))]:
    build = call("FusedBatchNormV3", *STATISTICS, data_format=layout, is_training=False)
    case(f"FusedBatchNormV3 {layout}", lambda x, f=build: f(x)[0], data(*shape), types=("float32", "float16"), **LAYER)
case("FusedBatchNormV3 statistics", lambda x: call("FusedBatchNormV3", *STATISTICS)(x)[:3], IMAGE, free=False, **LAYER)
for peephole, clip in [(False, -1.0), (True, 0.5)]:
    constants = [weights(10, 16), *STATISTICS[:3], weights(16)]
    build = call("LSTMBlockCell", *constants, use_peephole=peephole, cell_clip=clip, forget_bias=0.7)
    case(f"LSTMBlockCell {peephole}", build, ROWS, data(4, 4), data(4, 4), **LAYER)

for (low, high), bits, narrow in [((-6.0, 6.0), 8, False), ((0.0, 255.0), 8, False), ((0.3, 2.0), 4, True)]:
    grid = {"num_bits": bits, "narrow_range": narrow, "without": ["nan"]}
    raw("FakeQuantWithMinMaxArgs", [ROWS], min=low, max=high, **grid)
    raw("FakeQuantWithMinMaxVars", [ROWS], low, high, **grid)
for kind in ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"):
    raw(kind, [ROWS], -127.0, 127.0, range_given=True, narrow_range=True, round_mode="HALF_UP", without=["nan"])
    raw(kind, [ROWS], -1.0, 2.0, range_given=True, without=["nan"])
    raw(kind, [ROWS], 0.0, 0.0, num_bits=4, without=NOT_FINITE)
    raw(kind, [ROWS], [0.0] * 6, [1.0, 2.0, 3.0] * 2, range_given=True, signed_input=False, axis=1, without=["nan"])
    raw(kind, [CUBE], [0.0] * 4, [0.0] * 4, axis=1, without=NOT_FINITE)
raw("QuantizeAndDequantizeV3", [ROWS], -1.0, 2.0, 5, without=["nan"])

for size, (corners, half) in product(
    ([13, 4], [7, 12], [1, 1], [29, 11]), [(False, False), (True, False), (False, True)]
):
    form = {"align_corners": corners, "half_pixel_centers": half}
    raw("ResizeNearestNeighbor", [IMAGE], size, **form, types=("float32", "int64"))
    raw("ResizeBilinear", [IMAGE], size, **form, types=("float32", "uint8"), **LAYER)
    raw("ResizeBicubic", [IMAGE], size, **form, **LAYER)
    if not half:
        raw("ResizeArea", [data(2, 7, 6, 4)], size, align_corners=corners, **LAYER)
raw("ResizeArea", [IMAGE], [3, 3], **LAYER)
for method in ("nearest", "bilinear"):
    case(
        f"Resize to twice the size {method}",
        lambda x, m=method: tf.image.resize(x, tf.shape(x)[1:3] * 2, m),
        IMAGE,
        **LAYER,
    )
    for size in ([3, 4], [1, 5]):
        boxes = [between(-0.2, 1.2, 5, 4, dtype="float32", free=(0,)), between(0, 2, 5, free=(0,))]
        raw("CropAndResize", [IMAGE, *boxes], size, method=method, extrapolation_value=9.0, **LAYER)
COLOURS = data(2, 5, 4, 3)
for factor in (0.4, 3.0):
    raw("AdjustContrastv2", [COLOURS], factor, **LAYER)
    raw("AdjustSaturation", [COLOURS], factor, **LAYER)
for turn in (0.3, -0.8):
    raw("AdjustHue", [COLOURS], turn, **LAYER)


def _corners(random, *shape):
    """Boxes on a coarse grid, so that overlaps meet the thresholds exactly. Some are empty or back to front."""
    return random.integers(0, 5, (*shape, 4)) / 4


BOXES, SCORES = Input((12, 4), "float32", lambda random: _corners(random, 12)), data(12)
SUPPRESSION = {"without": NOT_FINITE}
raw("NonMaxSuppressionV2", [BOXES, SCORES], 6, 0.5, **SUPPRESSION)
raw("NonMaxSuppressionV3", [BOXES, SCORES], 20, 0.25, 0.0, **SUPPRESSION)
for padded in (False, True):
    raw("NonMaxSuppressionV4", [BOXES, SCORES], 10, 0.5, 0.5, pad_to_max_output_size=padded, **SUPPRESSION)
    raw("NonMaxSuppressionV5", [BOXES, SCORES], 10, 0.5, -1.0, 0.0, pad_to_max_output_size=padded, **SUPPRESSION)
    for threshold, total in [(0.1, 7), (-5.0, 20)]:
        boxes = Input((2, 8, 1, 4), "float32", lambda random: np.sort(random.uniform(-0.2, 1.2, (2, 8, 1, 4))))
        inputs = [boxes, between(-1, 1, 2, 8, 3, dtype="float32", free=(0,))]
        raw("CombinedNonMaxSuppression", inputs, 3, total, 0.3, threshold, pad_per_class=padded, clip_boxes=padded)
raw("NonMaxSuppressionV5", [BOXES, SCORES], 10, 0.5, 0.0, 0.5, free=False, **SUPPRESSION)

SIGNAL = {"sums": True, "without": ("huge", *NOT_FINITE)}
for length in (16, 10, 24):
    case(f"RFFT {length}", lambda x, n=length: tf.abs(tf.signal.rfft(x, [n])), data(3, 16), **SIGNAL)
case("RFFT2D", lambda x: tf.abs(tf.signal.rfft2d(x)), data(2, 4, 8), **SIGNAL)
case("RFFT2D cut and padded", lambda x: tf.abs(tf.signal.rfft2d(x, [6, 4])), data(2, 4, 8), **SIGNAL)
case("Cast from complex", lambda x: tf.cast(tf.signal.rfft(x), x.dtype), data(3, 8), types=FLOATS[:2], **SIGNAL)
case("FFT", lambda x: tf.abs(tf.signal.fft(tf.cast(x, tf.complex64))), data(3, 8), **SIGNAL)
case("RFFT of frames", lambda x: tf.abs(tf.signal.stft(x, 12, 4, 16)), data(2, 40), **SIGNAL)
case("RFFT then a slice", lambda x: tf.abs(tf.signal.rfft(x)[1:]), data(3, 16), free=False, **SIGNAL)
case("RFFT then its first bins", lambda x: tf.abs(tf.signal.rfft(x)[..., :5]), data(3, 16), free=False, **SIGNAL)
raw("Bucketize", [ROWS], types=USUAL, boundaries=[-1.0, 0.0, 0.5, 2.0])
case(
    "Real and Imag",
    lambda x: ops.Real(input=ops.RFFT(input=x, fft_length=[6])) * ops.Imag(input=ops.RFFT(input=x, fft_length=[6])),
    data(3, 6),
    sums=True,
    without=("nan", "infinite", "large", "huge"),
)
