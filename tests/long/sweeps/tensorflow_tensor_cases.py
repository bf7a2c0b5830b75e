"""The TensorFlow sweep's cases that move values: slices, scatters, segments, sparse and ragged tensors."""

from itertools import product

import numpy as np

from compiler.loaders.tensorflow.startup import tf
from sweeps.tensorflow_cases import CUBE, IMAGE, MOVED, ROWS, USUAL, call, case, like, ops, raw
from sweeps.tensorflow_judge import Input, between, data, one_of

s = np.s_
for key in [
    *(s[1], s[-1], s[:, -2:0], s[1:, 3:1], s[-9:9], s[::-1], s[:, 3:0:-2], s[:, -9::-1], s[:, :-9:-1], s[..., 1]),
    *(s[None, ..., None], s[0, ..., None, 1:], s[:, None, -1, ::2], s[..., None, :, 0], s[...], s[2, -1, 4]),
]:
    case(
        f"StridedSlice {key}".replace("slice", "").replace(", ", ","), lambda x, key=key: x[key], CUBE, types=MOVED[:2]
    )
raw("StridedSlice", [CUBE], [2, 1], [1, 3], [2, -1], begin_mask=3, end_mask=1)
case("StridedSlice at a given place", lambda x, i: [x[:, i], x[:, i:], x[:, :i:-1]], CUBE, between(-4, 4))
case("StridedSlice of a given window", lambda x, i: x[..., i : i + 2], CUBE, between(0, 3))
case("StridedSlice by half the size", lambda x: x[: tf.shape(x)[0] // 2], CUBE)
raw("Slice", [CUBE], [1, 0, 2], [-1, 0, 2], types=MOVED)
raw("Slice", [CUBE], np.int64([1, 1, 2]), np.int64([1, -1, -1]))
raw("Slice", [CUBE, between(0, 3, 3)], [-1, 2, -1])
raw("Slice", [CUBE, between(0, 3, 3), between(-1, 2, 3)])
for shape in ([-1], [5, -1, 2], [-1, 20]):
    raw("Reshape", [CUBE], shape, types=MOVED, free=shape != [5, -1, 2])
case("Reshape to an empty shape", lambda x: tf.reshape(x[:, :0], [0, 7]), CUBE)
case("Reshape by its own batch", lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), CUBE)
case("Reshape by another's batch", lambda x, y: tf.reshape(x, [ops.Shape(input=y)[0], -1]), CUBE, data(6))
raw("Reshape", [CUBE, one_of([6, 10], [-1, 4], [2, -1])])
raw("Squeeze", [data(3, 1, 4, 1)], axis=[-1], types=MOVED)
raw("Squeeze", [data(3, 1, 4, 1)], free=False)
for axis in (0, -1, 2):
    raw("ExpandDims", [ROWS], axis)
    case(f"Pack {axis}", lambda *x, axis=axis: tf.stack(x, axis), ROWS, ROWS, types=MOVED)
    raw("Unpack", [CUBE], num=CUBE.shape[axis], axis=axis, free=axis != 0)
    case(f"ConcatV2 {axis}", lambda a, b, axis=axis: tf.concat([a, b, a], axis), CUBE, CUBE, types=MOVED)
case("ConcatV2 with nothing", lambda x: tf.concat([tf.zeros([0, 6]), x], 0), ROWS)
case("Concat", lambda *x: ops.Concat(concat_dim=1, values=x), ROWS, ROWS)
case("Split", lambda x: tf.split(x, 3, -1), ROWS, types=MOVED)
raw("SplitV", [ROWS], [1, -1, 0], 0, num_split=3, types=MOVED)
raw("SplitV", [ROWS], [2, 4], -1, num_split=2)
raw("SplitV", [ROWS, one_of([2, 4], [-1, 1], [0, 6])], 1, num_split=2)
for order in ([2, 0, 1], [0, -1, 1]):
    raw("Transpose", [CUBE], order, types=MOVED)
case("Transpose of all axes", tf.transpose, CUBE)
raw("Transpose", [CUBE, one_of([2, 0, 1], [0, 2, 1])], free=False)
for repeats in ([2, 3], [1, 0]):
    raw("Tile", [ROWS], repeats, types=MOVED)
raw("Tile", [ROWS, between(0, 3, 2)])
raw("BroadcastTo", [data(4, 1)], [2, 4, 3], types=MOVED, free=False)
case("BroadcastTo another's shape", lambda x, y: tf.broadcast_to(y, ops.Shape(input=x)), ROWS, data(6, free=()))
case("Fill", lambda x, value: tf.fill(ops.Shape(input=x), value), ROWS, data(), types=MOVED)
raw("Range", [between(-5, 3), between(3, 9), between(1, 4)], free=False)
raw("Range", [one_of(2**40, dtype="int64"), one_of(2**40 - 9, dtype="int64"), one_of(-2, dtype="int64")], free=False)
raw("Range", [between(0, 1, dtype="float32"), between(2, 3, dtype="float32")], 0.25, free=False)
for axes in ([0], [-1, 1], [0, 1, 2], np.int32([])):
    raw("ReverseV2", [CUBE], axes, types=MOVED)
raw("ReverseSequence", [CUBE, between(0, 5, 3, free=(0,))], seq_dim=1, types=MOVED)
raw("ReverseSequence", [CUBE, between(0, 4, 5, dtype="int64")], seq_dim=0, batch_dim=2)
for shift, axis in [(-7, 0), ([2], [-1]), ([1, 2, 9], [1, 2, 1])]:
    raw("Roll", [CUBE], shift, axis, types=MOVED)
raw("Roll", [CUBE, between(-9, 9)], 1)
WIDTHS = [[1, 0], [0, 0], [2, 3]]
raw("Pad", [CUBE], WIDTHS, types=(*MOVED, "uint8", "uint64"))
raw("Pad", [CUBE, between(0, 3, 3, 2)])
case("PadV2", lambda x, fill: tf.pad(x, WIDTHS, constant_values=fill), CUBE, data(), types=(*MOVED, "int8", "float16"))
for mode in ("REFLECT", "SYMMETRIC"):
    raw("MirrorPad", [CUBE], WIDTHS, mode=mode, types=USUAL)
    raw("MirrorPad", [CUBE, between(0, 3, 3, 2)], mode=mode)
raw("DepthToSpace", [data(2, 3, 2, 8)], block_size=2, types=USUAL)
raw("SpaceToDepth", [data(2, 6, 4, 3)], block_size=2, types=USUAL)
for block, widths in [([2, 2], [[1, 0], [0, 2]]), ([3, 2], [[1, 1], [0, 0]]), ([2], [[0, 1]])]:
    raw("SpaceToBatchND", [IMAGE], block, widths, types=USUAL)
    raw("BatchToSpaceND", [data(12, 3, 4, 2)], block, widths, types=USUAL)
raw("Where", [CUBE], types=(*MOVED, "uint8"))
case("Where as a mask", lambda x: tf.boolean_mask(x, x > 0), ROWS)

for axis, indices in product((-1, 0, 1), (between(-4, 7, 3, 4, free=(0,)), between(-4, 7, 9, dtype="int64"))):
    raw("OneHot", [indices], 5, 1.0, 0.0, axis=axis)
for dtype in ("int32", "int64", "uint8"):
    case(
        f"OneHot by {dtype}",
        lambda i, on, off: tf.one_hot(i, 3, on, off),
        data(9, dtype=dtype),
        data(),
        data(),
        types=MOVED,
    )
raw("OneHot", [between(-1, 4), between(1, 5)], 1, 0, free=False)
raw("Gather", [CUBE, between(0, 3, 2, 2)], types=MOVED)
for axis, batch, shape in [
    (1, 0, ()),
    (-1, 0, (2, 3)),
    (1, 1, (3, 2)),
    (-1, 1, (3, 2, 2)),
    (2, 2, (3, 4)),
    (2, -1, (3, 2)),
]:
    raw("GatherV2", [CUBE, between(0, 4, *shape, free=(0,))], axis, batch_dims=batch, types=MOVED[:2])
for shape in [(2,), (4, 1), (2, 3, 3)]:
    raw("GatherNd", [CUBE, between(0, 3, *shape)], types=MOVED)
PLACES = between(0, 3, 7, 2)
raw("ScatterNd", [PLACES, data(7, 5, free=())], [3, 4, 5], types=(*USUAL, "bool"), sums=True, free=False)
for kind in ("Add", "Sub", "Max", "Min"):
    raw(f"TensorScatter{kind}", [CUBE, PLACES, data(7, 5, free=())], types=USUAL, sums=True, without=["nan"])
raw("TensorScatterUpdate", [CUBE, one_of([[2], [0]], [[1], [2]]), data(2, 4, 5, free=())], types=MOVED)

SORTED_IDS = Input((4,), "int32", lambda random: np.sort(random.integers(0, 5, 4)))
for kind in ("Sum", "Mean", "Prod", "Max", "Min"):
    settings = {"types": USUAL, "sums": kind in ("Sum", "Mean"), "without": ["nan"] * (kind in ("Max", "Min"))}
    raw(f"Segment{kind}", [ROWS, SORTED_IDS], **settings)
    if kind != "Mean":
        raw(f"UnsortedSegment{kind}", [ROWS, between(-1, 4, 4, free=(0,))], 5, **settings)
        raw(f"UnsortedSegment{kind}", [CUBE, between(-1, 9, 3, 4, dtype="int64", free=(0,))], 9, **settings)
for kind in ("Sum", "Mean", "SqrtN"):
    raw(f"SparseSegment{kind}", [CUBE, between(0, 3, 4, free=(0,)), SORTED_IDS], sums=True)
    raw(f"SparseSegment{kind}WithNumSegments", [CUBE, between(0, 3, 4, free=(0,)), SORTED_IDS], 6, sums=True)
for kind, shape in [("Bincount", (9,)), ("Bincount", (3, 4)), ("DenseBincount", (9,)), ("DenseBincount", (3, 4))]:
    bins = between(0, 7, *shape, free=(0,))
    raw(kind, [bins], 5, np.float32([]))
    case(
        f"{kind} {len(shape)} weighted",
        lambda x, y, k=kind: call(k)(x, 5, y),
        bins,
        data(*shape),
        types=USUAL,
        sums=True,
    )
    if kind == "DenseBincount":
        raw(kind, [bins], 5, np.int32([]), binary_output=True)
raw("DynamicPartition", [ROWS, between(0, 3, 4, free=(0,))], num_partitions=3, types=MOVED)
case(
    "DynamicStitch",
    lambda a, b: tf.dynamic_stitch([[3, 0, 1, 2], [[1, 4], [5, 0]]], [a, b]),
    ROWS,
    data(2, 2, 6),
    types=MOVED,
)
ORDER = Input((4,), "int32", lambda random: random.permutation(4))
case("ParallelDynamicStitch", lambda i, x: ops.ParallelDynamicStitch(indices=[i], data=[x]), ORDER, ROWS)

for below, above in [(0, 0), (-1, 0), (1, 2), (-1, -1)]:
    raw("MatrixBandPart", [CUBE], below, above, types=MOVED)
raw("MatrixBandPart", [ROWS, between(-1, 3), between(-1, 3)])
raw("MatrixDiag", [ROWS], types=MOVED)
raw("MatrixDiagPart", [CUBE], types=MOVED)
raw("MatrixSetDiag", [CUBE, data(3, 4)], types=MOVED)
for k, align in [*product((0, -1, 2), ["RIGHT_LEFT"]), *product([[-2, 1], [1, 3]], ("LEFT_RIGHT", "RIGHT_LEFT", None))]:
    version, form = ("V3", {"align": align}) if align else ("V2", {})
    raw(f"MatrixDiagPart{version}", [CUBE], k, 9.0, **form)

    def rebuilt(x, y, k=k, version=version, form=form):
        part = call(f"MatrixDiagPart{version}", k, 0.0, **form)(y)
        sizes = [(-1, -1), (4, 5), (4, -1), (-1, 5)]
        made = [call(f"MatrixDiag{version}", k, *size, 7.0, **form)(part) for size in sizes]
        return [call(f"MatrixSetDiag{version}", k, **form)(x, part), *made]

    case(
        f"MatrixSetDiag{version} and MatrixDiag{version} {k} {align}".replace(", ", ","),
        rebuilt,
        CUBE,
        CUBE,
        free=isinstance(k, int),  # TensorFlow mistakes the rank of a band with free sizes
    )
case("MatrixDiagV3 as eye", lambda x: tf.eye(tf.shape(x)[0], batch_shape=[2]) * x[0, 0], ROWS)
case("MatrixSetDiagV3 as eye", lambda x: tf.eye(tf.shape(x)[0], 3) * x[0, 0], ROWS)

ENTRIES = one_of([[0, 1], [0, 3], [2, 0], [4, 2]], [[1, 0], [1, 1], [1, 2], [3, 3]], dtype="int64", free=(0,))
SHAPE = np.int64([5, 4])
case("SparseToDense", lambda i, x, y: call("SparseToDense")(i, SHAPE, x, y), ENTRIES, data(4), data(), types=MOVED)
case("SparseToDense of one value", lambda i, x: call("SparseToDense", 0.0)(i, [6], x), one_of([1, 4], [0, 5]), data())
raw("SparseReshape", [ENTRIES], SHAPE, np.int64([2, -1, 2]))
case(
    "SparseFillEmptyRows",
    lambda i, x: call("SparseFillEmptyRows", SHAPE, like(x, 7))(i, x)[:3],
    ENTRIES,
    data(4),
    types=USUAL,
)
for operation in ("union", "intersection", "a-b", "b-a"):
    raw("DenseToDenseSetOperation", [ROWS, data(4, 3)], set_operation=operation, types=("int32", "int64"))
SPLITS = one_of([0, 2, 2, 5, 6], [0, 0, 1, 6, 6], dtype="int64", free=(0,))


def ragged(values, splits):
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def parts(tensor):
    return [tensor.flat_values, *tensor.nested_row_splits]


case("RaggedTensorToTensor", lambda x, at: ragged(x, at).to_tensor(like(x, 1)), data(6), SPLITS, types=MOVED)
case("RaggedTensorToTensor cut", lambda x, at: ragged(x, at).to_tensor(shape=[5, 2, 3]), data(6, 3), SPLITS)
case(
    "RaggedTensorToTensor by rows",
    lambda x, rows: tf.RaggedTensor.from_value_rowids(x, tf.cast(rows, tf.int64), 6, validate=False).to_tensor(),
    data(4),
    SORTED_IDS,
)
case(
    "RaggedTensorToSparse",
    lambda x, at: ops.RaggedTensorToSparse(rt_nested_splits=[at], rt_dense_values=x),
    data(6),
    SPLITS,
)
case("RaggedGather", lambda x, at, i: parts(tf.gather(ragged(x, at), i)), data(6), SPLITS, between(0, 4, 3))
raw("RaggedRange", [between(-3, 3, 4), between(-3, 6, 4), one_of([2, 3, -2, 1], [1, 1, 1, 1])], free=False)
raw("RaggedRange", [one_of([0.5, 3, -1], dtype="float32", free=(0,))], 2.0, 0.75)
case(
    "RaggedTensorToVariant and RaggedTensorFromVariant",
    lambda x, at: parts(tf.map_fn(lambda row: row + 1, ragged(x, at))),
    data(6),
    SPLITS,
)
