"""What /ping reports: whether the only model can load on this machine."""

from __future__ import annotations

import asyncio
from pathlib import Path

from compiler.serving.catalogue import Catalogue
from compiler.serving.failures import Refusal, as_refusal
from compiler.serving.folder import stamp
from compiler.serving.loading import Memory, check_loads


class Health:
    """One model of several says nothing about the server, so only a lone one is tried."""

    def __init__(self, catalogue: Catalogue, memory: Memory) -> None:
        self._catalogue, self._memory = catalogue, memory
        self._trial: asyncio.Future[Refusal | None] | None = None
        self._passed: object = None  # the stamp of the files that last loaded in a trial
        self._load_failed = False

    def note(self, event: str) -> None:
        """Takes a model's events, on any thread."""
        self._load_failed = event == "load_failed"
        if self._load_failed:
            self._passed = None

    async def check(self) -> None:
        """Raises a Refusal that says why the model cannot load. Pings that overlap share one trial."""
        if self._memory.loaded and not self._load_failed:  # it is in memory, or a request is about to find out
            return
        if not self._trial or self._trial.done():
            artifact = self._catalogue.only_artifact()
            if not artifact:
                return
            self._trial = asyncio.get_running_loop().run_in_executor(self._catalogue.threads, self._try, artifact)
        failure = await asyncio.shield(self._trial)
        if failure:
            raise Refusal(max(failure.status, 500), f"The model cannot load. {failure.message}")

    def _try(self, artifact: Path) -> Refusal | None:
        try:
            real = self._catalogue.folder.confined(artifact)
            files = stamp(real)
            if files != self._passed:
                check_loads(real, self._memory)
                self._passed = files
        except Exception as error:
            return as_refusal(error)
        return None
