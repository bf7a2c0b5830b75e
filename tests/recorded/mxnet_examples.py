"""A small symbol for each MXNet operator and attribute that we convert."""

import mxnet as mx

S = mx.sym
x = S.Variable("data")
positive, other = S.abs(x) + 0.5, S.tanh(x * 3)
column = S.mean(x, axis=(2, 3), keepdims=True)
matrix = S.Flatten(x)
pooled = S.Pooling(x, kernel=(2, 2), stride=(2, 2))
whole = S.Cast(x * 4, dtype="int32")
gaps = S.sqrt(x)
even = S.slice_axis(x, axis=2, begin=0, end=6)


def conv(**settings):
    return S.Convolution(x, **{"kernel": (3, 3), "num_filter": 4, **settings})


def deconv(**settings):
    return S.Deconvolution(x, **{"kernel": (3, 3), "num_filter": 2, "stride": (2, 2), **settings})


def pool(kind, **settings):
    return S.Pooling(x, **{"kernel": (3, 3), "stride": (2, 2), "pool_type": kind, **settings})


def residual_unit():
    """As in SageMaker's image classifier."""
    y = S.BatchNorm(S.identity(x), fix_gamma=True, eps=2e-5, momentum=0.9)
    y = S.Convolution(S.Activation(y, act_type="relu"), kernel=(3, 3), pad=(1, 1), num_filter=4, no_bias=True)
    y = S.Pooling(y + x, global_pool=True, kernel=(7, 7), pool_type="avg")
    return S.SoftmaxOutput(S.FullyConnected(S.Flatten(y), num_hidden=3), name="softmax")


def ssd(**settings):
    """As in SageMaker's object detector."""
    anchors = S.contrib.MultiBoxPrior(x, sizes=(0.3, 0.5), ratios=(1, 2))
    scores, offsets = (S.transpose(conv(num_filter=12, pad=(1, 1)) / 6, axes=(0, 2, 3, 1)) for _ in range(2))
    scores = S.SoftmaxActivation(S.transpose(S.Reshape(scores, shape=(0, -1, 4)), axes=(0, 2, 1)), mode="channel")
    return S.contrib.MultiBoxDetection(scores, S.Flatten(offsets), anchors, **settings)


def box_nms(lowest_class=0, **settings):
    """Rows of a class, a score and a box, some of which are inside out."""
    label, score, low, size = (S.slice_axis(x, axis=3, begin=a, end=b) for a, b in ((0, 1), (1, 2), (2, 4), (4, 6)))
    rows = S.concat(S.floor(S.abs(label) * 1.5) + lowest_class, score + 1, low / 4, low / 4 + size / 2 + 1, dim=3)
    return S.contrib.box_nms(S.Reshape(rows, shape=(0, -1, 6)), **{"overlap_thresh": 0.3, **settings})


def each(name, make, settings):
    return {f"{name} {setting}": make(setting) for setting in settings}


UNARY = "relu sigmoid tanh exp abs floor ceil erf sign negative softsign square identity BlockGrad MakeLoss Flatten"
RESHAPES = [(0, -1), (-1, 0, 0), (0, -3, -2), (0, -4, 2, -1, -2), (-3, -3), (0, -4, -1, 2, 0, 0), (8, 42)]
CASES = {
    **each(
        "Convolution",
        lambda s: conv(**s),
        [
            {},
            {"stride": (2, 1), "pad": (1, 2)},
            {"dilate": (2, 2)},
            {"num_group": 2},
            {"num_group": 4, "no_bias": True},
        ],
    ),
    "Convolution 1-D": S.Convolution(S.Reshape(x, shape=(0, 0, -1)), kernel=(3,), num_filter=2),
    **each(
        "Deconvolution",
        lambda s: deconv(**s),
        [
            {},
            {"pad": (1, 0), "adj": (1, 1)},
            {"no_bias": False},
            {"num_group": 2},
            {"target_shape": (14, 11)},
            {"dilate": (2, 3), "stride": (1, 1)},
        ],
    ),
    **each(
        "FullyConnected", lambda s: S.FullyConnected(x, num_hidden=3, **s), [{}, {"no_bias": True}, {"flatten": False}]
    ),
    **each(
        "BatchNorm",
        lambda s: S.BatchNorm(x, **s),
        [{}, {"fix_gamma": False}, {"eps": 0.5}, {"axis": -1, "use_global_stats": True}],
    ),
    "InstanceNorm": S.InstanceNorm(x),
    **each("LayerNorm", lambda axis: S.LayerNorm(x, axis=axis, eps=0.1), [-1, 1]),
    **each("Pooling", lambda kind: pool(kind, pad=(1, 1)), ["max", "avg", "sum"]),
    **each("Pooling full", lambda kind: pool(kind, pooling_convention="full"), ["max", "avg"]),
    **each(
        "Pooling full padded",
        lambda n: pool("avg", pooling_convention="full", pad=(1, 1), count_include_pad=n),
        [True, False],
    ),
    "Pooling without padding in the count": pool("avg", pad=(1, 1), count_include_pad=False),
    **each("Pooling global", lambda kind: pool(kind, global_pool=True), ["max", "avg", "sum"]),
    **each(
        "Activation", lambda kind: S.Activation(x, act_type=kind), ["relu", "sigmoid", "tanh", "softrelu", "softsign"]
    ),
    **each("LeakyReLU", lambda kind: S.LeakyReLU(x, act_type=kind), ["leaky", "prelu", "elu", "selu", "gelu"]),
    **each("LeakyReLU slope", lambda kind: S.LeakyReLU(x, act_type=kind, slope=0.7), ["leaky", "elu"]),
    "LeakyReLU rrelu": S.LeakyReLU(x, act_type="rrelu", lower_bound=0.2, upper_bound=0.4)[0],
    **each("SoftmaxOutput", lambda s: S.SoftmaxOutput(x, **s), [{}, {"multi_output": True}, {"preserve_shape": True}]),
    **each("SoftmaxActivation", lambda mode: S.SoftmaxActivation(x, mode=mode), ["instance", "channel"]),
    **each(
        "softmax", lambda s: S.Group([S.softmax(x, **s), S.log_softmax(x, **s)]), [{}, {"axis": 1, "temperature": 2}]
    ),
    **each(
        "loss",
        lambda kind: getattr(S, kind)(matrix),
        ["LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput", "SVMOutput"],
    ),
    **each("LRN", lambda s: S.LRN(x, **s), [{"nsize": 3}, {"nsize": 3, "alpha": 0.5, "beta": 0.6, "knorm": 1}]),
    **each(
        "L2Normalization", lambda mode: S.L2Normalization(x, mode=mode, eps=0.1), ["instance", "channel", "spatial"]
    ),
    "L2Normalization of a vector": S.L2Normalization(S.Reshape(column, shape=(-1,)), eps=0.1),
    "UpSampling nearest": S.UpSampling(x, scale=3, sample_type="nearest"),
    **each(
        "UpSampling",
        lambda mode: S.UpSampling(even, pooled, scale=2, sample_type="nearest", multi_input_mode=mode),
        ["concat", "sum"],
    ),
    **each(
        "UpSampling bilinear",
        lambda n: S.UpSampling(x, scale=n, sample_type="bilinear", num_filter=4, num_args=2),
        [2, 3],
    ),
    "Dropout": S.Dropout(x, p=0.5),
    "Embedding": S.Embedding(x * 3, input_dim=5, output_dim=2),
    **each("unary", lambda kind: getattr(S, kind)(x), UNARY.split()),
    **each("positive", lambda kind: getattr(S, kind)(positive), ["log", "sqrt", "reciprocal"]),
    "elementwise": S.Group(
        [
            x + other,
            x - other,
            x * other,
            x / positive,
            positive**other,
            S.maximum(x, other),
            S.minimum(x, other),
            S.add_n(x, other, positive),
        ]
    ),
    "scalars": S.Group(
        [
            x + 2,
            x - 2,
            2 - x,
            x * 2,
            x / 2,
            2 / positive,
            positive**1.5,
            S.pow(2, x),
            S.maximum(x, 0.2),
            S.minimum(x, 0.2),
        ]
    ),
    **each(
        "broadcast",
        lambda kind: getattr(S, f"broadcast_{kind}")(positive, column),
        ["add", "sub", "mul", "div", "power", "maximum", "minimum"],
    ),
    "clip": S.clip(x, -0.5, 1),
    "hard_sigmoid": S.hard_sigmoid(x, alpha=0.4, beta=0.3),
    "Cast": S.Cast(S.Cast(x * 4, dtype="int32"), dtype="float32"),
    **each("Reshape", lambda shape: S.Reshape(x, shape=shape), RESHAPES),
    "Reshape reverse": S.Reshape(x, shape=(-1, 0), reverse=True),
    "Reshape target_shape": S.Reshape(x, target_shape=(1, 4, 0), keep_highest=True),
    **each(
        "SliceChannel",
        lambda s: S.SliceChannel(x, **s),
        [{"num_outputs": 2}, {"num_outputs": 6, "axis": -1, "squeeze_axis": True}],
    ),
    **each("Concat", lambda dim: S.Concat(x, other, dim=dim), [1, 3]),
    "slice": S.slice(x, begin=(None, 1, None), end=(None, -1, 0), step=(1, 2, -2)),
    "slice_axis": S.slice_axis(x, axis=-1, begin=2, end=None),
    **each("slice_like", lambda axes: S.slice_like(x, pooled, axes=axes), [(), (3,)]),
    "Crop like": S.Crop(x, pooled, offset=(1, 2)),
    "Crop centre": S.Crop(x, h_w=(4, 3), center_crop=True),
    **each(
        "Pad",
        lambda mode: S.Pad(x, mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=1.5),
        ["constant", "edge", "reflect"],
    ),
    **each("transpose", lambda axes: S.transpose(x, axes=axes), [(), (0, 2, 3, 1)]),
    "SwapAxis": S.SwapAxis(x, dim1=1, dim2=3),
    "expand_dims and squeeze": S.Group([S.expand_dims(x, axis=-1), S.squeeze(column), S.squeeze(column, axis=2)]),
    "depth_to_space": S.depth_to_space(x, block_size=2),
    **each("reduce", lambda kind: getattr(S, kind)(x, axis=(1, -1)), ["sum", "mean", "max", "min"]),
    "reduce prod": S.prod(S.clip(x, -9, 9), axis=(1, -1)),  # past float32's range, the order would matter
    **each("sum", lambda s: S.sum(x, **s), [{}, {"axis": 1, "exclude": True, "keepdims": True}]),
    "argmax and argmin": S.Group([S.argmax(x, axis=1), S.argmin(x, axis=2, keepdims=True)]),
    "dot": S.dot(matrix, matrix, transpose_b=True),
    "batch_dot": S.batch_dot(S.sum(x, axis=1), S.max(x, axis=1), transpose_a=True),
    "residual unit": residual_unit(),
    "comparisons": S.Group([x > 0.5, x <= other, S.floor(x) == 0, S.floor(x) != 0, S.broadcast_lesser(x, column)]),
    "where": S.Group([S.where(x > 0, S.ones_like(x), other), S.where(S.arange(2), x, S.zeros_like(x))]),
    "repeats": S.Group([S.tile(column, (2, 3)), S.tile(matrix, (2, 1, 1)), S.repeat(x, 2, -2), S.repeat(column, 3)]),
    "broadcasts": S.Group([S.broadcast_axis(column, (2, 3), (2, 5)), S.broadcast_to(column, (0, 0, 3, 1))]),
    "stack and arange": S.broadcast_add(S.stack(x, other, axis=-1), S.arange(1, 2, 0.5)),
    **each(
        "MultiBoxPrior",
        lambda s: S.contrib.MultiBoxPrior(x, sizes=(0.4, 0.7), ratios=(2, 1, 0.5), **s),
        [{}, {"clip": True, "steps": (0.1, 0.2), "offsets": (0.25, 0.75)}],
    ),
    **each(
        "MultiBoxDetection",
        lambda s: ssd(**s),
        [
            {},
            {"threshold": 0.45, "nms_topk": 20, "nms_threshold": 0.3, "clip": False},
            {"force_suppress": True, "variances": (0.2, 0.1, 0.3, 0.1)},
            {"threshold": 0.4, "nms_threshold": 0},
            {"threshold": 2},
        ],
    ),
    **each(
        "box_nms",
        lambda s: box_nms(**s),
        [
            {},
            {"id_index": 0, "topk": 15, "valid_thresh": 0.5},
            {"id_index": 0, "background_id": 0, "force_suppress": True, "out_format": "center"},
            {"id_index": 0, "in_format": "center"},
            {"valid_thresh": 9},
            {"id_index": 0, "lowest_class": -1},
            {"id_index": 0, "lowest_class": -1.5, "force_suppress": True},
            {"topk": 0, "out_format": "center"},
        ],
    ),
    **each(
        "Pooling_v1",
        lambda kind: S.Pooling_v1(
            x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type=kind, pooling_convention="full"
        ),
        ["max", "avg", "sum"],
    ),
    "exclude every axis": S.Group(
        [S.sum(matrix, axis=(0, 1), exclude=True), S.max(x, axis=(3, 2, 1, 0), exclude=True)]
    ),
    "slice_like of a lower rank": S.slice_like(matrix, pooled, axes=(-1,)),
    "squeeze everything or nothing": S.Group([S.squeeze(S.max(x, keepdims=True)), S.squeeze(column, axis=())]),
    "argmax of everything": S.Group([S.argmax(x), S.argmin(x, keepdims=True)]),
    "prelu by row and channel": S.LeakyReLU(x, S.Variable("gamma", shape=(2, 4)), act_type="prelu"),
    "softmax dtype": S.softmax(x, dtype="float64"),
    "amp_cast": S.Group([S.amp_cast(whole, dtype="float16"), S.amp_cast(S.floor(x), dtype="float16")]),
    "integers": S.Group(
        [whole / 2, whole * 1.5, whole > 0.5, S._internal._mul_scalar(whole, scalar=1.5, is_int=False)]
    ),
    "arange of integers": S.broadcast_add(whole, S.arange(0.5, 9, 1.5, dtype="int32")),
    "NaN in a reduction": S.Group([S.max(gaps, 1), S.min(gaps, 3), S.argmax(gaps, 1), S.argmin(gaps, 3)]),
    "NaN": S.Group([S.sign(gaps), S.relu(gaps), S.maximum(gaps, 0), S.clip(gaps, 0, 1), S.where(gaps, x, other)]),
}
