"""The limit on a model's size, which holds wherever its bytes are copied, downloaded or unpacked."""

MAX_UNPACKED_BYTES = 8 << 30
