"""Sweeps of a framework's operators through our loader. Each has a `make` target."""
