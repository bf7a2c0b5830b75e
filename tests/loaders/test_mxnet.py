"""The conversion, against outputs recorded from MXNet."""

import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import InputError, UnsupportedOperatorError
from compiler.loaders.mxnet.params import read_params
from converted import convert_files
from damage import assert_loads_or_is_refused, damaged, with_a_number_changed
from graphs import assert_same
from recorded.hard_values import hard_images
from recordings import compile_files, read_recordings

RECORDED, OUTPUTS = read_recordings("mxnet-*.zip.xz")
FILES = {case.removeprefix("1.9.1/"): files for case, files in RECORDED.items() if "/random " not in case}
RANDOM = sorted({case.rpartition(" ")[0] for case in RECORDED if "/random " in case})
IMAGES = hard_images((2, 4, 7, 6))
CONFIG = {"data": [2, 4, 7, 6]}
SYMBOL, PARAMS = FILES["residual unit"].values()
# MXNet runs this one, though its shapes have different sizes.
REFUSED = {"1.9.1/random rearrangement 6"}


def assert_as_recorded(run, case):
    for number, image in enumerate(IMAGES):
        theirs = [output[number] for output in OUTPUTS[case]]
        assert_same([case] * len(theirs), run(image), theirs)


def check(folder, files, case="residual unit", config=CONFIG):
    model = compile_files(folder, files, input_shape=config)
    assert_as_recorded(model.run, f"1.9.1/{case}")
    return model


def changed(case, version=10901, **attributes):
    """A case's files, with other attributes in its last node."""
    symbol, params = FILES[case].values()
    document = json.loads(symbol)
    document["attrs"]["mxnet_version"][1] = version
    document["nodes"][-1].setdefault("attrs", {}).update({key: str(value) for key, value in attributes.items()})
    return {"m-symbol.json": json.dumps(document).encode(), "m-0000.params": params}


@pytest.mark.parametrize("case", FILES)
def test_an_operator(tmp_path, case):
    check(tmp_path, FILES[case], case)


@pytest.mark.parametrize("group", RANDOM)
def test_random_settings(tmp_path, group):
    for case in [case for case in RECORDED if case.startswith(f"{group} ")]:
        if case in REFUSED:
            with pytest.raises(InputError, match="Reshape layer"):
                convert_files(tmp_path, "mxnet", RECORDED[case], CONFIG)
        else:
            assert_as_recorded(convert_files(tmp_path, "mxnet", RECORDED[case], CONFIG), case)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("clip", {"version": 20000}, "saved by MXNet 2.0.0, and the newest version that we know is 1.9.1"),
        ("Convolution {}", {"act_bit": 1}, "MXNet 1.9.1 has no attribute 'act_bit'"),
        ("Convolution {}", {"layout": "NHWC"}, "layout='NHWC' is not supported"),
        ("Convolution {}", {"no_bias": True}, "no_bias is True, yet it has a bias"),
        ("BatchNorm {}", {"fix_gamma": "no"}, "fix_gamma is 'no', not true or false"),
        ("softmax dtype", {"use_length": True}, "use_length is not supported"),
        ("Pooling max", {"pool_type": "lp", "p_value": 2}, "pool_type='lp' is not supported"),
        ("Pooling max", {"pad": (3, 3)}, "a pad as wide as the kernel"),
        ("box_nms {}", {"overlap_thresh": -1}, "a negative overlap_thresh"),
        ("clip", {"a_min": 2}, "an a_min above a_max"),
        ("reduce sum", {"axis": 4}, "axis is '4', but its input has 4 axes"),
        ("slice_axis", {"end": 2, "version": 10401}, "a begin and an end that leave nothing"),
        ("Crop like", {"offset": (5, 0)}, "it cannot take 3 from position 5 of axis 2"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, case, change, message):
    with pytest.raises(InputError, match=message):
        convert_files(tmp_path, "mxnet", changed(case, **change), CONFIG)


def test_annotations_change_nothing(tmp_path):
    files = changed("Convolution {}", weight_lr_mult=2, ctx_group="stage1", __init__="zeros", workspace=64)
    assert_as_recorded(convert_files(tmp_path, "mxnet", files, CONFIG), "1.9.1/Convolution {}")


def test_an_old_argmax_takes_minus_one_for_no_axis(tmp_path):
    files = changed("argmax of everything", version=904, axis=-1)
    assert_as_recorded(convert_files(tmp_path, "mxnet", files, CONFIG), "1.9.1/argmax of everything")


def test_an_input_saved_among_the_weights_is_still_an_input(tmp_path):
    name = b"arg:unused"
    symbol, params = FILES["clip"].values()
    params = params.replace(struct.pack("<Q", len(name)) + name, struct.pack("<Q", 8) + b"arg:data")
    assert b"arg:data" in params
    files = {"m-symbol.json": symbol, "m-0000.params": params}
    assert_as_recorded(convert_files(tmp_path, "mxnet", files, CONFIG), "1.9.1/clip")


@pytest.mark.parametrize(
    "case", ["residual unit", "Reshape (-3, -3)", "Reshape reverse", "Crop like", "SoftmaxOutput {}"]
)
def test_free_dimensions(tmp_path, case):
    check(tmp_path, FILES[case], case, {"data": [-1, 4, -1, -1]})


def test_a_sagemaker_archive(tmp_path):
    files = {
        "image-classification-symbol.json": b"\xef\xbb\xbf" + SYMBOL.replace(b"\n", b"\r\n"),
        "image-classification-0009.params": b"an earlier epoch",
        "image-classification-0010.params": PARAMS,
        "model-shapes.json": b'[{"shape": [2, 4, 7, 6], "name": "data"}]',
        "hyperparams.json": b"{}",
    }
    model = check(tmp_path, files, config=None)
    assert model.output_names == ["softmax_output"]
    assert "converted from MXNet" in model.metadata["Verification"]["Reference"]
    check(tmp_path, files, config=CONFIG | {"softmax_label": [2]})


@pytest.mark.parametrize("magic", [b"", struct.pack("<I", 0xF993FAC8), struct.pack("<Ii", 0xF993FACA, 0)])
def test_files_from_other_versions(tmp_path, magic):
    """Before 0.9: `param`, two-element references, unlisted batch norm statistics, and no magic number."""
    symbol = json.loads(SYMBOL)
    for node in symbol["nodes"]:
        node["param"], node["inputs"] = node.pop("attrs", {}), [entry[:2] for entry in node["inputs"][:3]]
    (tmp_path / "m-0000.params").write_bytes(PARAMS)
    arrays = read_params(tmp_path / "m-0000.params")
    params = struct.pack("<3Q", 0x112, 0, len(arrays))
    for array in arrays.values():
        shape = struct.pack(f"<I{array.ndim}{'q' if magic else 'I'}", array.ndim, *array.shape)
        params += magic + shape + struct.pack("<3i", 2, 0, 0) + array.tobytes()
    params += struct.pack("<Q", len(arrays)) + b"".join(struct.pack("<Q", len(n)) + n.encode() for n in arrays)
    check(tmp_path, {"m-symbol.json": json.dumps(symbol).encode(), "m-0000.params": params})


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({"model-0000.params": PARAMS[:-30]}, CONFIG, "truncated or damaged"),
        ({"model-0000.params": FILES["clip"]["model-0000.params"]}, CONFIG, "lacks 7 of the symbol's weights"),
        ({"other-symbol.json": SYMBOL}, CONFIG, "Exactly one -symbol.json file"),
        ({}, None, "does not give the shape of input 'data'"),
        ({}, {"data": [2, 5, 7, 6]}, "BatchNorm layer 'batchnorm"),
    ],
    ids=["truncated", "other weights", "two symbols", "no shape", "wrong shape"],
)
def test_bad_input(tmp_path, change, config, message):
    with pytest.raises(InputError, match=message):
        compile_files(tmp_path, FILES["residual unit"] | change, input_shape=config)


def test_unsupported_operators_have_their_mxnet_names(tmp_path):
    symbol = SYMBOL.replace(b'"Pooling"', b'"ROIPooling"').replace(b'"Activation"', b'"Custom"')
    with pytest.raises(UnsupportedOperatorError, match=r"Custom \(node .*; ROIPooling \(node"):
        compile_files(tmp_path, {"m-symbol.json": symbol, "m-0000.params": PARAMS}, input_shape=CONFIG)


@settings(max_examples=600)
@given(st.sampled_from(sorted(FILES)), st.data())
def test_damaged_files(tmp_path_factory, case, data):
    symbol, params = FILES[case].values()
    symbols, weights = (
        st.tuples(damaged(symbol) | with_a_number_changed(symbol), st.just(params)),
        st.tuples(st.just(symbol), damaged(params)),
    )
    files = dict(zip(FILES[case], data.draw(symbols | weights), strict=True))
    assert_loads_or_is_refused(tmp_path_factory, "mxnet", files, CONFIG)
