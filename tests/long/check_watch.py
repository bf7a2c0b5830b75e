"""One sidecar takes 200 jobs, good and bad mixed. `make test-watch` runs this."""

import itertools
import json
import os

import psutil

from commands import assert_nothing_left, pack, wait_for

JOBS, SETTLED = 200, 20
KINDS = ("new", "damaged", "repeated", "target", "shape", "repeated", "no model", "truncated", "repeated", "new")
FAILURES = {
    "damaged": "Framework cannot load",
    "target": "Unsupported target",
    "shape": "Its inputs are",
    "no model": "No model file found",
    "truncated": "Unable to untar",
}
SETTINGS = {"target": {"TARGET_DEVICE": "nonsense"}, "shape": {"INPUT_SHAPE": {"absent": [1]}}}


def test_memory_stays_flat(shared, cache):
    sidecar = psutil.Process(shared.launch("--watch", NEO_CACHE_SIZE="1MB").pid)
    used = []
    for number, kind in zip(range(JOBS), itertools.cycle(KINDS)):
        if kind == "new":
            shared.put(factor := number + 2.0)
            good = shared.archive.read_bytes()
        elif kind in ("damaged", "no model"):
            pack(shared.archive, {"m.onnx" if kind == "damaged" else "notes.txt": b"job %d" % number})
        else:
            shared.archive.write_bytes(good[:-30] if kind == "truncated" else good)
        shared.marker.write_text(json.dumps(SETTINGS.get(kind, {})))
        wait_for(lambda: not shared.marker.exists(), 600)
        if kind in FAILURES:
            assert FAILURES[kind] in shared.result()[1]["FailureReason"]
        else:
            assert shared.factor() == factor and shared.result()[1]["Cached"] == (kind == "repeated")
        assert not sidecar.children() and sidecar.num_threads() == 1
        assert_nothing_left(shared.temp)
        used.append((sidecar.memory_info().rss / 1e6, sidecar.num_fds()))
    print(*(f"\nAfter job {n}: {used[n - 1][0]:.1f} MB" for n in (1, SETTLED, JOBS // 2, JOBS)))
    assert max(memory for memory, _ in used) < used[SETTLED][0] + 2
    assert min(files for _, files in used[-SETTLED:]) == min(files for _, files in used[:SETTLED])
    assert sum(entry.stat().st_size for entry in os.scandir(cache)) <= 1e6
