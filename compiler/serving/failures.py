"""Why a request gets no answer. An exported Triton model carries a copy of this file."""

from __future__ import annotations

import errno
import os
import re

from compiler.runtime.neo_runtime import ArtifactError, ModelError

_SHORTAGES = (errno.ENOMEM, errno.ENOBUFS, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)
# The runtime, the dynamic loader and Python's threads report their failures only as text.
_SHORTAGE_TEXT = re.compile(
    r"^Out of memory|^can't (start new thread|allocate lock)$|\(NEO_MEMORY_LIMIT_MB\)\.$"
    r"|(failed to map segment from shared object|cannot map zero-fill pages)\.?$|: out of memory \(error 2\)\.$"
    rf"|: ({'|'.join(map(os.strerror, _SHORTAGES))})\.?$"
)
_CALLERS_FAULT = re.compile(
    r"Input .* (has shape|takes) |The inputs disagree|The input shapes"
    r"|An index is out of range|An integer is divided by zero|The source model refuses",
    re.DOTALL,
)


class Refusal(Exception):
    """Carries the HTTP status that says whose fault it is."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return f"{'ClientError' if self.status < 500 else 'ServerError'}: {self.message}"


class BadArtifact(Refusal):
    """The model's own files are at fault. That is the server's failure, unless a client has just chosen them."""

    def __init__(self, message: str) -> None:
        super().__init__(500, message)


def bad_input(message: str) -> Refusal:
    return Refusal(400, message)


def is_shortage(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a lack of memory, descriptors, threads or disk space."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in _SHORTAGES:
        return True
    if isinstance(error, (RuntimeError, OSError)) and _SHORTAGE_TEXT.search(str(error)):
        return True
    return is_shortage(error.__cause__)


def as_refusal(error: BaseException) -> Refusal:
    """Only a failure that the caller's data is known to cause is the caller's."""
    text = str(error)
    if isinstance(error, Refusal):
        return error
    if is_shortage(error):
        return Refusal(507, f"Out of memory. {text}".strip() if isinstance(error, MemoryError) else text)
    if isinstance(error, ArtifactError):
        return BadArtifact(text)
    if isinstance(error, ModelError) and _CALLERS_FAULT.match(text):
        return bad_input(text)
    if isinstance(error, (ModelError, OSError)):
        return Refusal(500, text)
    return Refusal(500, f"neo-compile has a fault ({type(error).__name__}: {text[:400]}).")
