"""What the worker is denied: credentials, the network, other processes and other files. None needs privileges."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from compiler.isolation import landlock

_KEPT = re.compile(
    r"PATH|HOME|LANG|LANGUAGE|TZ|LD_LIBRARY_PATH|LD_PRELOAD|XDG_CACHE_HOME|CUDA_VISIBLE_DEVICES|KERAS_BACKEND"
    r"|TF_CPP_\w+|TF_ENABLE_ONEDNN_OPTS|TF_USE_LEGACY_KERAS|PYTHON[A-Z]+|WINE[A-Z]+"
    r"|(LC|NEO|TVM|ZIG|QEMU|OCL|POCL|OMP|MKL|OPENBLAS|MALLOC)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH")

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_SECCOMP_MODE_FILTER = 2
# By machine: its audit number, and the numbers of socket and connect.
_CALLS = {"x86_64": (0xC000003E, 41, 42), "aarch64": (0xC00000B7, 198, 203)}
_IO_URING_SETUP = 425
_X32_CALLS = 0x40000000
_AF_UNIX = 1
_CAPABILITIES_VERSION = 0x20080522
_FILE_CAPABILITIES = 0b11111  # CAP_CHOWN to CAP_FSETID, which let root open any user's files

# Classic BPF: its operations, the offsets of what seccomp gives it, and its two answers.
_LOAD, _IS_EQUAL, _IS_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_CALL_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_DENY, _ALLOW = 0x50000 | errno.EACCES, 0x7FFF0000
_STEP_FORMAT = struct.Struct("HBBI")

_libc = ctypes.CDLL(None)


class _Step(NamedTuple):
    operation: int
    operand: int
    if_true: str = ""  # the label to jump to; by default, the next step
    if_false: str = ""


def without_credentials(environment: Mapping[str, str]) -> dict[str, str]:
    """An allow-list, since a secret can have any name."""
    return {name: value for name, value in environment.items() if _KEPT.fullmatch(name) and not _SECRET.search(name)}


def prctl(option: int, value: int, data: bytes | None = None) -> bool:
    """Returns whether the call succeeded. Only Linux has it."""
    return sys.platform == "linux" and _libc.prctl(*landlock.as_longs(option, value, data, 0, 0)) == 0


def _assemble(program: list[_Step | str]) -> bytes:
    """A string in `program` labels the step after it."""
    steps: list[_Step] = []
    labels = {}
    for item in program:
        if isinstance(item, str):
            labels[item] = len(steps)
        else:
            steps.append(item)
    code = b""
    for number, step in enumerate(steps):
        jumps = [labels[label] - number - 1 if label else 0 for label in (step.if_true, step.if_false)]
        code += _STEP_FORMAT.pack(step.operation, *jumps, step.operand)
    return code


def _deny_network(local_sockets: bool, other_architectures: bool) -> bool:
    """A seccomp filter, which unlike a network namespace is also allowed inside a container."""
    machine = os.uname().machine
    if machine not in _CALLS:
        return False
    audit, socket, connect = _CALLS[machine]
    code = _assemble(
        [
            _Step(_LOAD, _ARCHITECTURE),
            _Step(_IS_EQUAL, audit, if_false="allow" if other_architectures else "deny"),
            _Step(_LOAD, _CALL_NUMBER),
            _Step(_IS_AT_LEAST, _X32_CALLS, if_true="deny"),
            _Step(_IS_EQUAL, _IO_URING_SETUP, if_true="deny"),  # a ring can open sockets too
            _Step(_IS_EQUAL, connect, if_true="allow" if local_sockets else "deny"),
            _Step(_IS_EQUAL, socket, if_false="allow"),
            _Step(_LOAD, _FIRST_ARGUMENT),
            _Step(_IS_EQUAL, _AF_UNIX, if_true="allow"),
            "deny",
            _Step(_RETURN, _DENY),
            "allow",
            _Step(_RETURN, _ALLOW),
        ]
    )
    program = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // _STEP_FORMAT.size, ctypes.addressof(program))
    return prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header)


def _drop_capabilities() -> None:
    """With the others, root could step round the filter and Landlock."""
    header = struct.pack("Ii", _CAPABILITIES_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    if _libc.capget(header, sets) == 0:
        _libc.capset(header, (ctypes.c_uint32 * 6)(*(bits & _FILE_CAPABILITIES for bits in sets[:3])))


def confine(files: Iterable[landlock.Rule], gpu: bool, wine: bool) -> list[str]:
    """Binds this process and all that it starts. Returns words for what the kernel would not deny it."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _drop_capabilities()
    denied = {
        # GPU drivers and wine talk to their servers through Unix sockets, and wine also runs 32-bit code.
        "use the network": _deny_network(local_sockets=gpu or wine, other_architectures=wine),
        "read and write your files, and read other processes' environments": landlock.restrict(files),
    }
    return [what for what, done in denied.items() if not done]
