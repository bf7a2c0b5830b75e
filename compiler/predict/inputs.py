"""Turns the command's INPUT arguments into readers."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from compiler.errors import InputError
from compiler.predict.csv_file import CsvOptions, CsvReader
from compiler.predict.files import File, LocalFile
from compiler.predict.parquet import MAGIC, ParquetReader
from compiler.predict.places import Place, TableUri
from compiler.predict.tables import TableReader, with_retries
from compiler.runtime.names import fold, show_names
from compiler.system import log
from compiler.system.locations import S3Uri

MAX_FILES = 100_000
_PARQUET_NAME = re.compile(r".*\.(parquet|parq|pq)", re.I)
_CSV_NAME = re.compile(r".*\.(csv|tsv)(\.(gz|bz2|zst))?", re.I)
_HIDDEN = (".", "_")  # the markers and unfinished work of whatever wrote the folder start so
_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"

Listed = tuple[File, PurePath] | TableUri  # a file comes with the argument that led to it


def _starts_as_parquet(file: File) -> bool:
    with file.open() as content:
        return bool(content.read(len(MAGIC)) == MAGIC)


def _tables_among(files: Iterable[File], folder: str, base: PurePath) -> Iterator[File]:
    found = 0
    others = []
    for file in files:
        named = _PARQUET_NAME.fullmatch(file.path.name) or _CSV_NAME.fullmatch(file.path.name)
        if named or (_may_be_read(file) and with_retries(file.name, partial(_starts_as_parquet, file))):
            found += 1
            yield file
        else:
            others.append(str(file.path.relative_to(base)))
    if not found:
        raise InputError(f"The folder {folder} holds no Parquet or CSV file.")
    if others:
        log.say(f"{folder}: passed over {show_names(others)}, not named as Parquet or CSV.", "warning")


def _may_be_read(file: File) -> bool:
    """A pipe would never answer."""
    return file.is_remote or os.path.isfile(file.name)


def _walk(folder: Path, passed: set[Path]) -> Iterator[File]:
    passed.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(_HIDDEN)):
        if not path.is_dir():
            yield LocalFile(path)
        elif path.resolve() not in passed:
            yield from _walk(path, passed)


def _local_files(argument: Path, output: Place) -> Iterator[Listed]:
    base = LocalFile(argument).path
    passed = {output.resolve()} if isinstance(output, Path) else set()
    try:
        whole = _tables_among(_walk(argument, passed), str(argument), base)
        for file in whole if argument.is_dir() else [LocalFile(argument)]:
            if not os.path.exists(file.name):
                raise InputError(f"The input {file.name} does not exist.")
            if not os.path.isfile(file.name):
                raise InputError(f"The input {file.name} is not a regular file. It is read twice, so save it first.")
            if not os.access(file.name, os.R_OK):
                raise InputError(f"Cannot read {file.name}: Permission denied.")
            yield file, base
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _s3_files(argument: S3Uri, output: Place) -> Iterator[Listed]:
    """In the order that the same folder would have here."""
    from compiler.predict import s3

    base = PurePosixPath(argument.key)
    if argument.key and s3.is_object(argument):
        yield s3.S3File(argument), base
        return
    objects = s3.objects_under(argument)
    if not objects:
        raise InputError(f"The input {argument} does not exist.")
    if isinstance(output, S3Uri) and output.startswith(argument / ""):
        objects = [uri for uri in objects if not uri.startswith(output / "")]
    files = sorted(map(s3.S3File, objects), key=lambda file: file.path.parts)
    shown = [it for it in files if not any(part.startswith(_HIDDEN) for part in it.path.relative_to(base).parts)]
    yield from ((file, base) for file in _tables_among(shown, argument, base))


def list_tables(arguments: Sequence[Place], output: Place) -> list[Listed]:
    tables: list[Listed] = []
    for argument in arguments:
        if isinstance(argument, TableUri):
            tables.append(argument)
            continue
        for file in _s3_files(argument, output) if isinstance(argument, S3Uri) else _local_files(argument, output):
            tables.append(file)
            if len(tables) > MAX_FILES:
                raise InputError(f"There are more input files than the limit of {MAX_FILES:,}.")
    return tables


def _folder_values(file: PurePath, argument: PurePath) -> dict[str, str | None]:
    """From the folders named key=value under the argument, and from those with which it ends. The deepest wins."""
    above = argument.parent if argument == file else argument
    ending = takewhile(lambda part: "=" in part, reversed(above.parts))
    values = {}
    for part in (*reversed(list(ending)), *file.parent.relative_to(above).parts):
        key, equals, value = part.partition("=")
        if key and equals:
            values[unquote(key)] = None if value == _NULL_VALUE else unquote(value)
    return values


def open_table(listed: Listed, expected: Collection[str], named: Collection[str], options: CsvOptions) -> TableReader:
    """`expected` are the folded names that a header may have, and `named` those that a partition may give."""
    if isinstance(listed, TableUri):
        from compiler.predict.maxcompute.reading import MaxComputeReader

        return MaxComputeReader(listed, named)
    file, argument = listed

    def attempt() -> TableReader:
        """By content; a damaged Parquet file is known by its name."""
        with file.open() as content:
            is_parquet = content.size() and (_PARQUET_NAME.fullmatch(file.path.name) or content.read(4) == MAGIC)
        return ParquetReader(file) if is_parquet else CsvReader(file, expected, options)

    table = with_retries(file.name, attempt)
    own = set(map(fold, table.schema.names))
    values = _folder_values(file.path, argument) if own else {}
    table.add_constants({key: value for key, value in values.items() if fold(key) in named and fold(key) not in own})
    return table
