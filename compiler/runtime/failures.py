"""The runtime's one exception, and the status that it carries."""

from __future__ import annotations

import ctypes
import enum
import errno
import re


class Status(enum.IntEnum):
    """The cause of a failure, as `NeoGetLastStatus` in dlr.h gives it."""

    BAD_CALL = 1
    BAD_INPUT = 2
    BAD_ARTIFACT = 3
    NO_RESOURCES = 4
    SYSTEM_FAILURE = 5


# The runtime in an artifact of format 1 gives only a message.
_FORMAT_1_MESSAGES = {
    Status.NO_RESOURCES: r"^Out of memory|_LIMIT_MB\)\.$|allocate memory\.$|open files\.$|to map segment|\(error 2\)",
    Status.BAD_INPUT: r"^(Input .* has shape|The input|An index is out|An integer is div|The source model refuses)",
    Status.BAD_ARTIFACT: r"^There is no compiled|^(?!Cannot ).*(truncated|damaged|builds|empty|came with|compiled for)",
}


class ModelError(RuntimeError):
    """The artifact cannot be loaded, or cannot run on these inputs. `status` says why."""

    def __init__(self, message: str, status: Status = Status.SYSTEM_FAILURE) -> None:
        super().__init__(message)
        self.status = status


class UnfitCellError(ModelError):
    """A table's cell that the model cannot take. `row` counts from 0."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"Row {row + 1}: {problem}.", Status.BAD_INPUT)
        self.row = row
        self.problem = problem


def bad_artifact(message: str) -> ModelError:
    return ModelError(message, Status.BAD_ARTIFACT)


def unfit_input(message: str) -> ModelError:
    return ModelError(message, Status.BAD_INPUT)


def last_error(library: ctypes.CDLL) -> ModelError:
    message = library.DLRGetLastError().decode()
    if hasattr(library, "NeoGetLastStatus"):
        return ModelError(message, Status(library.NeoGetLastStatus()))
    found = (status for status, pattern in _FORMAT_1_MESSAGES.items() if re.search(pattern, message))
    return ModelError(message, next(found, Status.SYSTEM_FAILURE))


def status_of(error: BaseException) -> Status:
    """Classifies a failure to read an artifact. A full disk says nothing against the artifact; a missing file does."""
    code = getattr(error, "errno", None)
    if code in (errno.ENOMEM, errno.ENOBUFS, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT):
        return Status.NO_RESOURCES
    return Status.BAD_ARTIFACT if code in (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR) else Status.SYSTEM_FAILURE
