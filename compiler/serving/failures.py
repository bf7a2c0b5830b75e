"""Why a request gets no answer. An exported Triton model carries a copy of this file."""

from __future__ import annotations

from compiler.runtime.failures import ModelError, Status, status_of

_THREAD_SHORTAGES = ("can't start new thread", "can't allocate lock")  # Python reports these only as text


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
    status = error.status if isinstance(error, ModelError) else status_of(error)
    if status is Status.NO_RESOURCES or isinstance(error, MemoryError) or str(error) in _THREAD_SHORTAGES:
        return True
    return is_shortage(error.__cause__)


def as_refusal(error: BaseException) -> Refusal:
    """Only a failure that the caller's data is known to cause is the caller's."""
    text = str(error)
    if isinstance(error, Refusal):
        return error
    if is_shortage(error):
        return Refusal(507, f"Out of memory. {text}".strip() if isinstance(error, MemoryError) else text)
    if isinstance(error, ModelError) and error.status is Status.BAD_ARTIFACT:
        return BadArtifact(text)
    if isinstance(error, ModelError) and error.status is Status.BAD_INPUT:
        return bad_input(text)
    if isinstance(error, (ModelError, OSError)):
        return Refusal(500, text)
    return Refusal(500, f"neo-compile has a fault ({type(error).__name__}: {text[:400]}).")
