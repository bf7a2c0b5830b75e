"""The version of this package, the folder that holds its code, and a digest of that code."""

import hashlib
from functools import cache
from pathlib import Path

VERSION = "0.1.0"
PACKAGE_FOLDER = Path(__file__).resolve().parent


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(folder: Path) -> str:
    """The SHA-256 of every file's name and content under `folder`, apart from Python's bytecode."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(bytes(path.relative_to(folder)))
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@cache
def code_digest() -> str:
    """Identifies our own source, which changes more often than its version."""
    return source_digest(PACKAGE_FOLDER)
