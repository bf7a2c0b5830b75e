"""A Dask cluster on loopback."""

import json
import os
import subprocess
import sys

from commands import wait_for


class Dask:
    """Calling it starts a scheduler or a worker, with that command's options. Closing it ends them all."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "scheduler.json"
        self.processes = []

    def __call__(self, role, *options, under=(), **env):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", self.file, *options]
        self.processes.append(subprocess.Popen([*under, *command], env=os.environ | env, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def scheduler(self, port=0):
        """Starts one, and returns its address."""
        self.file.unlink(missing_ok=True)
        self("scheduler", f"--port={port}")
        wait_for(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        return json.loads(self.file.read_text())["address"]

    def worker(self, threads, **settings):
        options = [f"--nthreads={threads}", "--no-nanny", "--local-directory", self.folder / "dask"]
        return self("worker", *options, **settings)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
