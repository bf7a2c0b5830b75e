"""The process of `neo-compile serve`."""

from __future__ import annotations

import socket
import tempfile
from contextlib import suppress

from compiler.errors import InputError
from compiler.runtime import ModelError
from compiler.serving import listening
from compiler.serving.app import App
from compiler.serving.folder import Folder
from compiler.serving.loading import LazyModel, check_runs_here
from compiler.serving.settings import Settings
from compiler.system import log


def _check(folder: Folder) -> None:
    if not folder.root.exists():
        raise InputError(f"The artifact or folder {folder.root} does not exist.")
    try:
        if folder.is_one_artifact:
            check_runs_here(folder.root)
        elif not folder.names():
            log.say(f"{folder.root} holds no artifact yet. Put one there, or load one by POST /models.", "warning")
    except ModelError as error:
        raise InputError(str(error)) from error
    except OSError as error:
        raise InputError(f"Cannot list {folder.root}: {error.strerror}.") from error


def serve(settings: Settings, host: str, port: int, model_class: type[LazyModel] = LazyModel) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests that were accepted have their answers."""
    _check(folder := Folder(settings.root))
    # Python looks for this folder once, and a search without descriptors would report that there is none.
    with suppress(OSError):
        tempfile.gettempdir()

    async def run(listener: socket.socket) -> None:
        app = App(settings, model_class, listening.hosts_of(listener, host, settings.allow_host))
        names = folder.names()
        what = ", ".join(names) if 0 < len(names) <= 5 else f"{len(names)} models"
        async with listening.serving(app, listener, settings.body_timeout, f"Serving {what} from {folder.root}"):
            app.close()
        log.say("Stopped", event="stopped")

    with listening.listen(host, port) as listener:
        listening.run(run(listener))
