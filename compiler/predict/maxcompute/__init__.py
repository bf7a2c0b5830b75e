"""MaxCompute's tables, through PyODPS and version 1 of the storage API."""

from importlib.util import find_spec

from compiler.errors import missing_extra

if not find_spec("odps"):
    raise missing_extra("An odps:// table", "maxcompute")
