"""A folder shared with sidecars, as a producer sees it."""

import json
import os
import subprocess
from pathlib import Path

from commands import COMMAND, pack, wait_for
from compiler.runtime import Model
from graphs import tiny


class Shared:
    def __init__(self, root):
        self.folder, self.temp, self.log = root / "compiler", root / "temp", root / "log"
        self.folder.mkdir()
        self.temp.mkdir()
        self.archive, self.marker = self.folder / "model.tar.gz", self.folder / "COMPILATION_START"
        self.processes = []
        self.put(2.0)

    def put(self, factor):
        pack(self.archive, {"model.onnx": tiny(factor).SerializeToString()})

    def launch(self, *options, log=None, **env):
        environment = os.environ | {"TMPDIR": str(self.temp), **env}
        with (log or self.log).open("w") as file:
            command = [*COMMAND, "sidecar", "--dir", self.folder, *options]
            self.processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        return self.processes[-1]

    def said(self, text):
        wait_for(lambda: text in self.log.read_text())

    def result(self):
        """The one result marker: its kind and content."""
        (path,) = set(self.folder.glob("COMPILATION_*")) - {self.marker}
        return path.name.removeprefix("COMPILATION_"), json.loads(path.read_text())

    def factor(self):
        kind, result = self.result()
        assert (kind, result["CompilationJobStatus"]) == ("COMPLETE", "COMPLETED")
        artifact = Path(result["ModelArtifacts"]["S3ModelArtifacts"])
        assert artifact.parent == self.folder / "output"
        return Model(artifact).run([[1, 1, 1, 1]])[0][0, 0]
