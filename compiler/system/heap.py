"""Returns freed memory to the system. An exported Triton model carries a copy of this file."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """glibc keeps what was freed between the pieces that are still in use. Other C libraries lack the call."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
