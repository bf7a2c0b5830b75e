import gzip
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import link, pack
from compiler.errors import InputError
from compiler.unpack import archive as unpacker
from compiler.unpack.archive import extract

MESSY = {
    "./mon modèle/v 1/model.onnx": b"model",
    "./mon modèle/v 1/._model.onnx": b"resource fork",
    "__MACOSX/mon modèle/model.onnx": b"resource fork",
    ".ipynb_checkpoints/model.onnx": b"old",
    "code/inference.py": b"print()",
}


def contents(archive, folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in extract(archive, folder)}


@pytest.mark.parametrize("kind", ["w:gz", "w", "w:bz2", "w:xz", "zip", "windows zip"])
def test_any_container_under_any_name(tmp_path, kind):
    path = tmp_path / "model.tar.gz"
    if "zip" in kind:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
            for name, content in MESSY.items():
                bundle.writestr(name.replace("/", "\\") if "windows" in kind else name, content)
    else:
        pack(path, MESSY, kind)
    assert contents(path, tmp_path / "out") == {"code/inference.py": b"print()", "mon modèle/v 1/model.onnx": b"model"}


def test_links_inside_become_plain_files(tmp_path):
    files = {"v1/model.onnx": link("../blobs/abc"), "blobs/abc": b"model", "loop": link("loop")}
    assert contents(pack(tmp_path / "a.tgz", files), tmp_path / "out")["v1/model.onnx"] == b"model"
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


@pytest.mark.parametrize("case", ["parent", "nested parent", "absolute", "symlink", "absolute symlink", "hard link"])
def test_nothing_leaves_the_folder(tmp_path, case):
    files = {
        "parent": {"../escaped": b"x"},
        "nested parent": {"a/../../escaped": b"x"},
        "absolute": {f"{tmp_path}/escaped": b"x"},
        "symlink": {"up": link(".."), "up/escaped": b"x"},
        "absolute symlink": {"model.onnx": link(f"{tmp_path}/escaped")},
        "hard link": {"model.onnx": link("../escaped", tarfile.LNKTYPE)},
    }[case]
    with pytest.raises(InputError, match="outside its folder"):
        extract(pack(tmp_path / "a.tgz", files), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


def test_a_huge_entry_is_refused_before_it_is_read(tmp_path):
    entry = tarfile.TarInfo("model.onnx")
    entry.size = unpacker.MAX_UNPACKED_BYTES + 1
    (tmp_path / "a.tgz").write_bytes(gzip.compress(entry.tobuf()))
    with pytest.raises(InputError, match="limit of 8 GiB"):
        extract(tmp_path / "a.tgz", tmp_path / "out")


def test_too_many_entries(tmp_path):
    files = {str(i): link("", tarfile.DIRTYPE) for i in range(unpacker.MAX_ENTRIES + 1)}
    with pytest.raises(InputError, match="limit of 10000 entries"):
        extract(pack(tmp_path / "a.tgz", files), tmp_path / "out")


@given(st.data())
def test_damage_is_never_missed(tmp_path_factory, data):
    folder, files = tmp_path_factory.mktemp("damage"), {"a": bytes(range(256)) * 3, "b": b"second"}
    whole = pack(folder / "a.tgz", files).read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    cut = data.draw(st.booleans())
    (folder / "a.tgz").write_bytes(whole[:at] + (b"" if cut else bytes([whole[at] ^ 0x55]) + whole[at + 1 :]))
    try:
        found = contents(folder / "a.tgz", folder / "out")
    except InputError as error:
        assert "Unable to untar input model" in str(error) or "The archive" in str(error)
    else:
        assert not cut and found == files  # the byte was in a field that carries nothing
