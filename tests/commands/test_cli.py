import json
import os
import pty
import shlex
import shutil
import subprocess
import tarfile
import zipfile
from datetime import datetime

import numpy as np
import onnx
import pytest

import compiler
from commands import COMMAND, link, neo, pack, python
from compiler import compile_model, loaders, runtime
from compiler.runtime import Model
from graphs import Net, assert_same, classifier, reference, tiny


def test_compile_run_and_bench_from_a_messy_archive(tmp_path):
    model, source = classifier(), tmp_path / "source"
    source.mkdir()
    onnx.save(classifier(), source / "m.onnx", save_as_external_data=True, location="poids é.bin", size_threshold=0)
    files = {f"./mon modèle/{path.name}": path.read_bytes() for path in source.iterdir()}
    archive = pack(tmp_path / "net v1.5.tgz", files | {"mon modèle/._m.onnx": b"x", "code/inference.py": b""})
    before = archive.read_bytes()
    options = ["--framework", "ONNX", "--target", "HOST", "--input-shape", "{'image': (null, '3', 12, 12)}"]
    done = neo("compile", archive, "-o", tmp_path / "new/out", *options)
    artifact = tmp_path / "new/out/net v1.5-host.tar.gz"
    assert (done.returncode, done.stdout) == (0, f"{artifact}\n"), done.stderr
    assert "\x1b" not in done.stderr and "[7/8] verify" in done.stderr
    assert all(word in done.stderr for word in ("image", "[batch, 5]", "Verification", "Size", "Latency"))
    assert archive.read_bytes() == before and list(artifact.parent.iterdir()) == [artifact]

    inputs = {"image": Net().normal(5, 3, 12, 12)}
    np.savez(tmp_path / "x.npz", **inputs)
    assert neo("run", artifact, "--inputs", tmp_path / "x.npz", "--output", tmp_path / "y.npz").returncode == 0
    outputs = dict(np.load(tmp_path / "y.npz"))
    assert list(outputs) == ["scores:0", "features:0"]
    assert_same(outputs, outputs.values(), reference(model, inputs))

    report = json.loads(neo("bench", artifact, "--seconds", "0.01", "--threads", "1", "--profile", "--json").stdout)
    assert report["Threads"] == 1 and report["MedianMilliseconds"] > 0
    assert any("scores" in kernel["Layers"] for kernel in report["Kernels"])
    assert sum(kernel["Share"] for kernel in report["Kernels"]) == pytest.approx(1, abs=1e-3)
    assert any(kernel["GFLOPS"] for kernel in report["Kernels"] if "Conv" in kernel["Layers"])


def test_bench_against_the_source(compiled, tmp_path):
    def against(model, *options):
        onnx.save(model, path := tmp_path / "m.onnx")
        return neo("bench", compiled.artifact, "--against", path, "--seconds", "0.01", "--threads", "2", *options)

    report = json.loads(against(classifier(), "--json").stdout)
    rival = report["Against"]
    assert rival["Name"].startswith("ONNX Runtime") and rival["Threads"] == report["Threads"] == 2
    assert rival["Difference"] < 1e-4 and rival["MedianMilliseconds"] > 0 and len(rival["SpeedupByRound"]) == 5
    lines = dict(line.split(maxsplit=1) for line in against(classifier(seed=1), "--profile").stdout.splitlines())
    assert float(lines["Outputs"].removeprefix("differ by ")) > 0.01 and "GFLOP/s" in lines["Kernels"]
    assert "Its inputs are: 'x'" in against(tiny()).stderr


def test_logs_as_json_lines(archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:-30])
    done = neo("compile", archive, "--log-format", "json", "--debug", cwd=tmp_path)
    stage, failure = map(json.loads, done.stderr.splitlines())
    assert (stage["event"], stage["stage"], stage["level"]) == ("stage", "unpack", "info")
    assert (failure["event"], failure["level"], failure["result"]["ExitStatus"]) == ("failed", "error", 3)
    assert "Traceback" in failure["details"] and datetime.fromisoformat(failure["time"]).tzinfo


def test_the_artifact_is_flat_and_repeats_byte_for_byte(compiled, tmp_path):
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as bundle:
        bundle.write(compiled.artifact.with_name("classifier.onnx"), "a/b.onnx")
    result = json.loads(neo("compile", "other.zip", "--json", cwd=tmp_path).stdout)
    assert result["CompilationJobStatus"] == "COMPLETED" and result["Verification"]["Mode"] == "native"
    assert (tmp_path / "other-host.tar.gz").read_bytes() == compiled.artifact.read_bytes()
    with tarfile.open(compiled.artifact) as tar:
        assert {entry.mtime for entry in tar} == {0}
        names = ["check.npz", "compiled.meta", "compiled.params", "compiled.so", "dlr.h", "libdlr.so", "neo_runtime.py"]
        names.append("self_test")
        assert sorted(tar.getnames()) == names


def test_inspect_prints_a_config_to_paste(compiled, tmp_path):
    line = neo("inspect", compiled.artifact.with_name("classifier.onnx")).stdout.splitlines()[-1]
    _, flag, config = shlex.split(line)
    assert (flag, json.loads(config)) == ("--input-shape", {"image": ["batch", 3, 12, 12]})
    described = json.loads(neo("inspect", compiled.artifact, "--json").stdout)
    assert described["DataInputConfig"] == json.loads(config)
    assert described["Verification"] == compiled.metadata["Verification"]


def test_a_terminal_gets_live_stages(archive, tmp_path):
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "HOME": os.path.expanduser("~"), "TERM": "xterm", "LANG": "C.UTF-8"}
    environment |= {name: os.environ[name] for name in ("PYTHONPATH", "NEO_CACHE_SIZE") if name in os.environ}
    with subprocess.Popen([*COMMAND, "compile", archive], stderr=theirs, cwd=tmp_path, env=environment) as process:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # how a terminal reports its end
            while True:
                screen += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0 and screen.decode().count("✓") == 8 and b"\x1b[" in screen


def test_targets():
    targets = {target["Name"]: target for target in json.loads(neo("targets", "--json").stdout)}
    assert targets["host"]["RunsHere"] and targets["ml_c5"]["VectorInstructions"] == "AVX-512"
    assert "LINUX_ARM64" in neo("targets").stdout


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("truncated", [], "Unable to untar input model"),
        ("zero bytes", [], "the file is empty"),
        ("absent", [], "Unable to find input archive"),
        ("no entries", [], "No model file found"),
        ("no model", ["--framework", "onnx"], "No model file found for ONNX: no .onnx file among 'readme.txt'"),
        ("two models", [], "Exactly one .onnx file is allowed"),
        ("half a model", [], "Framework cannot load"),
        ("link", [], "outside its folder"),
        ("good", ["--framework", "pytorch"], "looks like a model from ONNX"),
        ("good", ["--input-shape", '{"data": [1, 4]}'], "Its inputs are: 'x'"),
        ("good", ["--input-shape", '{"x": [1, 0]}'], "dimension 0"),
        ("good", ["--target", "ml_c55"], "Did you mean ml_c5"),
        ("good", ["--precision", "int8"], "This model has none"),
        ("good", ["--sample-inputs", "none.npz"], "No such file"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, archive, tiny_bytes, case, options, message):
    packed = {
        "no entries": {},
        "no model": {"readme.txt": b"hello"},
        "two models": {"a.onnx": tiny_bytes, "b/a.onnx": tiny_bytes},
        "half a model": {"a.onnx": tiny_bytes[:40]},
        "link": {"a.onnx": link("../../secret")},
    }
    if case in packed:
        pack(archive, packed[case])
    elif case == "absent":
        archive.unlink()
    elif case != "good":
        archive.write_bytes(archive.read_bytes()[: -30 if case == "truncated" else 0])
    before = sorted(tmp_path.iterdir())
    done = neo("compile", archive, "-o", tmp_path / "out", *options, env={"TMPDIR": str(tmp_path)})
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith("[")]
    assert (done.returncode, done.stdout) == (3, "")
    assert line.startswith("ClientError: InputConfiguration: ") and message in line
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("option", "message"), [("--timeout=0.05", "TimeOut"), ("--max-memory=20", "more than 20 MiB")]
)
def test_limits(archive, tmp_path, option, message):
    done = neo("compile", archive, option, "--json", cwd=tmp_path)
    assert done.returncode == 5 and message in json.loads(done.stdout)["FailureReason"]


@pytest.mark.parametrize(
    ("library", "status", "message"), [("onnx", 3, "it crashed"), ("tvm", 1, "ServerError: The import stage crashed")]
)
def test_a_crash_in_a_library_is_an_ordinary_failure(archive, tmp_path, library, status, message):
    (tmp_path / f"{library}.py").write_text("import ctypes; ctypes.string_at(0)")
    done = neo("compile", archive, "-o", tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == status and "Traceback" not in done.stderr
    assert f"{message} (Segmentation fault)" in done.stderr


def test_usage_errors():
    assert neo("compile").returncode == 2
    assert neo("run", "a.tar.gz").returncode == 2
    for option in ("--max-size=big", "--timeout=nan", "--max-latency=-1"):
        assert neo("compile", "a.tar.gz", option).returncode == 2


def test_run_refuses_bad_inputs(compiled, tmp_path):
    np.savez(tmp_path / "x.npz", image=np.zeros((1, 3, 9, 9)))
    done = neo("run", compiled.artifact, "--inputs", tmp_path / "x.npz", "--output", tmp_path / "y.npz")
    assert done.returncode == 3 and "[1, 3, 9, 9], but the model takes [batch, 3, 12, 12]" in done.stderr
    assert not (tmp_path / "y.npz").exists()


def test_names_stay_text(tmp_path):
    name = '"); system("touch pwned"); /* \\ ??/ %s%n $(touch pwned) [red]\n\x1b[2J é'
    net = Net()
    onnx.save(net.model(net.Relu(net.input(name + "n", 2, name=name), name=name)), tmp_path / "$(touch pwned).onnx")
    done = neo("compile", "$(touch pwned).onnx", cwd=tmp_path)
    assert done.returncode == 0 and "\x1b" not in done.stderr and "[red]" in done.stderr
    with Model(done.stdout.strip()) as model:
        assert model.run({name: [[-1, 1]]})[0].tolist() == [[0, 1]] and model.output_names == [name + ":0"]
    assert not (tmp_path / "pwned").exists()


def test_compile_model_raises_the_error_family(tmp_path):
    with pytest.raises(compiler.CompileError, match=r"^InputConfiguration: Unable to find") as caught:
        compile_model(tmp_path / "absent.onnx", tmp_path)
    assert (caught.value.exit_status, caught.value.stage) == (3, "unpack")


def test_light_imports():
    code = "import sys, compiler.api, compiler.cli, compiler.runtime, compiler.loaders; print(*sys.modules)"
    assert not {"tvm", "onnx", "onnxruntime", "torch", "boto3", "distributed"} & set(python(code).split())


def test_public_surface():
    assert compiler.__all__ == ["CompileError", "CompileResult", "__version__", "compile_model"]
    assert runtime.__all__ == ["Generator", "Model", "ModelError", "Result", "Status"]
    assert len(loaders.__all__) == 11
    public = ["close", "cpu_level", "input_names", "output_names", "run", "seed", "threads"]
    assert [name for name in dir(Model) if not name.startswith("_")] == public


def test_the_summary_says_what_was_replaced(cached, compiled, tmp_path):
    artifact = tmp_path / "model-host.tar.gz"
    shutil.copy(compiled.artifact, artifact)
    assert f"{artifact} replaced the artifact of another model" in neo("compile", cached, "-o", tmp_path).stderr
    assert not compile_model(cached, tmp_path).notes  # its own
    for other in (b"", b"notes", artifact.read_bytes()[:200], cached.read_bytes()):
        artifact.write_bytes(other)
        assert not compile_model(cached, tmp_path).notes


def test_the_summary_says_that_handlers_were_not_compiled(tiny_bytes, tmp_path):
    archive = pack(tmp_path / "model.tar.gz", {"model.onnx": tiny_bytes, "code/inference.py": b"raise SystemExit"})
    done = neo("compile", archive, "-o", tmp_path, "--no-verify")
    assert done.returncode == 0 and "code/inference.py was not compiled" in done.stderr
