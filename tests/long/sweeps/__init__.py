"""Sweeps over a framework's operators. Run one as `PYTHONPATH=tests/helpers:tests/long python -m sweeps.NAME [PATTERN ...]`."""
