"""Linux's Landlock, with which a process gives up every file but those that it lists. It needs no privileges."""

from __future__ import annotations

import ctypes
import enum
import os
import stat
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = 1
_PATH_BENEATH = 1
_SCOPE_SIGNAL = 2
_OLDEST_VERSION = 2  # the first forbids every rename between folders, which the linker needs
_TRUNCATE_VERSION = 3
_SCOPE_VERSION = 6
_MAX_HELD_OPEN = 256

_libc = ctypes.CDLL(None, use_errno=True)


class Rights(enum.IntFlag):
    """The kernel's rights, in its order. Those on a folder hold for everything beneath it."""

    EXECUTE = enum.auto()
    WRITE_FILE = enum.auto()
    READ_FILE = enum.auto()
    READ_DIR = enum.auto()
    REMOVE_DIR = enum.auto()
    REMOVE_FILE = enum.auto()
    MAKE_CHAR = enum.auto()
    MAKE_DIR = enum.auto()
    MAKE_REG = enum.auto()
    MAKE_SOCK = enum.auto()
    MAKE_FIFO = enum.auto()
    MAKE_BLOCK = enum.auto()
    MAKE_SYM = enum.auto()
    REFER = enum.auto()  # to move or link a file into another folder
    TRUNCATE = enum.auto()


ALL_RIGHTS = ~Rights(0)
_FILE_RIGHTS = Rights.EXECUTE | Rights.WRITE_FILE | Rights.READ_FILE | Rights.TRUNCATE


@dataclass(frozen=True)
class Rule:
    path: Path  # a link stands for what it points to
    rights: Rights


def as_longs(*arguments: int | bytes | None) -> list[object]:
    return [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]


def _call(number: int, *arguments: int | bytes | None) -> int:
    result = int(_libc.syscall(*as_longs(number, *arguments)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Landlock: {os.strerror(code)}")
    return result


def version() -> int:
    """The version of the kernel's interface, or 0 where there is none that we can use."""
    try:
        found = _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0
    return found if found >= _OLDEST_VERSION else 0


def _add(ruleset: int, path: Path, rights: Rights) -> int | None:
    """Returns the open path, or None where it is missing, or is of a kind that takes no rule, such as a pipe."""
    try:
        descriptor = os.open(path, os.O_PATH)
    except (OSError, ValueError):
        return None
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _FILE_RIGHTS
    try:
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def restrict(rules: Iterable[Rule]) -> bool:
    """Binds this thread, and all that it starts, to `rules`. Returns False where the kernel cannot.

    Processes outside can then not be traced, nor their memory or environment read, nor in newer kernels be signalled.
    """
    kernel = version()
    if not kernel:
        return False
    handled = ALL_RIGHTS if kernel >= _TRUNCATE_VERSION else ALL_RIGHTS & ~Rights.TRUNCATE
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNAL if kernel >= _SCOPE_VERSION else 0)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    for number, rule in enumerate(rules):
        descriptor = _add(ruleset, rule.path, rule.rights & handled)
        # A rule belongs to an inode, and /proc and some network file systems make a new one for a path not in use.
        if descriptor is not None and number >= _MAX_HELD_OPEN:
            os.close(descriptor)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True
