"""A buffer of recent requests, and the way from it to `--sample-inputs`."""
