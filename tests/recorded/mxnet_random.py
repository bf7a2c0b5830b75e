"""MXNet operators with random settings. A maker takes the input, of shape (2, 4, 7, 6), and a function that picks.

Some of the settings are invalid. The recorder leaves out those that MXNet refuses.
"""

import mxnet as mx

S = mx.sym
BOOLEANS = [False, True]


def some(pick, **choices):
    """Settings, of which a third are left to their defaults."""
    return {key: pick(values) for key, values in choices.items() if pick([0, 1, 1])}


def pairs(*values):
    return [(a, b) for a in values for b in values]


def small(x, pick):
    """A part of the input, of any rank."""
    shape = pick([(6,), (3, 4), (1, 5), (2, 3, 4), (2, 1, 3), (2, 3, 2, 2), (1, 2, 1, 3)])
    whole = {1: (336,), 2: (8, 42), 3: (8, 7, 6), 4: (2, 4, 7, 6)}[len(shape)]
    part = S.slice(S.Reshape(x, shape=whole), begin=(0,) * len(shape), end=shape)
    return part, len(shape)


def axes(pick, rank):
    return tuple(pick([axis, axis - rank]) for axis in range(rank) if pick([0, 1, 1]))


def convolution(x, pick):
    settings = some(pick, stride=pairs(1, 2, 3), pad=pairs(0, 1, 2), dilate=pairs(1, 1, 2), num_group=[1, 2])
    make = pick([S.Convolution, S.Convolution_v1])
    return make(x, kernel=pick(pairs(1, 2, 3)), num_filter=2, **settings, **some(pick, no_bias=BOOLEANS))


def deconvolution(x, pick):
    settings = some(pick, pad=pairs(0, 1), num_group=[1, 2], no_bias=BOOLEANS)
    settings.update(pick([{"dilate": pick(pairs(1, 2))}, {"stride": pick(pairs(2, 3)), "adj": pick(pairs(0, 1))}]))
    if "stride" in settings:
        settings.update(some(pick, target_shape=[(0, 0), *pairs(5, 6)]))
    return S.Deconvolution(S.Crop(x, h_w=(3, 3)), kernel=pick(pairs(2, 3)), num_filter=2, **settings)


def pooling(x, pick):
    rank = pick([1, 2, 2, 2, 3])
    shape = {1: (2, 4, 42), 2: (2, 4, 7, 6), 3: (1, 2, 4, 7, 6)}[rank]
    kernel, stride, pad = (tuple(pick(sizes) for _ in range(rank)) for sizes in ([2, 3, 4], [2, 3], [0, 1]))
    settings = some(pick, pool_type=["max", "avg", "sum"], pooling_convention=["valid", "full", "full"], pad=[pad])
    settings.update(kernel=kernel, stride=stride, global_pool=pick([False] * 7 + [True]))
    if rank == 2 and pick(BOOLEANS):
        return S.Pooling_v1(x, **settings)
    return S.Pooling(S.Reshape(x, shape=shape), **settings, **some(pick, count_include_pad=BOOLEANS))


def normalisation(x, pick):
    y, rank = small(x, pick)
    eps = some(pick, eps=[1e-5, 0.25])
    axis = {"axis": pick(range(-rank, rank))}
    makers = [
        lambda: S.BatchNorm(y, **eps, **axis, **some(pick, fix_gamma=BOOLEANS, use_global_stats=BOOLEANS)),
        lambda: S.BatchNorm_v1(S.Crop(x, h_w=(2, 2)), **eps, **some(pick, fix_gamma=BOOLEANS)),
        lambda: S.LayerNorm(y, **eps, **axis),
        lambda: S.InstanceNorm(S.Crop(x, h_w=(2, 3)), **eps),
        lambda: S.L2Normalization(y, **eps, **some(pick, mode=["instance", "channel", "spatial"])),
        lambda: S.LRN(S.Crop(x, h_w=(2, 2)), nsize=pick([1, 3, 5]), **some(pick, alpha=[1], beta=[0.5], knorm=[3])),
    ]
    return pick(makers)()


def activation(x, pick):
    y, rank = small(x, pick)
    axis = some(pick, axis=range(-rank, rank), temperature=[0.5, 3])
    makers = [
        lambda: S.softmax(y, **axis),
        lambda: S.log_softmax(y, **axis),
        lambda: S.SoftmaxActivation(y, **some(pick, mode=["instance", "channel"])),
        lambda: S.SoftmaxOutput(S.Crop(x, h_w=(2, 2)), **some(pick, multi_output=BOOLEANS, preserve_shape=BOOLEANS)),
        lambda: S.LeakyReLU(y, act_type=pick(["leaky", "prelu", "elu"]), **some(pick, slope=[-0.5, 2])),
        lambda: S.FullyConnected(y, num_hidden=2, **some(pick, flatten=BOOLEANS, no_bias=BOOLEANS)),
    ]
    return pick(makers)()


def reduction(x, pick):
    y, rank = small(x, pick)
    if pick([0, 1, 1]):
        settings = some(pick, axis=[axes(pick, rank)], keepdims=BOOLEANS, exclude=BOOLEANS)
        return pick([S.sum, S.mean, S.max, S.min, S.prod])(y, **settings)
    return pick([S.argmax, S.argmin])(y, **some(pick, axis=range(-rank, rank), keepdims=BOOLEANS))


def slicing(x, pick):
    y, rank = small(x, pick)
    count = pick(range(1, rank + 1))
    ends = [None, None, 0, 1, 2, -1, -2, 9, -9]
    begin, end, step = (tuple(pick(values) for _ in range(count)) for values in (ends[:6], ends, [None, 1, 2, -1, -2]))
    axis = pick(range(-rank, rank))
    makers = [
        lambda: S.slice(y, begin=begin, end=end, **some(pick, step=[step])),
        lambda: S.slice_axis(y, axis=axis, begin=pick([0, 1, -1, -2]), end=pick(ends)),
        lambda: S.slice_like(pick([x, S.Flatten(x)]), y, axes=axes(pick, 2)),
        lambda: S.split(y, axis=axis, num_outputs=pick([1, 2, 3]), squeeze_axis=rank > 1 and pick(BOOLEANS)),
        lambda: S.Crop(x, h_w=pick(pairs(1, 2, 3)), **some(pick, offset=pairs(0, 3), center_crop=BOOLEANS)),
    ]
    return pick(makers)()


def rearrangement(x, pick):
    y, rank = small(x, pick)
    axis = pick(range(-rank, rank))
    codes = sum((pick([(0,), (-1,), (-2,), (-3,), (-4, 1, -1), (-4, -1, 2), (2,)]) for _ in range(pick([1, 2]))), ())
    makers = [
        lambda: S.Reshape(y, shape=codes + pick([(-1,), (-2,)]), **some(pick, reverse=BOOLEANS)),
        lambda: S.squeeze(y, **some(pick, axis=[axis, ()])),
        lambda: S.expand_dims(y, axis=pick(range(-rank - 1, rank + 1))),
        lambda: S.tile(y, reps=tuple(pick([1, 2]) for _ in range(pick(range(4))))),
        lambda: S.repeat(y, repeats=2, **some(pick, axis=[axis])),
        lambda: S.stack(y, -y, **some(pick, axis=range(-rank - 1, rank + 1))),
        lambda: S.concat(y, -y, dim=axis),
        lambda: S.swapaxes(y, **some(pick, dim1=range(rank), dim2=range(rank))),
        lambda: S.Flatten(y),
        lambda: S.UpSampling(S.Crop(x, h_w=(2, 1)), scale=pick([1, 2, 5, 7]), sample_type="nearest"),
    ]
    return pick(makers)()


def arithmetic(x, pick):
    dtype = pick(["float32", "float64", "int32", "int64"])
    y = S.Cast(small(x, pick)[0] * 4, dtype=dtype)
    scalar = pick([2, -3, 2.5, -1.5])
    names = "plus minus rminus mul div maximum minimum greater lesser_equal equal not_equal"
    with_scalar = getattr(S._internal, f"_{pick(names.split())}_scalar")
    makers = [
        lambda: with_scalar(y, scalar=scalar),
        lambda: with_scalar(y, scalar=scalar, is_int=False),
        lambda: S.clip(y, -abs(scalar), pick([0.5, 3])),
        lambda: pick([S.sign, S.abs, S.negative, S.square, S.mean, S.sum, S.max])(y),
        lambda: y / (S.abs(y * 3 - 1) - 9),
    ]
    return pick(makers)()


def box_nms(x, pick):
    """Rows of a class from -1 up, a score and a box, on a grid, so that scores and overlaps tie."""
    values = S.floor(S.clip(S.Reshape(S.slice_axis(x, axis=1, begin=0, end=2), shape=(2, 14, 6)), -1, 1) * 2) / 2
    label, score, low, size = (
        S.slice_axis(values, axis=2, begin=a, end=b) for a, b in ((0, 1), (1, 2), (2, 4), (4, 6))
    )
    rows = S.concat(label, score + 0.5, low, low + size + pick([0.5, 2]), dim=2)
    formats = ["corner", "center"]
    settings = some(pick, overlap_thresh=[0, 0.25, 1], topk=[0, 1, 5, 99], id_index=[0], force_suppress=BOOLEANS)
    settings.update(some(pick, in_format=formats, out_format=formats))
    settings.update(pick([{}, some(pick, valid_thresh=[-1, 0.5], background_id=[0, 1])]))
    return S.contrib.box_nms(rows, **settings)


def multibox_prior(x, pick):
    settings = some(pick, sizes=[(0.5,), (0.25, 1.5)], ratios=[(4,), (1, 0.25), (2, 1)], clip=BOOLEANS)
    settings.update(some(pick, steps=[(0.25, 0.5), (0, 0.5)], offsets=pairs(0, 1)))
    return S.contrib.MultiBoxPrior(S.Crop(x, h_w=(2, 3)), **settings)


def multibox_detection(x, pick):
    anchors = S.contrib.MultiBoxPrior(S.Crop(x, h_w=(2, 2)), sizes=(0.5, 1, 0.75))
    values = S.floor(S.clip(S.Flatten(x), -2, 2) * 2) / 2
    scores, offsets = (S.slice_axis(values, axis=1, begin=start, end=start + 48) for start in (0, 48))
    settings = some(pick, threshold=[-3, 0.5, 1], nms_threshold=[-1, 0.2, 0.7, 2], nms_topk=[0, 1, 5])
    settings.update(some(pick, clip=BOOLEANS, force_suppress=BOOLEANS))
    return S.contrib.MultiBoxDetection(S.Reshape(scores, shape=(2, 4, 12)), offsets, anchors, **settings)


MAKERS = [
    *(convolution, deconvolution, pooling, normalisation, activation, reduction, slicing, rearrangement, arithmetic),
    *(box_nms, multibox_prior, multibox_detection),
]
