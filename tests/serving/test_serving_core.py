"""Loading, unloading, merging and the queue, with the order of events under the test's control."""

import asyncio
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import wait_for
from compiler.serving.app import App
from compiler.serving.failures import Refusal
from compiler.serving.folder import Folder
from compiler.serving.loading import LazyModel, Memory
from compiler.serving.merging import MAX_BATCH_BYTES, answer_all
from compiler.serving.settings import Settings
from compiler.system import retries
from servers import HEAVY_BYTES, artifact, call, looked_up, metric, place

ONES = [np.ones((1, 4), "f4")]


@cache
def lazy(name):
    return LazyModel(name, lambda: artifact(name), Memory())


def answers(name, requests, max_rows=100):
    """The results in the order of the requests, and how many requests each batch merged."""
    runs = []
    with lazy(name).use() as model:
        pairs = [pair for batch in answer_all(model, enumerate(requests), max_rows, runs.append) for pair in batch]
    assert sorted(number for number, _ in pairs) == list(range(len(requests)))
    return [dict(pairs)[number] for number in range(len(requests))], runs


def same(actual, expected):
    return len(actual) == len(expected) and all(map(np.array_equal, actual, expected))


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.booleans()), max_size=12), st.integers(1, 20))
def test_each_request_gets_its_own_rows_and_a_bad_one_fails_alone(forms, max_rows):
    random = np.random.default_rng(len(forms))
    requests = [[random.integers(0, 10, form[:2]), random.integers(1, 99, (form[0], 1)).astype("f4")] for form in forms]
    for (ids, _), (*_, bad) in zip(requests, forms, strict=True):
        ids[-1, -1] += 10 * bad
    for request, result, (*_, bad) in zip(requests, answers("lookup", requests, max_rows)[0], forms, strict=True):
        assert result.status == 400 if bad else same(result, looked_up(*request))


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), max_size=8))
def test_a_fixed_batch_is_split_padded_and_trimmed(values):
    requests = [[np.array([each, each]).T] for each in values]
    for (x,), result in zip(requests, answers("fixed", requests)[0], strict=True):
        assert same(result, [60 // x]) if x.all() else "divided by zero" in result.message


def test_what_is_merged():
    def ids(rows, length, scales=None):
        return [np.ones((rows, length), "i8"), np.ones((scales or rows, 1), "f4")]

    assert answers("lookup", [ids(1, 2), ids(1, 3), ids(2, 2)])[1] == [2, 1]
    assert answers("double", [ONES] * 5, max_rows=2)[1] == [2, 2, 1]
    assert answers("fixed", [[np.ones((1, 2), "i8")]] * 4)[1] == [3, 1]
    assert answers("double", [[np.ones((MAX_BATCH_BYTES // 32, 4), "f4")]] * 3, max_rows=10**9)[1] == [2, 1]
    results, runs = answers("lookup", [ids(1, 2, scales=2), ids(2, 2, scales=1), ids(0, 2)])
    assert not runs and all("same number of rows" in result.message for result in results)


def test_rows_that_depend_on_each_other_are_never_merged():
    requests = [[np.arange(8, dtype="f4").reshape(2, 4) * factor] for factor in (1, 2, 3)]
    results, runs = answers("centred", requests)
    assert runs == [1, 1, 1] and all(same(y, [x - x.mean(0)]) for y, (x,) in zip(results, requests, strict=True))


class Events(list):
    def __call__(self, *event):
        self.append(event)


def test_a_model_in_use_is_not_unloaded():
    with closing(Memory(0.001, listener=(events := Events()))) as memory:
        busy, idle = (LazyModel(name, lambda: artifact("double"), memory) for name in ("busy", "idle"))
        assert not memory.loaded
        with busy.use() as model:
            with idle.use():
                pass
            wait_for(lambda: ("idle", "unloaded", "idle") in events)
            (deleter := threading.Thread(target=busy.unload, args=["request"])).start()
            wait_for(lambda: model.leaving)
            assert model.run(ONES)[0].sum() == 8 and deleter.is_alive()
        deleter.join()
        assert events[-1] == ("busy", "unloaded", "request") and not memory.loaded


def test_busy_models_take_turns_in_a_budget_for_one():
    def client(model):
        for _ in range(5):
            with model.use() as loaded:
                assert loaded.run([np.array([1])])[0].tolist() == [[4, 5, 6, 7]] and len(memory.loaded) == 1

    artifact("heavy")
    with closing(Memory(budget=HEAVY_BYTES * 3 // 2)) as memory, ThreadPoolExecutor(4) as pool:
        list(pool.map(client, [LazyModel(name, lambda: artifact("heavy"), memory) for name in "ab"] * 2))


def test_working_memory_counts_against_the_budget():
    with closing(Memory(budget=8 << 20, listener=(events := Events()))) as memory:
        with LazyModel("m", lambda: artifact("double"), memory).use() as model:
            model.run([np.ones((1 << 21, 4), "f4")])
        wait_for(lambda: ("m", "unloaded", "budget") in events)
        with pytest.raises(Refusal, match="over the budget") as refusal:
            LazyModel("heavy", lambda: artifact("heavy"), memory).use().__enter__()
        assert refusal.value.status == 507


@pytest.mark.parametrize("mended_after", [2, None])
def test_retries_are_bounded_and_jittered(tmp_path, monkeypatch, mended_after):
    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == mended_after:
            shutil.copy(artifact("double") / "compiled.params", params)

    params, pauses = place(tmp_path, "double") / "double/compiled.params", []
    params.write_bytes(b"half copied")
    monkeypatch.setattr(retries.time, "sleep", pause)
    with closing(Memory()) as memory:
        model = LazyModel("m", lambda: params.parent, memory)
        if mended_after:
            with model.use() as loaded:
                assert loaded.run(ONES)[0].sum() == 8
        else:
            with pytest.raises(Refusal, match=r"did not load in 4 attempts.*truncated"):
                model.use().__enter__()
    shares = [seconds / retries.FIRST_PAUSE_SECONDS / 2**i for i, seconds in enumerate(pauses)]
    assert len(set(shares)) == (mended_after or 3) and all(0.5 <= share <= 1.5 for share in shares)


def test_every_load_looks_at_the_files_again(tmp_path):
    folder, current = Folder(place(tmp_path, "double", "centred")), tmp_path / "current"
    with closing(Memory()) as memory:
        model = LazyModel("m", lambda: folder.confined(current), memory)
        for name, merges in (("double", True), ("centred", False)):
            current.symlink_to(name)
            with model.use() as loaded:
                assert bool(loaded.axis) == merges
            model.unload("request")
            os.remove(current)
        current.symlink_to(artifact("double"))
        with pytest.raises(Refusal, match="outside"):
            model.use().__enter__()


def test_the_queue_while_a_model_is_slow_to_load(tmp_path):
    class Slow(LazyModel):
        def _open(self, loaded, artifact):
            assert gate.wait(300)
            super()._open(loaded, artifact)

    async def scenario():
        app = App(Settings(place(tmp_path, "double"), max_queue=4), Slow)
        bodies = [[1] * 4, [2] * 4, [3], [4] * 4, [5] * 4]
        first, cancelled, bad, last, extra = (asyncio.create_task(call(app, "POST", "/invocations", x)) for x in bodies)
        assert (await extra)[0] == 429 and (await call(app, "GET", "/ping"))[0] == 200
        cancelled.cancel()
        deleted = asyncio.create_task(call(app, "DELETE", "/models/double"))
        await asyncio.sleep(0)
        assert (await call(app, "POST", "/models/double/invoke", [1] * 4))[0] == 404 and not deleted.done()
        gate.set()
        assert [await first, await last] == [(200, "[[2.0,2.0,2.0,2.0]]"), (200, "[[8.0,8.0,8.0,8.0]]")]
        assert (await bad)[0] == 400 and (await deleted)[0] == 200 and not app.memory.loaded
        report = (await call(app, "GET", "/metrics"))[1]
        assert (metric(report, "neo_batch_requests_count"), metric(report, "neo_batch_requests_sum")) == (1, 3)

    gate = threading.Event()
    try:
        asyncio.run(scenario())
    finally:
        gate.set()
