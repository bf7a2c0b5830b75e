"""Where a job's files are: on this machine, or in S3."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeAlias

from compiler.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


class S3Uri(str):
    """`s3://bucket/key`, with the few operations of a Path that a job needs."""

    @property
    def bucket(self) -> str:
        return self.split("/")[2]

    @property
    def key(self) -> str:
        return "/".join(self.split("/")[3:])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> S3Uri:
        return S3Uri(self.removesuffix(self.name))

    def __truediv__(self, name: str) -> S3Uri:
        return S3Uri(f"{self.removesuffix('/')}/{name}")


Location: TypeAlias = Path | S3Uri


def locate(given: PathLike, base: Location | None = None) -> Location:
    """A relative path starts at `base`. Links stay as they are: the artifact is named after what the user gave."""
    text = os.fspath(given)
    if "\0" in text:
        raise InputError(f"The path {text!r} holds a null character.")
    if text[:5].lower() == "s3://":
        if not re.fullmatch(r"[\w.-]{1,255}", (uri := S3Uri(f"s3://{text[5:]}")).bucket):
            raise InputError(f"{text!r} names no bucket. It should look like s3://bucket/model.tar.gz.")
        return uri
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9]+)://", text):
        raise InputError(f"Cannot use {scheme[1]}:// addresses. Give a local path or an s3:// URI.")
    text = os.path.expanduser(text)
    if isinstance(base, S3Uri) and not os.path.isabs(text):
        return base if (relative := os.path.normpath(text)) == "." else base / relative
    return Path(os.path.abspath(os.path.join(base or "", text)))


def local(place: Location) -> Path:
    """For the stages, which start only once everything has been fetched."""
    assert isinstance(place, Path)
    return place
