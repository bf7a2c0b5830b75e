"""Records what the installed MXNet gives on hard values, into mxnet-VERSION.zip.xz.

Run it with MXNET_MKLDNN_ENABLED=0, in an environment of its own: pip install mxnet==1.9.1 numpy==1.23.5
Of 1.2.1 and 1.4.1, it records only the operators whose meaning has changed since. A current Python can import
1.2.1 once the `yield` in a list comprehension is taken out of its gluon/data/dataloader.py.
"""

import io
import lzma
import tempfile
import zipfile
from pathlib import Path
from random import Random

import mxnet as mx
import mxnet_random
import numpy as np
from hard_values import hard_images

IMAGE = (2, 4, 7, 6)
DRAWS = 40  # of each maker
CHANGED = [mxnet_random.box_nms, mxnet_random.multibox_prior]


def record(symbol):
    random = np.random.RandomState(1)
    executor = symbol.simple_bind(mx.cpu(), grad_req="null", data=IMAGE)
    stored = {}
    for kind, arrays in (("arg", executor.arg_dict), ("aux", executor.aux_dict)):
        for name, array in arrays.items():
            values = random.randint(-64, 65, array.shape) / 32  # few digits, so that the file is small
            array[:] = np.abs(values) + 0.25 if name.endswith("var") else values
            stored.update({} if name == "data" or name.endswith("label") else {f"{kind}:{name}": array})
    with tempfile.NamedTemporaryFile() as file:
        mx.nd.save(file.name, stored or {"arg:unused": mx.nd.zeros(1)})
        params = Path(file.name).read_bytes()
    runs = [[y.asnumpy() for y in executor.forward(is_train=False, data=image)] for image in hard_images(IMAGE)]
    outputs = io.BytesIO()
    np.savez(outputs, *map(np.stack, zip(*runs, strict=True)))
    return {"model-symbol.json": symbol.tojson(), "model-0000.params": params, "outputs.npz": outputs.getvalue()}


def random_cases(makers):
    for make in makers:
        for seed in range(DRAWS):
            try:
                yield f"random {make.__name__} {seed}", record(make(mx.sym.Variable("data"), Random(seed).choice))
            except (mx.MXNetError, RuntimeError):
                continue


def cases():
    if mx.__version__ != "1.9.1":
        yield from random_cases(CHANGED)
        return
    from mxnet_examples import CASES  # older versions cannot build them all

    yield from ((name, record(symbol)) for name, symbol in CASES.items())
    yield from random_cases(mxnet_random.MAKERS)


def main():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, files in cases():
            for file, content in files.items():
                bundle.writestr(zipfile.ZipInfo(f"{mx.__version__}/{name}/{file}"), content)
    Path(__file__).with_name(f"mxnet-{mx.__version__}.zip.xz").write_bytes(lzma.compress(archive.getvalue()))


if __name__ == "__main__":
    main()
