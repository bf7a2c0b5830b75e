"""What the command line shows in its help. This module imports nothing, to keep that quick."""

DOWNLOAD_DIR = "/compiler"
PRECISIONS = ("float32", "bfloat16", "int8")
DEFAULT_MAX_ERROR = 0.1  # against float32, where the precision is reduced
DEFAULT_TIMEOUT = 900.0  # seconds, as Neo advises
