"""The conversion, against outputs recorded from Darknet."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import InputError
from converted import convert_files
from damage import assert_loads_or_is_refused, damaged, with_a_number_changed
from graphs import assert_same, compile_file
from recorded.hard_values import hard_images
from recordings import compile_files, read_recordings

FILES, OUTPUTS = read_recordings("darknet.zip")
IMAGES = hard_images((2, 4, 12, 8))
X = IMAGES[0]
CONFIG = {"data": [-1, 4, 12, 8]}
CFG, WEIGHTS = FILES["yolo"].values()
RANDOM = [case for case in FILES if case.startswith("random")]


def assert_as_recorded(run, case):
    for image, theirs in zip(IMAGES, OUTPUTS[case], strict=True):
        outputs = run(image)
        if case.startswith(("yolo", "region")):
            ours = np.concatenate(outputs, axis=1)
            columns = [0, 1, 2, 3, 5, 6] if case.startswith("region") else range(7)  # it hides a region's objectness
            assert ours.shape == theirs.shape
            assert_same(map(str, columns), [ours[..., n] for n in columns], [theirs[..., n] for n in columns])
        else:
            assert_same([case], [y.reshape(len(y), -1) if theirs.ndim == 2 else y for y in outputs], [theirs])


def check(folder, files, case):
    assert_as_recorded(compile_files(folder, files, input_shape=CONFIG).run, case)


def changed(case, old, new):
    cfg, weights = FILES[case].values()
    assert old.encode() in cfg
    return {"a.cfg": cfg.replace(old.encode(), new.encode()), "a.weights": weights}


@pytest.mark.parametrize("case", [case for case in FILES if case not in RANDOM])
def test_a_layer(tmp_path, case):
    check(tmp_path, FILES[case], case)


@pytest.mark.parametrize("case", RANDOM)
def test_windows_with_random_settings(tmp_path, case):
    assert_as_recorded(convert_files(tmp_path, "darknet", FILES[case], CONFIG), case)


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("stride", "stride=2", "stride = 2.0  # was 1, at first"),
        ("stride", "stride=2", "stride=2\nstride=1\nUnused='text'"),
        ("relu", "=relu", "=ReLU ; Darknet falls back to relu"),
        ("yolo", "5,3", "5,3,"),
        ("leaky", "channels=4", 'CHANNELS="4"'),
    ],
)
def test_untidy_lines_that_have_one_meaning(tmp_path, case, old, new):
    assert_as_recorded(convert_files(tmp_path, "darknet", changed(case, old, new), CONFIG), case)


@pytest.mark.parametrize(
    ("case", "old", "new", "message"),
    [
        ("leaky", "=leaky", "=leaky # usual", "line 9 is 'activation=leaky # usual', but Darknet runs relu for it"),
        ("leaky", "=leaky", "=Leaky", "Darknet runs relu for it"),
        ("leaky", "=leaky", "=silu", "Darknet does not know the activation 'silu'"),
        ("stride", "stride=2", "Stride=2", "Darknet ignores it"),
        ("stride", "pad=1", 'pad="1"', "Darknet misreads its value"),
        ("stride", "pad=1", "pad=true", "pad is 'true', not a whole number"),
        ("stride", "pad=1", "pad=0.5", "pad is '0.5', not a whole number"),
        ("route", "-1, 0", "-1 #, 0", "Darknet reads on into its comment"),
        ("route", "-1, 0", "-1,", "layers is '-1,', not whole numbers"),
        ("yolo scale_x_y", "1.2", "1,2", "scale_x_y is '1,2', not a number"),
        ("yolo", "num=3", "num=2", "num=2, too few for its mask"),
        ("dilation", "dilation=3\npad=1", "dilation=3", "line 13 has dilation without pad=1"),
        ("dilation without padding", "size=1", "size=5\npad=1", "line 6 has dilation without pad=1"),
        ("yolo", "stride=2", "padding=1", "size=1 with padding"),
        ("connected", "leaky", "mish", "'mish' is not supported here"),
        ("maxpool", "size=2", "size=2\nmaxpool_zero_nonmax=1", "maxpool_zero_nonmax=1 is not supported"),
        ("maxpool", "size=2", "size=2\npadding=4", "padding=4 is not supported"),
        ("scale_channels", "[avgpool]", "[dropout]", r"must give \(4, 1, 1\), not \(4, 10, 6\)"),
        ("shortcut", "from=-2", "from=-2\nalpha=2", "alpha and beta are not supported"),
        ("shortcut", "size=1", "size=1\nstride=2", "whose versions add different pixels"),
        ("classifier", "[cost]", "[cost]\n[dropout]", r"reading the output of a \[region\] or \[cost\]"),
        ("region", "coords=4", "coords=2", "coords=2 is not supported"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, case, old, new, message):
    with pytest.raises(InputError, match=message):
        convert_files(tmp_path, "darknet", changed(case, old, new), CONFIG)


def test_a_region_without_softmax_needs_a_known_fork(tmp_path):
    cfg, weights = FILES["region without softmax"].values()
    files = {"a.cfg": cfg, "a.weights": struct.pack("<3i", 0, 2, 0) + weights[12:]}
    with pytest.raises(InputError, match="without softmax=1 the forks"):
        convert_files(tmp_path, "darknet", files, CONFIG)


def test_an_untidy_cfg_and_the_old_header(tmp_path):
    cfg = b"\xef\xbb\xbf# r\xc3\xa9seau\n; note\n" + CFG.upper().replace(b"=", b" =\t").replace(b"\n", b"  # why\r\n ")
    check(tmp_path, {"a.cfg": cfg, "b.weights": struct.pack("<4i", 0, 1, 0, 0) + WEIGHTS[20:]}, "yolo")


def test_raw_heads_at_the_cfgs_own_size(tmp_path):
    model = compile_files(tmp_path, FILES["yolo"], compiler_options={"darknet_outputs": "raw"})
    (raw,) = model.run({"data": X[:1]})
    assert raw.shape == (1, 14, 6, 4) and "converted from Darknet" in model.metadata["Verification"]["Reference"]
    np.testing.assert_allclose(1 / (1 + np.exp(-raw[0, 4].ravel())), OUTPUTS["yolo"][0][0, ::2, 4], rtol=1e-5)


def test_naming_the_cfg_is_enough(tmp_path):
    for name, content in FILES["yolo"].items():
        (tmp_path / name).write_bytes(content)
    assert compile_file(tmp_path / "model.cfg")[0].output_names == ["yolo_1"]


def test_the_config_names_the_input(tmp_path):
    (y,) = compile_files(tmp_path, FILES["crop"], input_shape={"image": X.shape}).run({"image": X})
    assert_same(["crop"], [y], OUTPUTS["crop"][:1])


@pytest.mark.parametrize(
    ("cfg", "weights", "message"),
    [
        (CFG, WEIGHTS[:-8], "needs 70 weights, but 'a.weights' holds 68"),
        (CFG, WEIGHTS + bytes(4), "needs 70 weights, but 'a.weights' holds 71"),
        (CFG.replace(b"filters=14", b"filters=9999999"), WEIGHTS, "needs 49999995 weights"),
        (CFG.replace(b"classes=2", b"classes=3"), WEIGHTS, "need 16 filters in the layer before it, not 14"),
        (CFG.replace(b"[yolo]", b"[lstm]"), WEIGHTS, r"\[lstm\] \(node 'lstm_1'\)"),
        (CFG.replace(b"size=1", b"size=1\nantialiasing=1"), WEIGHTS, "Line 6.*antialiasing=1 is not supported"),
        (CFG.replace(b"[yolo]", b"[upsample]\nstride=9999999\n[yolo]"), WEIGHTS, "over the limit"),
        (CFG.replace(b"size=1", b"size"), WEIGHTS, "line 8 is not"),
    ],
    ids=["short", "long", "huge", "classes", "layer", "option", "vast", "syntax"],
)
def test_bad_input(tmp_path, cfg, weights, message):
    with pytest.raises(InputError, match=message):
        compile_files(tmp_path, {"a.cfg": cfg, "a.weights": weights})


@settings(max_examples=600)
@given(st.sampled_from(sorted(FILES)), st.data())
def test_damaged_files(tmp_path_factory, case, data):
    cfg, weights = FILES[case].values()
    spoiled = st.tuples(damaged(cfg) | with_a_number_changed(cfg), st.just(weights) | damaged(weights))
    assert_loads_or_is_refused(tmp_path_factory, "darknet", dict(zip(FILES[case], data.draw(spoiled), strict=True)))
