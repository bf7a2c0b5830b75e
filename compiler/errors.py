"""The one family of errors. Each carries Neo's category, an exit status, and the stage that failed."""

from __future__ import annotations

import difflib
import errno
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MAX_FAILURE_REASON = 1024  # Neo's limit
_NAMES_SHOWN = 3
# Native libraries have no MemoryError. These are the words of C++, libc, PyTorch, ONNX Runtime, TensorFlow and ours.
_NO_MEMORY = re.compile(
    r"std::bad_alloc|Cannot allocate memory|can't allocate memory|Failed to allocate memory|OOM when allocating"
    r"|Out of memory[.:]|\bMemoryError\b"
)
_MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.EIO)


class CompileError(RuntimeError):
    """A job failed. Raised as itself, the fault is ours."""

    category = ""
    exit_status = 1
    users_fault = False

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message
        self.stage: str | None = None
        self.details = ""  # a traceback or log, shown by --debug

    def __str__(self) -> str:
        return f"{self.category}: {self.message}" if self.category else self.message

    @property
    def full_reason(self) -> str:
        return f"{'ClientError' if self.users_fault else 'ServerError'}: {self}"

    @property
    def failure_reason(self) -> str:
        """The message in Neo's form, within Neo's length."""
        reason = self.full_reason
        return reason if len(reason) <= MAX_FAILURE_REASON else reason[: MAX_FAILURE_REASON - 3] + "..."

    def as_result(self) -> dict[str, Any]:
        """The failed job, as `--json` and the sidecar's marker give it."""
        return {
            "CompilationJobStatus": "FAILED",
            "FailureReason": self.failure_reason,
            "Stage": self.stage,
            "ExitStatus": self.exit_status,
        }

    def to_json(self) -> dict[str, Any]:
        kind = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)  # the caller knows only these
        return {"type": kind.__name__, "message": self.message, "stage": self.stage, "details": self.details}

    @staticmethod
    def from_json(record: dict[str, Any]) -> CompileError:
        kind = globals().get(record["type"])  # the worker names it, and may be running a model's code
        if not (isinstance(kind, type) and issubclass(kind, CompileError)):
            kind = CompileError
        error = kind(record["message"])
        error.stage, error.details = record["stage"], record["details"]
        return error


class InputError(CompileError):
    """The archive, model, config or target is at fault."""

    category = "InputConfiguration"
    exit_status = 3
    users_fault = True


class UnsupportedOperatorError(InputError):
    category = "OperatorNotImplemented"


class UnsupportedAttributeError(InputError):
    category = "OperatorAttributeNotImplemented"


class MissingAttributeError(InputError):
    category = "OperatorAttributeRequired"


class InvalidAttributeError(InputError):
    category = "OperatorAttributeValueNotValid"


class VerificationError(CompileError):
    """The artifact did not reproduce the source model's outputs."""

    category = "VerificationFailed"
    exit_status = 4


class GateError(CompileError):
    """The artifact is less exact, larger or slower than the job allows."""

    category = "GateFailed"
    exit_status = 4
    users_fault = True


class LimitError(CompileError):
    """The job ran past its time or memory limit."""

    category = "LimitExceeded"
    exit_status = 5
    users_fault = True


class ResourceError(LimitError):
    """The machine ran out of memory or disk, within any limit that the job set."""

    users_fault = False


def unsupported_operators(nodes: Mapping[str, Sequence[str]]) -> UnsupportedOperatorError:
    def describe(kind: str) -> str:
        names = list(dict.fromkeys(nodes[kind]))
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return f"{kind} ({'node' if len(names) == 1 else 'nodes'} {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more})"

    return UnsupportedOperatorError(
        f"The model uses operators that are not supported: {'; '.join(map(describe, nodes))}."
    )


def did_you_mean(word: str, known: Iterable[str], form: str = " Did you mean {!r}?") -> str:
    """Returns a hint that names the nearest of `known`, or "" if none is near. A mapping gives the names to show."""
    for nearest in difflib.get_close_matches(word, list(known), n=1):
        return form.format(known[nearest] if isinstance(known, Mapping) else nearest)
    return ""


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def full_disk() -> ResourceError:
    return ResourceError("The temporary folder is full. Free some space, or set TMPDIR to a larger disk.")


def says_no_memory(text: str) -> bool:
    return bool(_NO_MEMORY.search(text))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def lack_of_memory(error: BaseException) -> ResourceError | None:
    """The error to report if memory ran out, however a library or a handler has wrapped that."""
    for cause in _with_causes(error):
        if not isinstance(cause, CompileError) and (isinstance(cause, MemoryError) or says_no_memory(str(cause))):
            return ResourceError(f"The job ran out of memory: {first_line(cause)}")
    return None


def is_machine_fault(error: BaseException) -> bool:
    """Whether the machine lacks memory, room or descriptors, or its disk has failed."""
    failed = isinstance(error, OSError) and error.errno in _MACHINE_FAULTS
    return failed or is_full(error) or lack_of_memory(error) is not None


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} needs the {extra} extra, which is not installed; add it with: pip install 'neo-compile[{extra}]'"
    )


def caught(cause: Exception) -> CompileError:
    """The error to report, with a traceback for --debug."""
    error = as_compile_error(cause)
    error.details = error.details or "".join(traceback.format_exception(cause))
    return error


def as_compile_error(error: Exception) -> CompileError:
    if fault := lack_of_memory(error):
        fault.stage = error.stage if isinstance(error, CompileError) else None
        return fault
    if isinstance(error, CompileError):
        return error
    if is_full(error):
        return full_disk()
    if is_machine_fault(error):
        return CompileError(f"The system failed the job: {first_line(error)}")
    return CompileError(f"neo-compile has a fault ({type(error).__name__}: {first_line(error)}). --debug shows where.")


def first_line(error: BaseException, limit: int = 400) -> str:
    """A library's message, cut to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__
