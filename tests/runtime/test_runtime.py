"""libdlr.so, through the Python loader."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from commands import python, unpack, wait_for
from compiler.runtime import Model, ModelError
from compiler.runtime.failures import Status
from graphs import Net, assert_same, classifier, compile_here, load, needs_opencl, reference, shaped_like, tiny

ONES = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """Two artifacts that differ only in one constant."""
    return {factor: compile_here(tiny(factor), tmp_path_factory.mktemp("scaled"))[0] for factor in (2.0, 3.0)}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough weights to be mapped, and enough work for threads. Each output is the sum of its row."""
    net = Net()
    model = net.model(net.MatMul(net.input("n", 3000), np.ones((3000, 3000), np.float32)))
    return compile_here(model, tmp_path_factory.mktemp("large"), verify=False)[0]


def sums(model, rows=2):
    return set(model.run(np.ones((rows, 3000), np.float32))[0].flat)


def workers():
    def name(task):
        with suppress(OSError):  # another library's thread may end meanwhile
            return (task / "comm").read_text()

    return [task for task in Path("/proc/self/task").iterdir() if name(task) == "neo-worker\n"]


def test_a_free_batch_and_several_outputs(compiled):
    with Model(compiled.artifact) as model:
        for batch in (1, 40, 3):
            inputs = {"image": Net(seed=batch).normal(batch, 3, 12, 12)}
            assert_same(model.output_names, model.run(inputs), reference(classifier(), inputs))


def test_inputs_in_any_memory_order_or_float_type(compiled):
    image = Net().normal(2, 3, 12, 12)
    with Model(compiled.artifact) as model:
        expected = model.run(image)[0]
        for form in (np.asfortranarray(image), image.astype(">f8"), [image], image.tolist()):
            np.testing.assert_array_equal(model.run(form)[0], expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": ONES}, r"inputs are \['x'\]"),
        (ONES[0], r"shape \[4\], but the model takes \[batch, 4\]"),
        (np.array([["a"] * 4]), "takes float32"),
    ],
)
def test_bad_inputs_leave_the_model_usable(scaled, inputs, message):
    model = Model(scaled[2.0])
    with pytest.raises(ModelError, match=message):
        model.run(inputs)
    assert model.run(ONES)[0][0, 0] == 2


def test_two_models_in_one_process(scaled):
    models = {factor: Model(folder) for factor, folder in scaled.items()}
    assert [model.run(ONES)[0][0, 0] for model in models.values()] == [2, 3]
    models[2.0].close()
    assert models[3.0].run(ONES)[0][0, 0] == 3


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_replaced_on_disk_while_loaded(scaled, tmp_path, in_place):
    folder = shutil.copytree(scaled[2.0], tmp_path / "model")
    old = Model(folder)
    if not in_place:
        shutil.rmtree(folder)
    shutil.copytree(scaled[3.0], folder, dirs_exist_ok=True)
    assert (Model(folder).run(ONES)[0][0, 0], old.run(ONES)[0][0, 0]) == (3, 2)


def test_overwritten_mapped_weights_give_an_error(large, scaled, tmp_path):
    folder = shutil.copytree(large, tmp_path / "model")
    model = Model(folder)
    os.utime(folder / "compiled.params", (1, 1))
    assert sums(model) == {3000}
    shutil.copyfile(scaled[2.0] / "compiled.params", folder / "compiled.params")
    with pytest.raises(ModelError, match="overwritten while mapped"):
        sums(model)


@pytest.mark.parametrize("name", ["compiled.so", "compiled.params"])
@pytest.mark.parametrize("damage", ["swapped", "truncated", "flipped"])
def test_damaged_or_mixed_files_are_refused(scaled, tmp_path, name, damage):
    folder = shutil.copytree(scaled[2.0], tmp_path / "model")
    data = (folder / name).read_bytes()
    at = data.index(b"float32") if name == "compiled.so" else len(data) - 1  # a library's end is not loaded
    flipped = data[:at] + b"\x55" + data[at + 1 :]
    changed = {"swapped": (scaled[3.0] / name).read_bytes(), "truncated": data[:at], "flipped": flipped}
    (folder / name).write_bytes(changed[damage])
    with pytest.raises(ModelError, match=r"damaged|different builds"):
        Model(folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda meta: meta.pop("Requirements"),
        lambda meta: meta["Model"].update(Inputs=None),
        lambda meta: meta["Model"]["Inputs"][0].update(dtype="flaot32"),
        lambda meta: meta["Model"]["Outputs"][0].pop("name"),
        lambda meta: meta.update(Digests=[]),
    ],
)
def test_damaged_metadata_is_refused(scaled, tmp_path, damage):
    path = shutil.copytree(scaled[2.0], tmp_path / "model") / "compiled.meta"
    metadata = json.loads(path.read_text())
    damage(metadata)
    path.write_text(json.dumps(metadata))
    with pytest.raises(ModelError, check=lambda error: error.status is Status.BAD_ARTIFACT, match=r"compiled\.meta"):
        Model(path.parent)


def test_separate_handles_from_separate_threads(large):
    def work(rows):
        with Model(large, threads=2) as model:
            return [set(model.run(np.full((rows, 3000), rows, np.float32))[0].flat) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [[{3000 * rows}] * 5 for rows in range(1, 5)]


def test_workers_persist_sleep_when_idle_and_end_with_the_model(large):
    others = set(workers())
    with Model(large, threads=3) as model:
        sums(model)
        ours = wait_for(lambda: found if len(found := set(workers()) - others) == 2 else None)
        sums(model)
        assert set(workers()) - others == ours

        def state():
            return [(task / "status").read_text() for task in ours]

        def unchanged():
            before = state()
            time.sleep(0.2)
            return before == state() and all("S (sleeping)" in status for status in before)

        wait_for(unchanged, seconds=20)
    wait_for(lambda: not any(task.exists() for task in ours))


def test_the_pool_survives_fork(large):
    code = """if True:
        import os, sys, numpy as np
        from compiler.runtime import Model
        model, x = Model(sys.argv[1], threads=3), np.ones((2, 3000), "f4")
        model.run(x)
        if os.fork() == 0:
            print(model.run(x)[0].min(), len(os.listdir("/proc/self/task")), flush=True)
            model.close()
            os._exit(0)
        print(os.wait()[1], model.run(x)[0].min())
    """
    assert python(code, large).split() == ["3000.0", "3", "0", "3000.0"]


def test_a_child_forked_while_other_threads_run_gets_its_own_answers(large):
    code = """if True:
        import os, signal, sys, threading, numpy as np
        from compiler.runtime import Model
        model, stop, seen = Model(sys.argv[1], threads=2), threading.Event(), set()
        def busy():
            while not stop.is_set():
                seen.add(float(model.run(np.ones((8, 3000), "f4"))[0].min()))
        threads = [threading.Thread(target=busy) for _ in range(2)]
        for thread in threads:
            thread.start()
        for value in range(2, 7):
            if os.fork() == 0:
                signal.alarm(60)
                answer = model.run(np.full((2, 3000), value, "f4"))[0]
                model.close()
                os._exit(int((answer != 3000 * value).any()))
            print(os.wait()[1])
        stop.set()
        for thread in threads:
            thread.join()
        print(*seen)
    """
    assert python(code, large).split() == ["0"] * 5 + ["3000.0"]


def test_a_signal_handler_may_fork_during_a_run_but_not_run_again(large):
    code = """if True:
        import os, signal, sys, numpy as np
        from compiler.runtime import Model, ModelError
        model, x, refusals = Model(sys.argv[1], threads=1), np.ones((64, 3000), "f4"), []
        def handler(*_):
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            try:
                model.run(2 * x[:1])
                signal.setitimer(signal.ITIMER_REAL, 0.002)
            except ModelError as error:
                refusals.append(error)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        while not refusals:
            assert (model.run(x)[0] == 3000).all()
        print(*refusals)
    """
    assert "from a signal handler" in python(code, large)


def test_a_forked_child_is_refused_its_parents_gpu(tmp_path):
    needs_opencl()
    code = """if True:
        import os, signal, sys, numpy as np
        from compiler.runtime import Model, ModelError
        model, x = Model(sys.argv[1]), np.ones((1, 4), "f4")
        model.run(x)
        if os.fork() == 0:
            signal.alarm(60)
            for attempt in (lambda: model.run(x), lambda: Model(sys.argv[1])):
                try:
                    attempt()
                except ModelError as error:
                    print("forked" in str(error), flush=True)
            model.close()
            os._exit(0)
        print(os.wait()[1], model.run(x)[0].min())
    """
    folder, _ = compile_here(tiny(), tmp_path, shaped_like("rk3399"), verify=False)
    assert python(code, folder).split() == ["True", "True", "0", "2.0"]


def test_thread_count_follows_affinity_and_the_environment(scaled):
    code = """if True:
        import os, sys
        from compiler.runtime import Model
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(Model(sys.argv[1]).threads)
    """
    assert python(code, scaled[2.0]) == "1"
    assert python(code, scaled[2.0], env={"TVM_NUM_THREADS": "5"}) == "5"


def test_the_memory_limit_refuses_a_run(scaled, monkeypatch):
    monkeypatch.setenv("NEO_MEMORY_LIMIT_MB", "1")
    with pytest.raises(ModelError, match="over the limit of 1 MiB"):
        Model(scaled[2.0]).run(np.ones((100_000, 4)))


def test_self_test_needs_only_numpy(compiled, tmp_path):
    folder, packages = unpack(compiled.artifact, tmp_path / "model"), tmp_path / "packages"
    packages.mkdir()
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)

    def self_test():
        command = [sys.executable, "-S", folder / "neo_runtime.py", "--self-test"]
        return subprocess.run(command, env={"PYTHONPATH": str(packages)}, capture_output=True, text=True)

    assert self_test().stdout.endswith("Self-test passed.\n")
    check = dict(np.load(folder / "check.npz"))
    np.savez(folder / "check.npz", **check | {"0.output.1": check["0.output.1"] * 1.01})
    assert self_test().returncode == 4


def test_a_repeated_small_call_gives_fresh_and_right_outputs():
    """From the second, such calls take a shorter way."""
    net = Net()
    x, y = net.input("rows", 3, name="x"), net.input("rows", 3, name="y", dtype="int8")
    model = load(net.model(net.Add(x, net.Cast(y, to=1)), net.NonZero(y)))
    calls = [{"y": net.random.integers(0, 2, (n, 3), np.int8), "x": net.normal(3, n).T} for n in (2, 2, 1, 2, 2, 1, 2)]
    for feeds, (total, found) in zip(calls, list(map(model.run, calls)), strict=True):
        assert np.array_equal(total, feeds["x"] + feeds["y"]) and np.array_equal(found, np.nonzero(feeds["y"]))
    with pytest.raises(ModelError, match="inputs are"):
        model.run(calls[0] | {"z": calls[0]["x"]})
