"""Prints what a generator makes of texts, of a file's lines, or of recordings."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from compiler.errors import InputError
from compiler.runtime import Generator, ModelError, Result
from compiler.runtime.failures import UnfitCellError
from compiler.system import log
from compiler.system.text import NotTextError, decode
from compiler.tables.audio import read_audio
from compiler.tables.generated import as_chat, generate_rows

MOST_SECONDS = 12 * 3600
MOST_FILE_BYTES = 1 << 30
_LINES_AT_ONCE = 512
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_lines(path: str) -> list[str]:
    try:
        with open(0 if path == "-" else path, "rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
        if len(content) > MOST_FILE_BYTES:
            raise InputError(
                f"{path} is over the limit of {MOST_FILE_BYTES >> 30} GiB. `neo-compile predict` has none."
            )
        text = decode(content) if content else ""
    except (OSError, NotTextError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    lines = re.split(r"\r\n|\r|\n", text)
    return lines if lines[-1] else lines[:-1]


def _recording(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return read_audio(file, MOST_SECONDS)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ModelError as error:
        raise InputError(f"{path}: {error}") from error


def _write(text: str) -> None:
    """A model's text must not be able to command a terminal."""
    sys.stdout.write(_CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def _stream(model: Generator, given: Any, options: Mapping[str, Any]) -> Result:
    for piece, result in model._pieces(given, options):
        _write(piece)
        if result.finish_reason:
            break
    _write("\n")
    return result


@contextmanager
def _progress(total: int) -> Iterator[Any]:
    """A bar on a terminal that the results do not go to, and otherwise a line for each tenth."""
    console = log.console(sys.stderr)
    if console.is_interactive and not log.as_json and not sys.stdout.isatty():
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    def say_tenths(done: int) -> None:
        if 10 * done // total > 10 * (done - 1) // total and (done == total or total >= 100):
            log.say(f"Finished {done:,} of {total:,} lines", event="progress", done=done, total=total)

    yield say_tenths


def _line_by_line(
    model: Generator, lines: Sequence[str], options: Mapping[str, Any], chat: bool, noun: str
) -> Iterator[Result | None]:
    for start in range(0, len(lines), _LINES_AT_ONCE):
        try:
            yield from generate_rows(model, lines[start : start + _LINES_AT_ONCE], options, chat)
        except UnfitCellError as error:
            raise InputError(f"{noun} {start + error.row + 1}: {error.problem}.") from error


def _results(
    model: Generator,
    texts: Sequence[str],
    file: str | None,
    audio: Sequence[Path],
    options: Mapping[str, Any],
    chat: bool,
) -> Iterator[Result | None]:
    if file is not None:
        lines = read_lines(file)
        with _progress(len(lines)) as show:
            for done, result in enumerate(_line_by_line(model, lines, options, chat, "Line"), start=1):
                yield result
                show(done)
    yield from _line_by_line(model, texts, options, chat, "Text")
    for path in audio:
        yield from model.generate([_recording(path)], **options)


def _as_json(results: Iterator[Result | None]) -> Iterator[Result | None]:
    blank = Result([], [], "", 0.0, "eos_token")
    finished = list(results)
    print(json.dumps([(result or blank)._asdict() for result in finished], indent=2))
    yield from finished


def _as_lines(results: Iterator[Result | None]) -> Iterator[Result | None]:
    for result in results:
        _write(" ".join((result.text or "").splitlines()) + "\n" if result else "\n")
        yield result


def generate(
    model: Generator,
    texts: Sequence[str],
    file: str | None,
    audio: Sequence[Path],
    options: Mapping[str, Any],
    chat: bool,
    as_json: bool,
) -> None:
    if model.takes_audio != bool(audio):
        raise InputError(
            "The model takes audio. Give --audio FILE." if model.takes_audio else "The model takes text, not audio."
        )
    model._require_text(options, chat)
    options = model._with_usual_length(options)
    if len(texts) + len(audio) == 1 and not as_json:
        given = _recording(audio[0]) if audio else as_chat(texts[0]) if chat else texts[0]
        results: Any = [_stream(model, given, options)]
    else:
        results = (_as_json if as_json else _as_lines)(_results(model, texts, file, audio, options, chat))
    cut = sum(bool(result and result.finish_reason == "length") for result in results)
    if cut:
        which = "The result" if len(texts) + len(audio) == 1 else f"{cut:,} of the results"
        log.say(f"{which} stopped at the limit on length, which --max-new-tokens sets.", "warning")
