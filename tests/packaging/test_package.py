"""The artifact's tar.gz, as it is written and as the runtime reads it."""

import gzip
import io
import lzma
import tarfile

import numpy as np
import pytest

from compiler.runtime import Model, ModelError
from compiler.runtime.failures import Status
from compiler.runtime.files import unpack
from graphs import Net, compile_here

REPACKINGS = {
    "gzip": gzip.compress,
    "stored": lambda tar: gzip.compress(tar, 0),
    "several streams": lambda tar: b"".join(gzip.compress(tar[at : at + 70_001]) for at in range(0, len(tar), 70_001)),
    "trailing zeros": lambda tar: gzip.compress(tar) + bytes(512),
    "plain": bytes,
    "xz": lzma.compress,
}


def tar_of(files):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            (entry := tarfile.TarInfo(f"./{name}")).size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


@pytest.mark.parametrize("repack", REPACKINGS.values(), ids=REPACKINGS)
def test_any_way_of_packing_unpacks(repack, tmp_path):
    random = np.random.default_rng(0)
    files = {"skipped": random.bytes(200_000), "noise": random.bytes(300_001), "zeros": bytes(900_000), "empty": b""}
    (tmp_path / "archive").write_bytes(repack(tar_of(files)))
    unpack(tmp_path / "archive", tmp_path, wanted := list(files)[1:])
    assert all((tmp_path / name).read_bytes() == files[name] for name in wanted)
    assert not (tmp_path / "skipped").exists()


@pytest.mark.parametrize("kept", [0, 1, 30, 100_000, 290_000])
def test_a_cut_archive_is_refused(kept, tmp_path):
    noise = np.random.default_rng(0).bytes(150_000)
    (tmp_path / "archive").write_bytes(gzip.compress(tar_of({"skipped": noise, "wanted": noise[::-1]}))[:kept])
    with pytest.raises(ModelError):
        unpack(tmp_path / "archive", tmp_path, ["wanted"])


@pytest.mark.parametrize("packing", ["gzip", "stored", "several streams", "xz"])
def test_damage_anywhere_is_refused(packing, tmp_path):
    random = np.random.default_rng(0)
    files = {"wanted": random.bytes(80_000), "after": random.bytes(80_000)}
    whole = REPACKINGS[packing](tar_of(files))
    for at in (*random.integers(20, len(whole), 20), *range(len(whole) - 8, len(whole))):
        flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at]):
            (tmp_path / "archive").write_bytes(damaged)
            with pytest.raises(
                ModelError, check=lambda error: error.status is Status.BAD_ARTIFACT, match="Cannot unpack"
            ):
                unpack(tmp_path / "archive", tmp_path, ["wanted"])


@pytest.mark.parametrize(("zeros", "smallest", "largest"), [(0, 0.95, 1.1), (0.9, 0, 0.4)])
def test_large_weights_are_deflated_only_if_they_shrink(zeros, smallest, largest, tmp_path):
    net = Net()
    weights = net.normal(2048, 2048) * (net.random.random((2048, 2048)) >= zeros)
    compile_here(net.model(net.MatMul(net.input(1, 2048), weights)), tmp_path, verify=False)
    (archive,) = tmp_path.rglob("*.tar.gz")
    assert smallest < archive.stat().st_size / weights.nbytes < largest
    assert len(gzip.decompress(archive.read_bytes())) > weights.nbytes  # this checks the stream's own checksum
    np.testing.assert_allclose(Model(archive).run(net.feeds)[0], net.feeds["x0"] @ weights, atol=1e-3)
