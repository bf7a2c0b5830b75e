"""Streams tables through an artifact. `run.py` has the steps on one page."""

import sys

from compiler.errors import missing_extra

try:
    import pyarrow
except ImportError:
    raise missing_extra("predict", "predict") from None


class _NoPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


# pyarrow looks for pandas once, on its first array. Finding it would double a worker's start-up time.
sys.meta_path.insert(0, _finder := _NoPandas())
try:
    pyarrow.array([0])
finally:
    sys.meta_path.remove(_finder)
