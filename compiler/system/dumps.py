"""Writes the files of `--dump-ir`."""

from __future__ import annotations

from pathlib import Path


def dump(folder: Path | None, name: str, content: object) -> None:
    """Writes a file's text, or any other object as text. Without a folder it does nothing."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content.read_text() if isinstance(content, Path) else str(content))
