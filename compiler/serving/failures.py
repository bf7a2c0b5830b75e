"""Why a request gets no answer. An exported Triton model carries a copy of this file."""

from __future__ import annotations

from compiler.runtime.neo_runtime import ModelError

# The runtime reports every failure as text. These openings are the ones that a caller's data can cause.
_CALLERS_FAULTS = (
    *("Input ", "The input", "These input shapes"),
    *("An index is out of range", "An integer is divided by zero", "The source model refuses"),
)


class Refusal(Exception):
    """Carries the HTTP status that says whose fault it is."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return f"{'ClientError' if self.status < 500 else 'ServerError'}: {self.message}"


def bad_input(message: str) -> Refusal:
    return Refusal(400, message)


def as_refusal(error: BaseException) -> Refusal:
    text = str(error)
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MemoryError) or text.startswith("Out of memory"):
        return Refusal(507, text or "Out of memory.")
    if isinstance(error, (ModelError, OSError)):
        return Refusal(400 if text.startswith(_CALLERS_FAULTS) else 500, text)
    return Refusal(500, f"neo-compile has a fault ({type(error).__name__}: {text[:400]}).")
