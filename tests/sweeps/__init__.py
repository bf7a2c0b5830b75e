"""Sweeps over a framework's operators. Run one as `PYTHONPATH=tests python -m sweeps.NAME [PATTERN ...]`."""
