import json
from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import neo, unpack
from compiler import CompileError
from compiler.artifact.npz import write_arrays
from compiler.artifact.samples import read_samples
from compiler.artifact.signature import TensorSpec
from compiler.serving.capture import files, filters
from compiler.serving.capture.buffer import Buffer, Record
from compiler.serving.capture.routes import Capture
from compiler.serving.capture.samples import write_samples
from compiler.serving.capture.sampling import sample
from compiler.serving.failures import Refusal
from compiler.serving.settings import CaptureSettings
from graphs import tiny
from servers import CSV, ODD_NAME, place, serving


def record(number, shape=(1, 2), batch=-1, model="m", **metadata):
    return Record(model, {"x": np.full(shape, number, "f4")}, batch, metadata, id=f"{number:04}")


def numbers(records):
    return [int(each.id) for each in records]


def test_from_traffic_to_the_next_compile(tmp_path):
    def listed(query=""):
        return server.get(f"/capture/records{query}").json["records"]

    root, file = place(tmp_path / "models", "double", "triple"), tmp_path / "saved/capture.npz"
    arguments = (root, "--capture", 6, "--capture-file", file, "--capture-match", "model=double")
    with serving(*arguments) as server:
        for i in range(8):
            headers = {"X_Amzn_SageMaker_Custom_Attributes": f"shop={'ab'[i % 2]}, n={i}", "Authorization": "hidden"}
            assert server.invoke("double", f"{i},0,0,0.5", CSV, **headers).status == 200
        assert server.invoke("triple", [1, 2, 3, 4]).status == 200 and server.invoke("double", [1]).status == 400
        assert [each["metadata"]["n"] for each in listed()] == list("234567") and "hidden" not in json.dumps(listed())
        first, second = (f"/capture/records/{each['id']}" for each in listed()[:2])
        assert server.get(first).json["inputs"] == {
            "x": {"dtype": "float32", "shape": [1, 4], "values": [[2, 0, 0, 0.5]]}
        }

        assert server.send("PATCH", first, {"metadata": {"label": 1, "n": None}}).status == 200
        assert [sorted(each["metadata"]) for each in listed("?match=label=1")] == [
            ["content_type", "custom_attributes", "label", "shop"]
        ]
        assert server.send("PATCH", first, {"inputs": {}}).is_error(400, "Only metadata")
        by_shop = server.get("/capture/sample?count=4&by=shop&seed=1").json["records"]
        assert Counter(each["metadata"]["shop"] for each in by_shop) == {"a": 2, "b": 2}
        run = server.get("/capture/sample?count=3&run=3").json["records"]
        assert run in [listed()[start : start + 3] for start in range(4)]
        assert server.get("/capture/sample?count=-1").is_error(400, "whole number")

        before = listed()
        assert server.send("POST", "/capture/save").json == {"records": 6}
        assert server.get("/capture/records?shop=a").is_error(400, "no parameter 'shop'")
        assert server.send("DELETE", "/capture/records?shop=a").is_error(400, "no parameter 'shop'")
        assert server.send("DELETE", "/capture/records?match=shop=a").json == {"deleted": 3}
        assert server.send("POST", "/capture/load").json == {"records": 6} and listed() == before
        assert server.send("DELETE", second).status == 200 and server.get(second).status == 404
        assert server.metric("neo_captured_requests", model="double") == 5 and server.stop() == 0
    with serving(*arguments) as server:
        assert listed() == before[:1] + before[2:]

    done = neo("samples", file, "-o", tmp_path / "x.npz")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'x.npz'}\n"), done.stderr
    assert file.stat().st_mode & 0o777 == (tmp_path / "x.npz").stat().st_mode & 0o777 == 0o600
    onnx.save(tiny(), tmp_path / "m.onnx")
    done = neo("compile", "m.onnx", "--sample-inputs", "x.npz", "--keep-samples", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    check = np.load(unpack(tmp_path / "m-host.tar.gz", tmp_path / "next") / "check.npz")
    assert sorted(check["0.output.0"].tolist()) == [[2 * i, 0, 0, 1] for i in (2, 4, 5, 6, 7)]


@given(st.lists(st.integers(1, 3000), max_size=30), st.integers(1, 10))
def test_the_buffer_keeps_the_newest_that_fit(widths, most):
    buffer, records = Buffer(most, 10_000), [record(i, (1, width)) for i, width in enumerate(widths)]
    for each in records:
        buffer.add(each)
    expected = [each for each in records if each.bytes <= 10_000][-most:]
    while sum(each.bytes for each in expected) > 10_000:
        del expected[0]
    assert numbers(buffer.records()) == numbers(expected)


def test_an_update_is_bounded_and_keeps_the_order():
    (buffer := Buffer(3, 1 << 20)).merge([record(2), record(1)])
    for changes in ({"note": "x" * 20_000}, {"label": float("nan")}):
        with pytest.raises(Refusal):
            buffer.update("0001", changes)
    assert buffer.update("0001", {"a": [1]}).metadata == {"a": [1]} and numbers(buffer.records()) == [1, 2]


def test_filters_run_in_order():
    kept, now = [], [0.0]
    draws = iter([0.9, 0.1] * 100)
    middleware = [filters.matching([("shop", "a")]), filters.fraction(0.5, draws.__next__)]
    offer = filters.chain([*middleware, filters.rate_limit(2, lambda: now[0])], kept.append)
    for i in range(48):
        now[0] = 0 if i < 16 else 0.5 if i < 32 else 100
        offer(record(i, shop="ab"[i % 2]))
    assert numbers(kept) == [2, 6, 18, 34, 38]


@given(st.integers(0, 40), st.integers(1, 50), st.integers(1, 8), st.integers(0, 1000))
def test_runs_are_consecutive_and_do_not_overlap(held, count, run, chance):
    chosen = numbers(sample([record(i) for i in range(held)], count, run=run, seed=chance))
    assert len(set(chosen)) == len(chosen) == min(count, held // run * run)
    assert all(chosen[i] == chosen[i - 1] + 1 for i in range(len(chosen)) if i % run)


def test_sampling_is_even():
    records = [record(i, shop="a" if i < 8 else "bc"[i - 8]) for i in range(10)]
    drawn = Counter(number for chance in range(1000) for number in numbers(sample(records, 3, seed=chance)))
    assert len(drawn) == 10 and all(250 < times < 350 for times in drawn.values())
    assert Counter(each.metadata["shop"] for each in sample(records, 5, by="shop")) == {"a": 3, "b": 1, "c": 1}
    with pytest.raises(Refusal, match=r"They have \['model', 'shop'\]"):
        sample(records, 5, by="shoe")


def test_a_saved_buffer_comes_back_the_same(tmp_path):
    saved = Record(
        ODD_NAME, {ODD_NAME: np.int64([[2**62 + 1]]), "../s": np.array(True)}, None, {ODD_NAME: {"a": [1.5]}}
    )
    files.save(tmp_path / "c", [saved])
    (loaded,) = files.load(tmp_path / "c")
    assert repr(loaded) == repr(saved) and np.load(tmp_path / "c")["capture_version"] == 1


def test_a_file_that_cannot_be_taken_whole_is_left_alone(tmp_path):
    files.save(path := tmp_path / "c", [record(1), record(2)])
    with (tmp_path / "later").open("wb") as file:
        write_arrays(file, {"capture_version": np.array(2)})
    np.savez(tmp_path / "inputs.npz", x=[1])
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-40])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    causes = {
        "c": "do not fit",
        "later": "version 2",
        "inputs.npz": "not a saved",
        "cut": "Cannot read",
        "c/d": "write",
    }
    for name, cause in causes.items():
        with pytest.raises(CompileError, match=cause):
            Capture(CaptureSettings(1, file=tmp_path / name))
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("shape", "batch", "sent", "expected"),
    [
        (("n", 2), -1, [(1, 2), (3, 2)], [(4, 2)]),
        ((1, 2), 1, [(1, 2), (2, 2)], [(1, 2)] * 3),
        ((4, 2), 4, [(3, 2), (2, 2)], [(4, 2)] * 2),
        (("n", "length"), -1, [(1, 5), (2, 5), (1, 7)], [(3, 5)]),
        (("n", 2), None, [(3, 2), (3, 2), (1, 2)], [(3, 2)] * 2),
        ((), None, [(), ()], [(), ()]),
    ],
)
def test_samples_suit_the_model(tmp_path, shape, batch, sent, expected):
    files.save(tmp_path / "c", [record(i + 1, each, batch) for i, each in enumerate(sent)])
    write_samples(tmp_path / "c", tmp_path / "x.npz", [], 10, seed=0)
    samples = [each["x"] for each in read_samples(tmp_path / "x.npz", [TensorSpec("x", "float32", shape)])]
    assert [x.shape for x in samples] == expected and set(np.ravel(samples)) == {1, 2}


def test_samples_says_what_is_wrong(tmp_path):
    files.save(path := tmp_path / "c", [record(1), record(2, model="n")])
    for output, conditions, run, cause in (
        ("x", [], None, r"\['m', 'n'\]. Choose one with --model"),
        ("x", [("model", "o")], None, "no requests that match"),
        ("x", [("model", "m")], 2, "no run of 2"),
        ("c", [("model", "m")], None, "would overwrite"),
    ):
        with pytest.raises(CompileError, match=cause):
            write_samples(path, tmp_path / output, conditions, 10, run=run)
    assert list(tmp_path.iterdir()) == [path]
