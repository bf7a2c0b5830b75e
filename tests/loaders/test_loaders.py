import pickle
import sys
import threading
import zipfile

import numpy as np
import onnx
import pytest

from commands import link, pack
from compiler import loaders
from compiler.errors import InputError
from compiler.loaders import Framework, onnx_loader
from compiler.loaders.base import read_source
from compiler.loaders.detect import detect_framework
from compiler.loaders.source import LoadSettings
from compiler.runtime import Model
from graphs import Net, classifier, compile_here


@pytest.mark.parametrize("name", [Framework.ONNX, "onnx", "ONNX", " Onnx "])
def test_a_loader_is_found_by_member_or_name(name):
    loader = loaders.get_model_loader_for_framework(name)
    assert issubclass(loader, loaders.AbstractModelLoader)
    assert loaders.FRAMEWORK_TO_MODEL_LOADER[name] is loader


def test_an_unknown_framework_gets_the_nearest():
    with pytest.raises(RuntimeError, match=r"^InputConfiguration: .*Did you mean pytorch"):
        loaders.get_model_loader_for_framework("pytroch")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(InputError, match=r"pip install 'neo-compile\[keras\]'"):
        loaders.get_model_loader_for_framework("keras")


def test_get_framework(monkeypatch):
    with pytest.raises(InputError, match="FRAMEWORK is not set"):
        loaders.get_framework()
    monkeypatch.setenv("FRAMEWORK", "TensorFlow2")
    assert loaders.get_framework() is Framework.TENSORFLOW2


def test_validate_input_shape():
    assert loaders.validate_input_shape("PYTORCH", "[[1,3],[2]]") == {"input0": [1, 3], "input1": [2]}
    assert loaders.validate_input_shape(Framework.MXNET, "{'data':[1,3]}") == {"data": [1, 3]}
    with pytest.raises(InputError, match="a list only for PyTorch"):
        loaders.validate_input_shape("onnx", [[1, 3]])


def test_find_archive_waits_for_the_marker(tmp_path, archive):
    marker = tmp_path / loaders.COMPILATION_START
    threading.Timer(0.2, marker.touch).start()
    assert loaders.find_archive(tmp_path) == str(archive)
    assert marker.exists()


def test_find_archive_never_guesses(tmp_path):
    with pytest.raises(InputError, match="Unable to find input archive"):
        loaders.find_archive(tmp_path, sidecar=False)
    for name in ("a.tar.gz", "b.tar.gz"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"Exactly one \.gz file is allowed"):
        loaders.find_archive(tmp_path, sidecar=False)


def test_extraction_uses_the_given_folder(tmp_path):
    pack(tmp_path / "m.tar.gz", {"a/model.onnx": b"1", "._a": b"2"})
    assert loaders.extract_model_artifacts(output_directory=tmp_path, sidecar=False) == [f"{tmp_path}/a/model.onnx"]


@pytest.mark.parametrize("bad", [{"m.tar.gz": b"overwrite"}, {"z": link("/etc")}])
def test_a_bad_archive_leaves_the_folder_as_it_was(tmp_path, bad):
    archive = pack(tmp_path / "m.tar.gz", {"first": b"1", **bad})
    before = archive.read_bytes()
    with pytest.raises(InputError):
        loaders.extract_model_artifacts(archive, tmp_path)
    assert list(tmp_path.iterdir()) == [archive] and archive.read_bytes() == before


def test_load_model_fills_in_from_the_folder_and_environment(tmp_path, monkeypatch):
    pack(tmp_path / "model.tar.gz", {"model.onnx": classifier().SerializeToString(), "code/inference.py": b""})
    (tmp_path / loaders.COMPILATION_START).touch()
    monkeypatch.setattr(loaders, "DOWNLOAD_DIR", str(tmp_path))
    monkeypatch.setenv("FRAMEWORK", "ONNX")
    monkeypatch.setenv("INPUT_SHAPE", "{'image': [2, 3, 12, 12]}")
    loader = loaders.load_model()
    assert loader.metadata["Inputs"] == [{"name": "image", "dtype": "float32", "shape": [2, 3, 12, 12]}]
    assert [output["shape"] for output in loader.metadata["Outputs"]] == [[2, 5], [2, 16]]
    assert loader.aux_files == [tmp_path / "code/inference.py"]
    assert len(loader.model_objects["main"].params) == 1


@pytest.mark.parametrize(
    ("name", "content", "framework"),
    [
        ("network", classifier().SerializeToString(), "onnx"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "keras"),
        ("m.bin", b"\x1c\0\0\0TFL3", "tflite"),
        ("m-0000.params", b"\x12\x01" + bytes(20), "mxnet"),
        ("m.cfg", b"# comment\r\n[net]\r\n", "darknet"),
        ("saved_model.pb", b"\x08\x01\x12\x90", "tensorflow"),
        ("xgboost-model", b'{"learner":{', "xgboost"),
        ("m.pkl", b"\x80\x04\x95\0\0\x8c\x0fsklearn.tree", "sklearn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_detection_by_content(tmp_path, name, content, framework):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "notes.pkl").write_bytes(pickle.dumps({"epochs": 3}))
    assert detect_framework(list(tmp_path.iterdir())) == framework


def test_the_wrong_framework_says_what_it_looks_like(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "model.onnx", "w") as bundle:
        bundle.writestr("model/data.pkl", b"")
    monkeypatch.setenv("FRAMEWORK", "onnx")
    with pytest.raises(InputError, match="looks like a model from PyTorch"):
        loaders.load_model([tmp_path / "model.onnx"])


def test_an_unusual_file_beside_another_frameworks_model(tmp_path, monkeypatch):
    doc_string_first = onnx.ModelProto(doc_string="fields may come in any order").SerializeToString()
    (tmp_path / "model.onnx").write_bytes(doc_string_first + classifier().SerializeToString())
    (tmp_path / "original.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    monkeypatch.setenv("FRAMEWORK", "onnx")
    assert loaders.load_model(tmp_path.iterdir()).aux_files == [tmp_path / "original.h5"]


def test_weights_listed_as_inputs_are_not_inputs(tmp_path):
    net = Net(opset=7)
    model = net.model(net.Add(net.input(3, name="x"), np.float32([1, 2, 3])))
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, [3]))
    folder, result = compile_here(model, tmp_path, input_shape={"x": [3], "w0": [3]})
    assert Model(folder).run({"x": [1, 1, 1]})[0].tolist() == [2, 3, 4]
    assert "'w0' is a weight" in result.notes[0]


@pytest.mark.parametrize(("location", "message"), [("gone.bin", "which is missing"), ("../w.bin", "outside the model")])
def test_bad_external_data(tmp_path, location, message):
    model = classifier()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    (tmp_path / "w.bin").write_bytes(model.graph.initializer[0].raw_data)
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "m").mkdir()
    (tmp_path / "m/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=message):
        loaders.load_model([tmp_path / "m/model.onnx"])


def test_large_weights_are_moved_out_of_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_loader, "MAX_HELD_BYTES", 1 << 20)
    net = Net()
    x, table = net.input(value=[[3, 599]]), net.normal(600, 512)
    y = net.MatMul(net.Gather(table, x), net.Transpose(net.weights[0].name))
    folder, _ = compile_here(net.model(y), tmp_path)
    np.testing.assert_allclose(Model(folder).run(net.feeds)[0][0], table[[3, 599]] @ table.T, atol=1e-3)
    source = read_source(onnx_loader.OnnxModelLoader([tmp_path / "model.onnx"]), LoadSettings())
    assert source.graph.ByteSize() < 1000 and source.files == [tmp_path / "model.onnx"]
