"""Records what Darknet gives for each layer and option that we convert, into darknet.zip.

Usage: record_darknet.py ALEXEYAB_LIBRARY PJREDDIE_LIBRARY
Each is that fork's libdarknet.so, without GPU support. The recordings are of commits 59596d78 and f6afaabc.
"""

import ctypes
import io
import os
import re
import struct
import sys
import tempfile
import zipfile
from ctypes import POINTER, c_float, c_int, c_void_p
from pathlib import Path

import numpy as np
from hard_values import hard_images

IMAGE = (2, 4, 12, 8)
CLASSES = 2
HEADERS = {"alexeyab": struct.pack("<3iq", 0, 2, 5, 0), "pjreddie": struct.pack("<3iq", 0, 2, 0, 0)}


def section(kind, **options):
    return f"[{kind}]\n" + "".join(f"{key.rstrip('_')}={value}\n" for key, value in options.items()), np.zeros(0)


def statistics(random, count):
    """Scales, means and variances. Two of the variances are so small that the epsilon decides the result."""
    return np.concatenate([random.randint(8, 64, 2 * count) / 32, [0, 1e-6], random.randint(8, 64, count - 2) / 32])


def conv(channels=4, filters=4, size=3, **options):
    """A convolution, with weights to suit."""
    random = np.random.RandomState(channels + filters + size)
    text, _ = section("convolutional", **{"filters": filters, "size": size, "activation": "linear", **options})
    normalisation = statistics(random, filters) if options.keys() & {"batch_normalize", "cbn"} else []
    kernel = random.randint(-8, 9, filters * channels // options.get("groups", 1) * size**2) / 32
    return text, np.concatenate([random.randint(-32, 33, filters) / 32, normalisation, kernel])


def connected(**options):
    random = np.random.RandomState(0)
    normalisation = statistics(random, 3) if "batch_normalize" in options else []
    values = np.concatenate([random.randint(-8, 9, 3 + 3 * 384) / 64, normalisation])
    return section("connected", output=3, **options)[0], values


def head(kind, activation="linear", **options):
    settings = {"anchors": "1,2, 3,4, 5,3", "num": 3, "classes": CLASSES, **options}
    anchors = len(options.get("mask", "0,1,2").split(",")) if kind == "yolo" else 3
    text, values = conv(filters=7 * anchors, size=1, stride=2, activation=activation)
    return [(text, values / 4), section(kind, **settings)]  # so that no box's size overflows


def random_windows(seed):
    """A convolution and a pooling with random settings, small enough for the image."""
    pick = np.random.RandomState(seed).choice
    size = pick([2, 3, 3, 4])
    first = conv(
        size=size,
        dilation=pick([1, 2]),
        padding=pick(range((size + 1) // 2)),
        groups=pick([1, 2, 4]),
        stride_x=pick([1, 2]),
        stride_y=pick([1, 2, 3]),
        activation=pick(ACTIVATIONS),
    )
    size = pick([2, 3])
    return [first, section("maxpool", size=size, stride=pick([1, 2, 3]), padding=pick(range(2 * size - 1)))]


PAIR = [conv(pad=1), conv(size=1)]
ACTIVATIONS = ("linear", "leaky", "relu", "relie", "mish", "swish", "logistic", "tanh")
ALEXEYAB = {
    **{name: [conv(activation=name)] for name in ACTIVATIONS},
    "elu": [conv(activation="tanh"), conv(activation="elu")],  # Darknet's overflows to NaN past 88
    "defaults": [(section("conv")[0], np.array([0.5, 1, -1, 2, -2])), section("max"), section("upsample")],
    "pad": [conv(size=5, pad=1, padding=1)],
    "pad even": [conv(size=2, pad=1)],
    "padding": [conv(padding=2)],
    "stride": [conv(stride=2, pad=1)],
    "stride_x and stride_y": [conv(stride=2, stride_y=3, pad=1), conv(size=1, stride_x=2)],
    "groups": [conv(groups=2), conv(groups=4)],
    "dilation": [conv(dilation=2, pad=1), conv(dilation=3, pad=1, stride=2), conv(size=1, dilation=2)],
    "dilation without padding": [conv(dilation=2), conv(size=1)],
    "dilation short of padding": [conv(size=5, dilation=2, padding=1, groups=2, stride_y=2)],
    "dilation with spare padding": [conv(size=7, pad=1), conv(size=2, dilation=2, pad=1)],
    "batch_normalize": [conv(batch_normalize=1)],
    "cbn": [conv(cbn=1)],
    "training options": [conv(clip=0.1, dot=1, grad_centr=1, angle=30, learning_rate=3, assisted_excitation=1)],
    "connected": [conv(size=1), connected(activation="leaky"), section("softmax")],
    "connected batch_normalize": [conv(size=1), connected(activation="linear", batch_normalize=1)],
    "connected defaults": [conv(size=1), connected(cbn=1)],
    "softmax groups": [conv(size=1), section("softmax", groups=6, temperature=2.5)],
    "maxpool": [section("maxpool", size=2, stride=2)],
    "maxpool stride 1": [section("maxpool", size=2, stride=1)],
    "maxpool wide": [section("maxpool", size=5, stride=1)],
    "maxpool padding": [section("maxpool", size=3, stride=2, padding=0), section("maxpool", size=3, padding=3)],
    "maxpool stride_x": [section("maxpool", stride=3, stride_x=2)],
    "classifier": [
        conv(),
        section("dropout", probability=0.5),
        section("avgpool"),
        section("softmax", groups=1),
        section("cost"),
    ],
    "crop": [section("crop", crop_height=7, crop_width=5, flip=1, angle=30, shift=1), conv(size=1)],
    "crop noadjust": [section("crop", crop_height=6, crop_width=8, noadjust=1), conv(size=1)],
    "route": [*PAIR, section("route", layers="-1, 0")],
    "route groups": [*PAIR, section("route", layers="-1,-2", groups=2, group_id=1), conv()],
    "shortcut": [*PAIR, section("shortcut", activation="leaky", from_=-2)],
    "shortcut of three": [*PAIR, conv(pad=1), section("shortcut", activation="mish", from_="-2,0")],
    "shortcut from wider": [conv(filters=6, pad=1), conv(6, size=1), section("shortcut", from_=-2)],
    "shortcut from narrower": [conv(pad=1), conv(filters=6, size=1), section("shortcut", from_=-2)],
    "scale_channels": [conv(), section("avgpool"), conv(size=1), section("scale_channels", from_=-3), conv()],
    "sam": [*PAIR, section("sam", from_=-2, activation="leaky"), conv(size=1)],
    "upsample": [section("upsample", stride=3, scale=0.5)],
    "reorg": [conv(pad=1), section("reorg", stride=2)],
    "reorg of eight channels": [conv(filters=8, pad=1), section("reorg", stride=2)],
    "yolo": head("yolo", mask="1,2"),
    "yolo without a mask": head("yolo", softmax=1),
    "yolo scale_x_y": head("yolo", mask="0", scale_x_y=1.2),
    "yolo new_coords": head("yolo", "logistic", mask="2,0", scale_x_y=2.0, new_coords=1),
    "yolo read by a later layer": [*head("yolo", mask="1,2", scale_x_y=1.5), conv(14), *head("yolo", mask="0")],
    "region": head("region", softmax=1, coords=4),
    "region without softmax": head("region"),
    "region with options that only yolo has": head("region", softmax=1, mask="2,1,0", scale_x_y=2, new_coords=1),
    **{f"random {seed}": random_windows(seed) for seed in range(30)},
}
PJREDDIE = {
    "shortcut from larger": [conv(pad=1), conv(filters=6, stride=2, pad=1), section("shortcut", from_=-2)],
    "shortcut alpha and beta": [conv(pad=1), conv(filters=6, size=1), section("shortcut", from_=0, alpha=0.5, beta=3)],
}


class Detection(ctypes.Structure):
    """A box of AlexeyAB's fork."""

    _fields_ = (
        ("box", c_float * 4),
        ("counts", c_int * 2),
        ("scores", POINTER(c_float)),
        ("mask", c_void_p),
        ("objectness", c_float),
        ("rest", c_int * 11),
    )


def load(library, cfg, weights):
    """The network, and the shape of its output, which Darknet tells only in the table of layers that it prints."""
    loader = getattr(library, "load_network_custom", library.load_network)
    loader.restype = c_void_p
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as table:
        paths = [Path(folder, name) for name in ("model.cfg", "model.weights")]
        paths[0].write_bytes(cfg)
        paths[1].write_bytes(weights)
        terminal = os.dup(2)
        os.dup2(table.fileno(), 2)
        network = c_void_p(loader(*map(bytes, paths), 0, 1))
        os.dup2(terminal, 2)
        table.seek(0)
        last = re.findall(r"(?:->|outputs:)((?: *\d+ *x)* *\d+)", table.read())[-1]
    return network, [int(extent) for extent in last.split("x")][::-1]


def boxes(library, network):
    """Every box of every head. A region's objectness is 1 here, and shows only in its class scores."""
    library.get_network_boxes.restype = POINTER(Detection)
    count = c_int()
    threshold = c_float(-np.inf)
    size = IMAGE[:1:-1]
    found = library.get_network_boxes(network, *size, threshold, threshold, None, 1, ctypes.byref(count), 0)
    return np.array([[*row.box, row.objectness, *row.scores[:CLASSES]] for row in found[: count.value]], "f4")


def record(library, header, layers):
    texts, values = zip(section("net", channels=4, height=12, width=8), *layers, strict=True)
    cfg = "\n".join(texts).encode()
    weights = header + np.concatenate(values).astype("<f4").tobytes()
    network, shape = load(library, cfg, weights)
    predict = getattr(library, "network_predict_ptr", library.network_predict)
    predict.restype = POINTER(c_float)

    def run(image):
        y = predict(network, image.ctypes.data_as(c_void_p))
        return boxes(library, network) if b"anchors" in cfg else np.ctypeslib.as_array(y, shape).copy()

    outputs = io.BytesIO()
    np.savez(outputs, *(np.stack([run(image) for image in batch]) for batch in hard_images(IMAGE)))
    return {"model.cfg": cfg, "model.weights": weights, "outputs.npz": outputs.getvalue()}


def main():
    forks = zip(sys.argv[1:], HEADERS.values(), (ALEXEYAB, PJREDDIE), strict=True)
    with zipfile.ZipFile(Path(__file__).with_name("darknet.zip"), "w") as bundle:
        for path, header, cases in forks:
            library = ctypes.CDLL(path)
            for name, layers in cases.items():
                for file, content in record(library, header, layers).items():
                    bundle.writestr(zipfile.ZipInfo(f"{name}/{file}"), content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
