"""Repeats on the device the check that was made when compiling. The C runtime does the work."""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
import sys
from pathlib import Path

from compiler.runtime.failures import ModelError, last_error
from compiler.runtime.files import check_machine, read_metadata, runtime_file
from compiler.runtime.library import load_library


def self_test(folder: Path) -> bool:
    metadata = read_metadata(folder)
    check_machine(metadata["Requirements"])
    library = load_library(folder / runtime_file(platform.system()), metadata["Digests"])
    say = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda line: print(line.decode()))
    passed = ctypes.c_bool()
    if library.NeoSelfTest(os.fsencode(folder), say, ctypes.byref(passed)):
        raise last_error(library)
    return passed.value


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the artifact in this file's folder.")
    parser.add_argument("--self-test", action="store_true", required=True, help="replay the compile-time check")
    parser.parse_args()
    try:
        return 0 if self_test(Path(__file__).resolve().parent) else 4
    except (ModelError, OSError) as error:
        print(error, file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
