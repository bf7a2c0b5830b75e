"""Turns the command's INPUT arguments into readers."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from compiler.errors import InputError
from compiler.predict.csv_file import CsvOptions, CsvReader
from compiler.predict.parquet import MAGIC, ParquetReader
from compiler.predict.tables import TableReader, with_retries
from compiler.runtime.names import show_names
from compiler.system import log

MAX_FILES = 100_000
_PARQUET_NAME = re.compile(r".*\.(parquet|parq|pq)", re.I)
_CSV_NAME = re.compile(r".*\.(csv|tsv)(\.(gz|bz2|zst))?", re.I)


def _starts_as_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _walk(folder: Path, passed: set[Path]) -> Iterator[Path]:
    """Names that start with . or _ are the markers and unfinished work of whatever wrote the folder."""
    passed.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_"))):
        if not path.is_dir():
            yield path
        elif path.resolve() not in passed:
            yield from _walk(path, passed)


def _tables_in(folder: Path, output: Path) -> Iterator[Path]:
    found, others = 0, []
    for path in _walk(folder, {output.resolve()}):
        named = _PARQUET_NAME.fullmatch(path.name) or _CSV_NAME.fullmatch(path.name)
        if named or (path.is_file() and _starts_as_parquet(path)):
            found += 1
            yield path
        else:
            others.append(str(path.relative_to(folder)))
    if not found:
        raise InputError(f"The folder {folder} holds no Parquet or CSV file.")
    if others:
        log.say(f"{folder}: passed over {show_names(others)}, not named as Parquet or CSV.", "warning")


def list_files(arguments: Sequence[Path], output: Path) -> list[Path]:
    files = []
    try:
        for argument in arguments:
            for path in _tables_in(argument, output) if argument.is_dir() else [argument]:
                if not path.exists():
                    remote = " Only local files are read." if path.parts[0].endswith(":") else ""
                    raise InputError(f"The input {path} does not exist.{remote}")
                if not path.is_file():
                    raise InputError(f"The input {path} is not a regular file. It is read twice, so save it first.")
                if not os.access(path, os.R_OK):
                    raise InputError(f"Cannot read {path}: Permission denied.")
                files.append(path)
                if len(files) > MAX_FILES:
                    raise InputError(f"There are more input files than the limit of {MAX_FILES:,}.")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return files


def open_table(path: Path, expected: Collection[str], options: CsvOptions) -> TableReader:
    """By content; a damaged Parquet file is known by its name."""

    def attempt() -> TableReader:
        if _starts_as_parquet(path) or (_PARQUET_NAME.fullmatch(path.name) and path.stat().st_size):
            return ParquetReader(path)
        return CsvReader(path, expected, options)

    return with_retries(str(path), attempt)
