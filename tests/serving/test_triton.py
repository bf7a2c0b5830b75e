"""What `export-triton` writes. `make test-triton` runs it in the real server."""

import codecs
import re

import pytest

from commands import neo, python
from compiler import CompileError
from compiler.runtime.files import read_metadata
from compiler.serving.triton_export import config_text, export_triton
from servers import ODD_NAME, archived, artifact, place

CONFIG = """\
name: "lookup-host"
backend: "python"
max_batch_size: 64
input {
  name: "ids"
  data_type: TYPE_INT64
  dims: [-1]
}
input {
  name: "scale"
  data_type: TYPE_FP32
  dims: [1]
}
output {
  name: "total:0"
  data_type: TYPE_FP32
  dims: [3]
}
output {
  name: "negated:0"
  data_type: TYPE_INT64
  dims: [-1]
}
dynamic_batching {}
instance_group { count: 1 kind: KIND_CPU }
parameters { key: "idle_unload" value { string_value: "30.0" } }
"""
# Imports model.py beside an empty stand-in for Triton's module, and runs what it imported.
ALONE = """
import sys, types, numpy as np
sys.path.insert(0, sys.argv[1])
sys.modules.update(compiler=None, triton_python_backend_utils=types.ModuleType("triton"))
before = set(sys.modules)
import model
with model.LazyModel("m", lambda: model.ARTIFACT, model.Memory()).use() as loaded:
    requests = [(i, [np.array([[i]]), np.ones((1, 1), "f4")]) for i in (1, 2)]
    print([y[0].tolist() for _, y in next(model.answer_all(loaded, requests, 8, print))])
files = {name: getattr(sys.modules[name], "__file__", None) or "" for name in set(sys.modules) - before}
print({name.partition(".")[0] for name, file in files.items() if "site-packages" in file} - {"numpy"})
"""


def test_the_exported_model_stands_alone(tmp_path):
    archive, folder = archived("lookup", tmp_path / "lookup-host.tar.gz"), tmp_path / "new/repository/lookup-host"
    done = neo("export-triton", archive, "-o", folder.parent, "--idle-unload", 30, "--max-batch-rows", 64)
    assert (done.returncode, done.stdout) == (0, f"{folder}\n"), done.stderr
    assert (folder / "config.pbtxt").read_text() == CONFIG and list(folder.parent.iterdir()) == [folder]
    assert python(ALONE, folder / "1").splitlines() == ["2", "[[[3.0, 4.0, 5.0]], [[6.0, 7.0, 8.0]]]", "set()"]


@pytest.mark.parametrize(
    ("name", "rows", "dims"),
    [("forest", 2, ["4", "1"]), ("fixed", 3, ["2", "2"]), ("odd", 0, ["-1", "1", "-1", "1"])],
)
def test_shapes_in_the_config(name, rows, dims):
    text = config_text("m", read_metadata(artifact(name)), 2, {})
    assert f"max_batch_size: {rows}\n" in text and ("dynamic_batching" in text) == bool(rows)
    assert re.findall(r"dims: \[(.*)\]", text) == dims


def test_names_stay_text():
    text = config_text('"m', read_metadata(artifact("odd")), 8, {})
    names = [codecs.escape_decode(name)[0].decode() for name in re.findall(r'(?m)^ *name: "([^"]*)"$', text)]
    assert names == ['"m', ODD_NAME, "factor", f"{ODD_NAME}:0", "sum:0"]


def test_an_export_replaces_nothing(tmp_path):
    repository = tmp_path / "repository"
    config = export_triton(artifact("double"), repository, "m", 8) / "config.pbtxt"
    assert export_triton(artifact("double"), repository, "m", 8) == config.parent
    config.write_text("edited")
    (place(tmp_path, "double") / "double/compiled.params").unlink()
    for source, name, cause in (
        (artifact("double"), "m", "exists, and differs"),
        (artifact("double"), "../m", "cannot name"),
        (tmp_path / "absent", "n", "does not exist"),
        (tmp_path / "double", "n", "compiled.params"),
        (repository, "n", "not a neo-compile artifact"),
    ):
        with pytest.raises(CompileError, match=cause):
            export_triton(source, repository, name, 8)
    assert list(repository.iterdir()) == [config.parent] and config.read_text() == "edited"
