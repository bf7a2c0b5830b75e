import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from commands import library_that, neo, unpack
from compiler import CompileError, compile_model
from compiler.jobs import cache_key
from compiler.jobs.cache import Cache
from compiler.jobs.cache_key import Sources
from compiler.request.job import Job
from compiler.system.stopping import Deadline
from compiler.unpack.source_files import source_files
from compiler.version import PACKAGE_FOLDER, code_digest, source_digest
from graphs import classifier, compile_here, tiny


def key(model, **options):
    job = Job.create(model, **options)
    return Sources(job, Deadline(100)).key(job)


def test_a_repeated_job_loads_nothing_and_gives_the_same_bytes(cached, tiny_artifact, tmp_path):
    broken = library_that("raise ImportError", tmp_path / "lib")
    model = shutil.move(cached, tmp_path / "renamed.tgz")
    result = json.loads(neo("compile", model, "-o", tmp_path / "out", "--json", env=broken).stdout)
    assert result["Cached"] and result["Verification"]["Mode"] == "native" and result["LatencyMilliseconds"] is None
    assert (tmp_path / "out/renamed-host.tar.gz").read_bytes() == tiny_artifact
    assert "ImportError" in neo("compile", model, "--no-cache", cwd=tmp_path, env=broken).stderr


def test_everything_that_decides_the_artifact_is_in_the_key(archive, tmp_path, monkeypatch):
    np.savez(samples := tmp_path / "x.npz", x=np.ones((1, 4)))
    changes = [
        {},
        {"target": "ml_c4"},
        {"target": "rasp4b"},
        {"framework": "onnx"},
        {"input_shape": {"x": [1, 4]}},
        {"compiler_options": {"mcpu": "haswell"}},
        {"precision": "float32"},
        {"verify": False},
        {"trust_model": True},
        {"sample_inputs": samples},
        {"sample_inputs": samples, "keep_samples": True},
    ]
    keys = [key(archive, **change) for change in changes]
    assert key(archive, output_dir="other", timeout=5, max_size="1MB", report="r.html") == keys[0]

    np.savez(samples, x=np.zeros((1, 4)))
    keys.append(key(archive, sample_inputs=samples))
    for qemu in (None, ["another-qemu"]):
        monkeypatch.setattr("compiler.targets.emulators.emulator_command", lambda cpu, qemu=qemu: qemu)
        keys.append(key(archive, target="rasp3b"))
    (tmp_path / "site/onnx-99.0.dist-info").mkdir(parents=True)
    cpu = Job.create(archive).target.cpu
    for change in (
        lambda: monkeypatch.setenv("SOURCE_DATE_EPOCH", "5"),
        lambda: monkeypatch.syspath_prepend(tmp_path / "site"),
        lambda: monkeypatch.setattr(cache_key, "code_digest", lambda: "edited"),
        lambda: monkeypatch.setattr("compiler.targets.lookup.host_cpu", lambda: cpu.with_caches(1, 2)),
        lambda: archive.write_bytes(archive.read_bytes() + b"\0"),
    ):
        change()
        keys.append(key(archive))
    assert len(set(keys)) == len(keys)


def test_the_code_digest_covers_a_kernel_in_a_subfolder(tmp_path):
    copy = shutil.copytree(PACKAGE_FOLDER, tmp_path / "compiler", ignore=shutil.ignore_patterns("__pycache__"))
    digests = [source_digest(copy)]
    assert digests == [code_digest()]  # so the digest in the key is that of the whole package
    for name in ("kernels/gemm/product.py", "gpu/c/product.cl"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        digests.append(source_digest(copy))
    assert len(set(digests)) == 3


def test_the_files_beside_a_bare_model_count(tmp_path):
    location = f"weights é{'s' * 130}.bin"
    onnx.save(
        classifier(), model := tmp_path / "m.onnx", save_as_external_data=True, location=location, size_threshold=0
    )
    before = key(model), key(tmp_path)
    (tmp_path / location).write_bytes((tmp_path / location).read_bytes()[::-1])
    assert key(model) != before[0] and key(tmp_path) != before[1]

    groups = [("m.onnx", location), ("a.cfg", "a.weights"), ("a-symbol.json", "a-0001.params")]
    groups.append(("saved_model.pb", "variables/variables.index"))
    (tmp_path / "variables").mkdir()
    for group in groups:
        for name in group:
            (tmp_path / name).touch()
        assert source_files(tmp_path / group[0]) == [tmp_path / name for name in group]


def test_a_model_that_changes_during_its_job_is_not_cached(archive):
    sources = Sources(Job.create(archive), Deadline(100))
    assert sources.unchanged()
    archive.write_bytes(b"another")
    assert not sources.unchanged()


def test_a_damaged_entry_is_rebuilt(cached, cache, tiny_artifact, tmp_path):
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 30, 100, len(whole) - 1)]
    for damaged in (b"", whole[:40], whole[:-1], whole + b"x", *flipped):
        entry.write_bytes(damaged)
        assert Cache().read(entry.stem, tmp_path / "copy") is None
    result = compile_model(cached, tmp_path)
    assert not result.cached and result.artifact.read_bytes() == tiny_artifact and entry.read_bytes() == whole
    assert compile_model(cached, tmp_path).cached


def test_the_least_recently_used_go_first(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("NEO_CACHE_SIZE", "35kB")
    store, archive = Cache(), tmp_path / "archive"
    (cache / "notes.txt").write_bytes(bytes(50_000))
    archive.write_bytes(bytes(10_000))
    for age, letter in enumerate("abc"):
        store.write(letter * 64, archive, {})
        os.utime(cache / f"{letter * 64}.entry", (age, age))
    assert store.read("a" * 64, tmp_path / "copy") == {}
    store.write("d" * 64, archive, {})
    archive.write_bytes(bytes(40_000))
    store.write("e" * 64, archive, {})
    assert sorted(path.name[0] for path in cache.iterdir()) == ["a", "c", "d", "n"]


def test_jobs_that_write_read_and_evict_at_once(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("NEO_CACHE_SIZE", "350kB")

    def job(number):
        name, archive = str(number % 5), tmp_path / str(number)
        content = name.encode() * 100_000
        if record := Cache().read(name * 64, archive):
            assert record == {"name": name} and archive.read_bytes() == content
        archive.write_bytes(content)
        Cache().write(name * 64, archive, {"name": name})
        return bool(record)

    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(job, np.random.default_rng(0).permutation(200))))
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) <= 350_000


def test_an_unusable_cache_costs_only_a_note(archive, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("NEO_CACHE_DIR", str(archive / "cache"))
    assert "was not cached" in compile_model(archive, tmp_path, verify=False).notes[-1]
    monkeypatch.setenv("NEO_CACHE_SIZE", "lots")
    with pytest.raises(CompileError, match="NEO_CACHE_SIZE: 'lots' is not a size"):
        compile_model(archive, tmp_path)


def test_source_date_epoch_is_every_timestamp(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    compile_here(tiny(), tmp_path)
    with tarfile.open(tmp_path / "artifact.tar.gz") as tar:
        assert {entry.mtime for entry in tar} == {1700000000}
    metadata = json.loads((unpack(tmp_path / "artifact.tar.gz", tmp_path / "out") / "compiled.meta").read_text())
    assert metadata["Compilation"]["CreatedTime"].startswith("2023-11-14T22:13:20")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "today")
    with pytest.raises(CompileError, match="SOURCE_DATE_EPOCH is 'today'"):
        Job.create("m.onnx")
