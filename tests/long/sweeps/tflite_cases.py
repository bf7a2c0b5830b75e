"""The TFLite sweep's cases."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from sweeps.tensorflow_judge import NOT_FINITE, Input, between, data, one_of, weights
from sweeps.tflite_files import Operator, State

FLOAT = ("float32",)
USUAL = ("float32", "int32", "int64")
QUANTISED = ("q8", "qu8", "q16")
LAYERS = ("float32", *QUANTISED)
MOVED = ("float32", "int64", "q8")
EXTREME = ("large", "huge", *NOT_FINITE)
SAME, VALID = 0, 1
ACTIVATIONS = range(6)


@dataclass(frozen=True)
class Case:
    operator: Operator
    without: tuple[str, ...]
    sums: bool


CASES: dict[str, Case] = {}


def _shown(operand):
    if isinstance(operand, Input | State | None):
        return str(operand).replace(" ", "")
    return str(np.asarray(operand).tolist()).replace(" ", "") if np.asarray(operand).dtype.kind != "f" else "weights"


def case(kind, *operands, table=None, types=FLOAT, results=(None,), without=(), sums=False, free=True, **options):
    """One case for each type, and one more of the first type with free sizes."""
    words = [*map(_shown, operands[:4]), *(f"{key}={value}".replace(" ", "") for key, value in options.items())]
    words += [f"to {dtype}" for dtype in results if dtype]
    for dtype, is_free in [*((dtype, False) for dtype in types), *([(types[0], True)] if free else [])]:
        name = f"{kind} {' '.join(words)} {dtype}{' free' * is_free}"
        while name in CASES:
            name += " again"
        CASES[name] = Case(Operator(kind, dtype, operands, results, table, options, is_free), tuple(without), sums)


def _taps(*shape):
    return weights(*shape) / 4


ROWS, CUBE, IMAGE = data(8, 6), data(3, 4, 5), data(2, 7, 6, 4, free=(0, 1, 2))
FLAGS = data(8, 6, dtype="bool")
BOOL, INT32, INT64 = ("bool",), ("int32",), ("int64",)

for kind in ("CEIL", "COS", "FLOOR", "ROUND", "SIN", "SQUARE", "SQRT", "LOG", "RSQRT"):
    case(kind, ROWS)
for kind in ("LOG", "RSQRT", "SQRT"):
    case(kind, Input((8, 6), None, lambda random: random.integers(1, 127, (8, 6))), types=["q8"], free=False)
for kind in ("ABS", "NEG", "SIGN", "ZEROS_LIKE"):
    case(kind, ROWS, types=USUAL)
for kind in ("ABS", "ELU", "EXP", "HARD_SWISH", "LOGISTIC", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "TANH"):
    # What a clamp or a fast approximation makes of NaN differs between LiteRT's own kernels.
    case(kind, data(4, 60), types=LAYERS, without=["nan"])
for approximate in (False, True):
    case("GELU", ROWS, table="Gelu", approximate=approximate, types=LAYERS[:3], without=NOT_FINITE)
for alpha in (0.2, 3.0):
    case("LEAKY_RELU", ROWS, table="LeakyRelu", alpha=alpha, types=LAYERS)
case("PRELU", CUBE, _taps(5), types=LAYERS[:3])
case("PRELU", CUBE, data(4, 1, free=()))
for beta in (1.0, 0.3):
    case("SOFTMAX", CUBE, table="Softmax", beta=beta, types=LAYERS, without=NOT_FINITE)
case("LOG_SOFTMAX", ROWS, table="LogSoftmax", without=NOT_FINITE)
# LiteRT's integer kernel gives the lowest level to whatever is nearly 16 below the largest value.
case("LOG_SOFTMAX", Input((8, 6), None, lambda random: random.integers(0, 127, (8, 6))), types=QUANTISED[:2])
case("L2_NORMALIZATION", CUBE, table="L2Norm", types=LAYERS[:3], without=NOT_FINITE)
case("LOGICAL_NOT", FLAGS, types=BOOL)
for source, target in product(("float32", "int32", "int64", "uint8", "int16", "bool"), repeat=2):
    undefined = EXTREME if "float" in source and "int" in target else ()
    values = between(0, 200, 8, 6, dtype=source) if undefined and target == "uint8" else ROWS
    case("CAST", values, types=[source], results=[target], without=undefined, free=False)
for quantised in QUANTISED:
    case("QUANTIZE", ROWS, results=[quantised], without=("huge", *NOT_FINITE))
    case("DEQUANTIZE", ROWS, types=[quantised], results=FLOAT)
    case("CAST", ROWS, types=[quantised], results=FLOAT, free=False)
    case("QUANTIZE", ROWS, types=["q8"], results=[quantised], free=False)
case("DEQUANTIZE", ROWS, types=["float16"], results=FLOAT)

for kind, activation in product(("ADD", "SUB", "MUL", "DIV"), ACTIVATIONS):
    types = (*USUAL, *QUANTISED) if activation < 2 else USUAL[:2]
    # LiteRT clamps every float result, to the finite range at least.
    settings = {"table": kind.title(), "fusedActivationFunction": activation, "without": NOT_FINITE}
    if kind == "DIV":
        divisors = Input((8, 6), None, lambda random: random.choice([-7, -2, 1, 3, 60], (8, 6)))
        case(kind, ROWS, divisors, types=types[:2], **settings, free=False)
    else:
        case(kind, ROWS, ROWS, types=types, **settings, free=False)
for kind in ("ADD", "SUB", "MUL"):
    case(kind, data(6, free=()), data(3, 4, 1), table=kind.title(), types=MOVED, without=NOT_FINITE)
for kind in ("FLOOR_DIV", "FLOOR_MOD"):
    case(kind, ROWS, ROWS, types=(*USUAL, "int8", "int16"))
    ends = one_of([-(2**31), -(2**31) + 1, 2**31 - 1, -(2**31), 2**31 - 1, 0])
    case(kind, ends, [7, 7, -7, -7, 2, -3], types=INT32, free=False)
for kind in ("MAXIMUM", "MINIMUM"):
    case(kind, ROWS, ROWS, types=(*USUAL, *QUANTISED), without=["nan"])
case("SQUARED_DIFFERENCE", ROWS, ROWS, types=("float32", "int32", "q8"))
case("POW", ROWS, ROWS)
case("POW", between(-1200, 1200, 8, 6), between(0, 4, 8, 6), types=INT32, free=False)
case("ADD_N", ROWS, ROWS, ROWS, types=USUAL[:2], sums=True, without=NOT_FINITE)
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(kind, ROWS, ROWS, types=(*USUAL, "q8", "qu8"), results=BOOL)
for kind in ("EQUAL", "NOT_EQUAL", "LOGICAL_AND", "LOGICAL_OR"):
    case(kind, FLAGS, data(6, free=()), types=BOOL)
for kind in ("SELECT", "SELECT_V2"):
    case(kind, FLAGS, ROWS, ROWS, types=(*MOVED, "bool"))
    case(kind, data(dtype="bool"), ROWS, ROWS)
    case(kind, data(4, dtype="bool"), data(4, 4, 4), data(4, 4, 4), free=kind == "SELECT")
case("WHERE", CUBE, types=("bool", *USUAL), results=INT64)

for axes, keep in [([1], False), ([0, -1, 2], True), (np.int32([]), False)]:
    reduction = {"table": "Reducer", "keepDims": keep}
    for kind in ("SUM", "MEAN"):
        case(kind, CUBE, axes, **reduction, types=(*USUAL, "q8", "qu8"), sums=True)
    for kind in ("REDUCE_MAX", "REDUCE_MIN"):
        case(kind, CUBE, axes, **reduction, types=(*USUAL, "q8"), without=NOT_FINITE)
    case("REDUCE_PROD", CUBE, axes, **reduction, types=USUAL, without=("large", "huge"))
    for kind in ("REDUCE_ANY", "REDUCE_ALL"):
        case(kind, CUBE, axes, **reduction, types=BOOL)
for kind, (axis, code, result) in product(("ArgMax", "ArgMin"), [(-1, 2, INT32), (0, 4, INT64)]):
    types = ("float32", "int32", "q8", "bool")
    case(
        f"ARG_{kind[3:].upper()}",
        CUBE,
        [axis],
        table=kind,
        outputType=code,
        results=result,
        types=types,
        without=["nan"],
    )
for exclusive, reverse in product((False, True), repeat=2):
    case("CUMSUM", CUBE, -2, table="Cumsum", exclusive=exclusive, reverse=reverse, types=USUAL, sums=True)
case("TOPK_V2", data(3, 12), 5, results=(None, "int32"), types=(*USUAL, "q8"), without=["nan"])
case("TOPK_V2", data(3, 12), between(1, 9), results=(None, "int32"), without=["nan"])

LAYER = {"sums": True, "without": NOT_FINITE}
for padding, (stride, rate) in product((SAME, VALID), [(1, 1), (2, 1), (3, 1), (1, 2)]):
    window = {"padding": padding, "strideH": stride, "strideW": min(stride, 2), "types": LAYERS, **LAYER}
    dilation = {"dilationHFactor": rate, "dilationWFactor": rate}
    case("CONV_2D", IMAGE, _taps(5, 3, 2, 4), _taps(5), table="Conv2D", **window, **dilation)
    depthwise = {"table": "DepthwiseConv2D", "depthMultiplier": 2}
    case("DEPTHWISE_CONV_2D", IMAGE, _taps(1, 2, 3, 8), _taps(8), **depthwise, **window, **dilation)
    if rate == 1:
        for kind, size in product(("AVERAGE_POOL_2D", "MAX_POOL_2D"), (1, 3)):
            case(kind, IMAGE, table="Pool2D", filterHeight=size, filterWidth=2, **window)
        for less, taps in [(0, 3), (stride - 1, 2)]:
            height = (7 * stride if padding == SAME else 7 * stride + taps - 1) - less
            width = 6 * window["strideW"] + (0 if padding == SAME else 3 - window["strideW"])
            operands = [2, height, width, 5], _taps(5, taps, 3, 4), data(2, 7, 6, 4), _taps(5)
            case("TRANSPOSE_CONV", *operands, table="TransposeConv", **window, free=False)
STEP = {"strideH": 1, "strideW": 1, **LAYER}
case("CONV_2D", IMAGE, _taps(6, 1, 1, 2), _taps(6), table="Conv2D", **STEP, types=LAYERS[:2])
case(
    "TRANSPOSE_CONV",
    one_of([2, 14, 12, 5], [2, 13, 11, 5]),
    _taps(5, 3, 3, 4),
    data(2, 7, 6, 4),
    table="TransposeConv",
    **STEP | {"strideH": 2, "strideW": 2},
    free=False,
)
for activation in ACTIVATIONS[1:]:
    fused = {"fusedActivationFunction": activation, "types": LAYERS[:2], "free": False}
    case("CONV_2D", IMAGE, _taps(5, 3, 2, 4), _taps(5), table="Conv2D", **STEP, **fused)
    case("TRANSPOSE_CONV", [2, 7, 6, 5], _taps(5, 3, 3, 4), IMAGE, _taps(5), table="TransposeConv", **STEP, **fused)
    case("MAX_POOL_2D", IMAGE, table="Pool2D", filterHeight=2, filterWidth=2, **STEP, **fused)
    case("FULLY_CONNECTED", ROWS, _taps(3, 6), _taps(3), table="FullyConnected", **LAYER, **fused)
    case("CONCATENATION", ROWS, ROWS, table="Concatenation", **fused)
for keep in (False, True):
    case(
        "FULLY_CONNECTED", CUBE, _taps(3, 5), _taps(3), table="FullyConnected", keepNumDims=keep, types=LAYERS, **LAYER
    )
case("FULLY_CONNECTED", CUBE, data(3, 10, free=()), None, table="FullyConnected", **LAYER)
for a, b in product((False, True), repeat=2):
    factors = data(2, 1, 4, 4), data(3, 4, 4, free=())
    case("BATCH_MATMUL", *factors, table="BatchMatMul", adjX=a, adjY=b, types=("float32", "q8"), **LAYER)
for radius, beta in [(1, 0.75), (5, 0.5)]:
    response = {"table": "LocalResponseNormalization", "radius": radius, "bias": 2.0, "alpha": 0.3, "beta": beta}
    case("LOCAL_RESPONSE_NORMALIZATION", IMAGE, **response, without=EXTREME)
for size, (corners, half) in product(([13, 4], [1, 1], [29, 11]), [(False, False), (True, False), (False, True)]):
    form = {"alignCorners": corners, "halfPixelCenters": half}
    case("RESIZE_BILINEAR", IMAGE, size, table="ResizeBilinear", **form, types=LAYERS, **LAYER)
    case("RESIZE_NEAREST_NEIGHBOR", IMAGE, size, table="ResizeNearestNeighbor", **form, types=LAYERS[:2])
case("RESIZE_NEAREST_NEIGHBOR", IMAGE, [9, 9], table="ResizeNearestNeighbor", alignCorners=True, halfPixelCenters=True)
case("RESIZE_NEAREST_NEIGHBOR", IMAGE, between(1, 40, 2), table="ResizeNearestNeighbor", halfPixelCenters=True)


def _lstm(time_major, peepholes, coupled=False, **options):
    def gates(*shape):
        return [None if coupled and not gate else weights(*shape, seed=gate) / 2 for gate in range(4)]

    states = [State((4 if time_major else 3, 2))] * 2
    operands = [
        *gates(2, 5),
        *gates(2, 2),
        *(gates(2)[:3] if peepholes else [None] * 3),
        *gates(2),
        None,
        None,
        *states,
    ]
    settings = {"table": "UnidirectionalSequenceLSTM", "timeMajor": time_major, "free": False, "sums": True}
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", CUBE, *operands, *[None] * 4, **settings, without=EXTREME, **options)


for time_major, peepholes in product((False, True), repeat=2):
    _lstm(time_major, peepholes, fusedActivationFunction=4, cellClip=0.3 * peepholes)
for activation in (0, 1):
    _lstm(False, False, fusedActivationFunction=activation)
_lstm(False, False, coupled=True, fusedActivationFunction=4)
for regular, each, threshold in [(False, 1, 0.3), (False, 2, 0.3), (True, 1, 0.3), (True, 1, 0.999), (False, 1, 0.0)]:
    anchors = np.random.default_rng(0).uniform(0.2, 0.8, (12, 4)).astype("f4")
    settings = {"max_detections": 5, "max_classes_per_detection": each, "num_classes": 3, "use_regular_nms": regular}
    settings |= {"nms_score_threshold": threshold, "nms_iou_threshold": 0.4, "detections_per_class": 2}
    settings |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    inputs = data(1, 12, 4), between(0, 1, 1, 12, 4, dtype="float32")
    case("TFLite_Detection_PostProcess", *inputs, anchors, results=[None] * 4, free=False, without=EXTREME, **settings)

for begin, end, strides, masks in [
    ([1, -2], [3, 0], [1, 1], {}),
    ([2, 1], [1, 3], [2, -1], {"beginMask": 3, "endMask": 1}),
    ([-9, 9, -9], [9, -9, -9], [1, -2, -1], {}),
    ([0, -9], [3, 0], [1, -1], {"endMask": 2}),
    ([-1, 0, 2], [0, 0, 3], [1, 1, 1], {"shrinkAxisMask": 5, "endMask": 2}),
    ([0, 0, 0, 1], [1, 0, 0, 4], [1, 1, 1, 2], {"shrinkAxisMask": 1, "ellipsisMask": 2, "newAxisMask": 4}),
    ([0, 1], [0, 3], [1, 1], {"newAxisMask": 1}),
    ([1, 1, 0], [2, 2, 3], [1, 1, 1], {"offset": True}),
    (between(0, 3, 2), between(-2, 4, 2), [1, 1], {"shrinkAxisMask": 1}),
]:
    case("STRIDED_SLICE", CUBE, begin, end, strides, table="StridedSlice", **masks, types=MOVED)
case("SLICE", CUBE, [1, 0, 2], [-1, 3, 2], types=MOVED)
case("SLICE", CUBE, between(0, 2, 3), [-1, 2, 1])
case("RESHAPE", CUBE, [-1, 2, 10], types=MOVED)
case("RESHAPE", CUBE, table="Reshape", newShape=[-1, 5])
case("RESHAPE", data(1, 1), np.int32([]), free=False)
case("RESHAPE", CUBE, one_of([6, 10], [-1, 4]))
case("SQUEEZE", data(3, 1, 4, 1), table="Squeeze", squeezeDims=[-1], types=MOVED)
case("SQUEEZE", data(3, 1, 4, 1), table="Squeeze", free=False)
for axis in (0, -1, 1):
    case("EXPAND_DIMS", ROWS, axis)
    case("PACK", ROWS, ROWS, table="Pack", valuesCount=2, axis=axis, types=MOVED)
    count = CUBE.shape[axis]
    case("UNPACK", CUBE, table="Unpack", num=count, axis=axis, results=[None] * count, types=LAYERS[:2])
    case("CONCATENATION", CUBE, CUBE, table="Concatenation", axis=axis, types=MOVED)
    case("SPLIT", axis, ROWS, table="Split", numSplits=2, results=[None] * 2, types=LAYERS[:2])
    case("SPLIT_V", ROWS, [1, -1, 2], axis, table="SplitV", numSplits=3, results=[None] * 3, types=MOVED)
case("TRANSPOSE", CUBE, [2, 0, -2], types=MOVED)
case("TILE", ROWS, [2, 3], types=MOVED)
case("TILE", ROWS, between(1, 3, 2))
case("BROADCAST_TO", data(4, 1, free=()), [2, 4, 3], types=MOVED)
case("FILL", [2, 3], data(), types=(*MOVED, "bool"), free=False)
case("FILL", between(1, 4, 2), data())
case("SHAPE", CUBE, table="Shape", outType=2, results=INT32, types=MOVED)
for axes in ([0], [1, 2], [-1]):
    case("REVERSE_V2", CUBE, axes, types=MOVED)
WIDTHS = [[1, 0], [0, 0], [2, 3]]
case("PAD", CUBE, WIDTHS, types=(*MOVED, "qu8"))
case("PAD", CUBE, between(0, 3, 3, 2))
case("PADV2", CUBE, WIDTHS, data(1, free=()), types=MOVED)
for mode in (0, 1):
    case("MIRROR_PAD", CUBE, WIDTHS, table="MirrorPad", mode=mode, types=MOVED)
case("DEPTH_TO_SPACE", data(2, 3, 2, 8), table="DepthToSpace", blockSize=2, types=MOVED)
case("SPACE_TO_DEPTH", data(2, 6, 4, 3), table="SpaceToDepth", blockSize=2, types=MOVED)
for block, widths in [([2, 2], [[1, 0], [0, 2]]), ([3, 2], [[1, 1], [0, 0]])]:
    case("SPACE_TO_BATCH_ND", IMAGE, block, widths, types=MOVED)
    case("BATCH_TO_SPACE_ND", data(12, 3, 4, 2, free=(0, 1, 2)), block, widths, types=MOVED)
case("SPACE_TO_BATCH_ND", CUBE, [3], [[1, 1]])
case("BATCH_TO_SPACE_ND", CUBE, [3], [[1, 1]])
for axis, batch, shape in [(1, 0, ()), (-1, 0, (2, 3)), (1, 1, (3, 2)), (2, 1, (3, 2, 2))]:
    case("GATHER", CUBE, between(0, 4, *shape, free=(0,)), table="Gather", axis=axis, batchDims=batch, types=MOVED)
for shape in [(2,), (4, 1), (2, 3, 3)]:
    case("GATHER_ND", CUBE, between(0, 3, *shape), types=MOVED)
case("EMBEDDING_LOOKUP", between(0, 5, 7, free=(0,)), weights(5, 3), types=LAYERS[:2])
case("BROADCAST_ARGS", between(1, 2, 3), [4, 1], types=INT32, free=False)
case("BUCKETIZE", ROWS, table="Bucketize", boundaries=[-1.0, 0.0, 0.5], results=INT32, types=USUAL)
for starts in ([1, 0, 2], [-1, 9, 4]):
    case("DYNAMIC_UPDATE_SLICE", CUBE, data(2, 4, 2, free=()), starts, free=False)
for axis in (-1, 0):
    case("ONE_HOT", between(-1, 6, 3, 2), 5, np.float32(2), np.float32(-1), table="OneHot", axis=axis)
case("RANGE", between(0, 3), between(5, 9), 2, types=INT32, free=False)
case("SCATTER_ND", between(0, 4, 6, 1), data(6, 3, free=()), [4, 3], sums=True, free=False)
VOLUME = data(2, 4, 5, 3, 2)
for padding in (SAME, VALID):
    steps = {"padding": padding, "strideD": 2, "strideH": 1, "strideW": 2}
    case("CONV_3D", VOLUME, _taps(2, 3, 2, 2, 3), _taps(3), table="Conv3D", **steps, **LAYER)
    size = [2, 8, 5, 6, 3] if padding == SAME else [2, 8, 7, 6, 3]
    case("CONV_3D_TRANSPOSE", size, _taps(2, 3, 2, 3, 2), VOLUME, table="Conv3D", free=False, **steps, **LAYER)
