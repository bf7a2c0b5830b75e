"""Which artifacts may be loaded. An artifact is native code, so nothing outside the place that the operator gave."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from urllib.parse import unquote

from compiler.runtime.files import loaded_files
from compiler.serving.failures import Refusal, bad_input

_SUFFIXES = (".tar.gz", ".tgz")
_LOADED_FILES = loaded_files(platform.system())


def model_name(artifact: Path) -> str:
    name = Path(os.path.abspath(artifact)).name
    return next((name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)), name)


def _is_unpacked(path: Path) -> bool:
    return os.path.isfile(path / "compiled.meta")


def _is_artifact(path: Path) -> bool:
    return _is_unpacked(path) or (path.name.endswith(_SUFFIXES) and os.path.isfile(path))


def _artifacts_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and _is_artifact(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def stamp(artifact: Path) -> list[tuple[int, int, int]]:
    """What changes when any file of the artifact does."""
    files = [path for path in (artifact, *(artifact / name for name in _LOADED_FILES)) if os.path.isfile(path)]
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, files)]


class Folder:
    """`root` is a folder of artifacts, or else one artifact."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))
        self.is_one_artifact = self.root.is_file() or _is_unpacked(self.root)

    def names(self) -> list[str]:
        return sorted(set(map(model_name, [self.root] if self.is_one_artifact else _artifacts_in(self.root))))

    def find(self, name: str) -> Path | None:
        """An unpacked folder comes before an archive of the same name."""
        if self.is_one_artifact:
            return self.root if name in (model_name(self.root), self.root.name) else None
        if not name or name.startswith(".") or "/" in name:
            return None
        return next(filter(_is_artifact, (self.root / (name + suffix) for suffix in ("", *_SUFFIXES))), None)

    def from_url(self, url: str) -> Path:
        """The artifact that a client names: by its path, or that of a folder which holds only it."""
        if url.startswith("file://"):
            url = unquote(url.removeprefix("file://"))
        if "://" in url or "\0" in url:
            raise bad_input(f"The url {url!r:.200} is not a path on the server.")
        place = self.confined(self.root / url)  # first, so that a reply says nothing of what exists outside
        if not os.path.exists(place):
            raise Refusal(404, f"There is nothing at {url!r:.200}.")
        if os.path.isfile(place) or _is_unpacked(place):
            return self.root / url
        if len(found := _artifacts_in(place)) != 1:
            raise bad_input(f"The folder {url!r:.200} is not an unpacked artifact, and holds {len(found)} artifacts.")
        return found[0]

    def confined(self, path: Path) -> Path:
        """The path with its links followed, if it and the files that loading opens are all under the root."""
        try:
            root, real = Path(os.path.realpath(self.root)), Path(os.path.realpath(path))
        except ValueError:
            raise bad_input(f"{str(path)!r:.200} is not a path.") from None
        if self.is_one_artifact and real == root:
            return real  # the operator named this one, links and all
        for each in (real, *(real / name for name in _LOADED_FILES)):
            if not Path(os.path.realpath(each)).is_relative_to(root):
                raise Refusal(403, f"{str(path)!r:.200} leads outside the folder that is served.")
        return real
