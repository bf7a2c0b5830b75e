"""The models that a server knows by name."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compiler.serving.failures import BadArtifact, Refusal, bad_input
from compiler.serving.folder import Folder, model_name
from compiler.serving.loading import LazyModel
from compiler.serving.metrics import Metrics
from compiler.serving.queueing import Limits, ModelQueue

MAX_MODELS = 10_000
_NAMES_SHOWN = 10

Opener = Callable[[str, Callable[[], Path]], LazyModel]


@dataclass(frozen=True)
class Entry:
    name: str
    url: str
    artifact: Path
    queue: ModelQueue


class Catalogue:
    """A model enters by POST /models, or on the first request that names a file in the folder. It lives on the loop."""

    def __init__(self, folder: Folder, opener: Opener, limits: Limits, metrics: Metrics) -> None:
        self.folder, self._opener, self._limits, self._metrics = folder, opener, limits, metrics
        self.entries: dict[str, Entry] = {}
        self._adding: set[str] = set()
        self._deleted: set[str] = set()  # files that stay in the folder, but must not come back by themselves
        # A thread is made only when none is idle. Too low a limit would let slow loads hold up the other models.
        self.threads = ThreadPoolExecutor(MAX_MODELS, "neo-model")
        self._default: str | None = None
        if folder.is_one_artifact:
            self.find(None)

    def names(self) -> list[str]:
        return sorted({*self.folder.names(), *self.entries} - self._deleted)

    def only_artifact(self) -> Path | None:
        """That of the one model which is served, or None if there are several or none."""
        if len(self.entries) > 1:  # listing a large folder takes a while
            return None
        names = self.names()
        if len(names) != 1:
            return None
        return self.entries[names[0]].artifact if names[0] in self.entries else self.folder.find(names[0])

    def get(self, name: str) -> Entry:
        if name not in self.entries:
            raise Refusal(404, f"The model {name!r:.200} is not loaded.")
        return self.entries[name]

    def find(self, name: str | None) -> Entry:
        """With no name, the only model."""
        name = self._only_name() if name is None else name
        if entry := self.entries.get(name):
            return entry
        artifact = self.folder.find(name)
        if not artifact or (known := model_name(artifact)) in self._deleted or known in self._adding:
            raise Refusal(404, f"There is no model {name!r:.200}. {self._choices()}")
        if known in self.entries and self.entries[known].url == str(artifact):
            return self.entries[known]
        name = name if self.folder.find(known) != artifact or known in self.entries else known
        self.folder.confined(artifact)
        return self._enter(self._new_entry(name, str(artifact), artifact))

    async def add(self, name: str, url: str) -> Entry:
        if name in self.entries or name in self._adding:
            raise Refusal(409, f"The model {name!r} is already loaded.")
        entry = self._new_entry(name, url, self.folder.from_url(url))
        self._adding.add(name)
        try:
            await asyncio.get_running_loop().run_in_executor(self.threads, _load, entry.queue.model)
        except BadArtifact as refusal:  # here the client chose the file
            raise bad_input(refusal.message) from None
        finally:
            self._adding.remove(name)
        self._deleted.discard(name)
        return self._enter(entry)

    async def delete(self, name: str) -> None:
        """Requests that were already accepted are answered first."""
        entry = self.get(name)
        del self.entries[name]
        self._default = None
        if self.folder.find(name):
            self._deleted.add(name)
        await entry.queue.emptied()
        await asyncio.get_running_loop().run_in_executor(self.threads, entry.queue.model.unload, "request")

    def _new_entry(self, name: str, url: str, artifact: Path) -> Entry:
        if len(self.entries) + len(self._adding) >= MAX_MODELS:
            raise Refusal(507, f"The server has {MAX_MODELS:,} models, which is its limit.")
        model = self._opener(name, partial(self.folder.confined, artifact))
        queue = ModelQueue(model, self._limits, self.threads, partial(self._metrics.count_run, name))
        return Entry(name, url, artifact, queue)

    def _enter(self, entry: Entry) -> Entry:
        self.entries[entry.name] = entry
        return entry

    def _only_name(self) -> str:
        """Once chosen it stays, so that a file added later does not break the clients that name none."""
        if self._default is None:
            names = [model_name(self.folder.root)] if self.folder.is_one_artifact else self.names()
            if len(names) != 1:
                where = "Name one, in /models/NAME/invoke or the header X-Amzn-SageMaker-Target-Model. "
                raise Refusal(400 if names else 404, f"{where if names else ''}{self._choices()}")
            self._default = names[0]
        return self._default

    def _choices(self) -> str:
        names = self.names()
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return f"The models are {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}." if names else "No model is served."


def _load(model: LazyModel) -> None:
    with model.use():
        pass
