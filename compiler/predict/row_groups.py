"""Fetches the parts of a remote Parquet file that a read needs.

pyarrow would either hold a row group in memory, however large, or make a request for each small buffer. So the needed
columns of a few row groups are copied, in large requests, to their own places in a sparse local file.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from compiler.errors import full_disk, is_full
from compiler.system.scratch import private_folder
from compiler.system.stopping import raise_if_stopped

REQUEST_BYTES = 64 << 20
_GAP_BYTES = 1 << 20  # fetching this much in vain is quicker than another request
_SLACK_BYTES = 100  # old Java writers understated a chunk's size, so readers go this far past it


def used_chunks(group: Any, columns: Collection[str]) -> list[Any]:
    """A nested column has several, whose paths add to its name with dots."""
    chunks = map(group.column, range(group.num_columns))
    return [it for it in chunks if any(name in columns for name in accumulate(it.path_in_schema.split("."), _dotted))]


def _dotted(start: str, part: str) -> str:
    return f"{start}.{part}"


def _span(chunk: Any) -> range:
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return range(start, start + chunk.total_compressed_size + _SLACK_BYTES)


def _joined(spans: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start <= joined[-1].stop + _GAP_BYTES:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return joined


def _copy(source: pa.NativeFile, spans: Iterable[range], path: bytes) -> None:
    pa.default_memory_pool().release_unused()
    try:
        with open(path, "wb") as copy:
            copy.truncate(source.size())
            for span in _joined(spans):
                for start in span[::REQUEST_BYTES]:
                    raise_if_stopped()
                    if (count := min(span.stop, source.size(), start + REQUEST_BYTES) - start) > 0:
                        source.seek(start)
                        copy.seek(start)
                        with mmap.mmap(-1, count) as buffer:  # an allocator would keep so large a block
                            if source.readinto(buffer) < count:
                                raise OSError("the file ends early")
                            copy.write(buffer)
    except OSError as error:
        raise full_disk() if is_full(error) else error from None


def fetched_groups(
    source: pa.NativeFile, metadata: Any, groups: Sequence[int], columns: Collection[str]
) -> Iterator[tuple[pa.NativeFile, Sequence[int]]]:
    """Each local file holds some of the groups, and lasts until the next is asked for."""
    with private_folder() as folder:
        path = os.fsencode(folder / "groups")
        held: list[int] = []
        spans: list[range] = []
        for group in groups:
            held.append(group)
            spans += map(_span, used_chunks(metadata.row_group(group), columns))
            if sum(map(len, spans)) >= REQUEST_BYTES or group == groups[-1]:
                _copy(source, spans, path)
                with pa.OSFile(path) as copy:
                    yield copy, held
                held, spans = [], []
