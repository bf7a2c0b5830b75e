"""Where a table or a result is: on this machine, in S3, or in MaxCompute. This module imports little."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from compiler.errors import InputError
from compiler.system.locations import S3Uri, locate

# These rules are MaxCompute's. They also keep the names plain text in its SQL.
NAME = "[A-Za-z_][A-Za-z0-9_]{0,127}"
_TABLE = re.compile(rf"odps://({NAME})(?:/schemas/({NAME}))?/tables/({NAME})(?:/(.*))?", re.DOTALL)
_LEVEL = re.compile(rf"({NAME})=([A-Za-z0-9 :_$#.!@-]{{1,255}})")

Partition: TypeAlias = tuple[tuple[str, str], ...]  # a column and its value for each level


def show_partition(partition: Partition) -> str:
    return "/".join(f"{column}={value}" for column, value in partition)


@dataclass(frozen=True)
class TableUri:
    project: str
    schema: str | None
    table: str
    partitions: tuple[Partition, ...]

    def __str__(self) -> str:
        schema = f"/schemas/{self.schema}" if self.schema else ""
        partitions = "&".join(map(show_partition, self.partitions))
        return f"odps://{self.project}{schema}/tables/{self.table}/{partitions}".removesuffix("/")


Place: TypeAlias = Path | S3Uri | TableUri


def _read_partition(text: str) -> Partition:
    levels = [_LEVEL.fullmatch(level) for level in re.split("[/,]", text.removesuffix("/"))]
    if not all(levels):
        raise InputError(
            f"{text!r:.100} is not a partition, such as dt=20260101 or dt=20260101/region=east. "
            "A value may have letters, digits, spaces and : _ $ # . ! @ -"
        )
    return tuple((level[1].lower(), level[2]) for level in levels if level)


def _read_table(text: str) -> TableUri:
    found = _TABLE.fullmatch(text)
    if not found:
        raise InputError(f"{text!r:.200} is not a MaxCompute table, such as odps://project/tables/name/dt=20260101.")
    project, schema, table, rest = found.groups()
    partitions = tuple(map(_read_partition, rest.split("&"))) if rest else ()
    if len(set(partitions)) < len(partitions):
        raise InputError(f"{text!r:.200} names a partition twice.")
    return TableUri(project, schema, table, partitions)


def read_place(text: str) -> Place:
    """A local path stays as it was given, for messages."""
    if text[:7].lower() == "odps://":
        return _read_table(f"odps://{text[7:]}")
    if not text or (re.match(r"[a-zA-Z][a-zA-Z0-9]+://", text) and text[:5].lower() != "s3://"):
        raise InputError(f"Cannot use {text!r:.200}. Give a local path, an s3:// URI or an odps:// table.")
    place = locate(text)
    return place if isinstance(place, S3Uri) else Path(text)
