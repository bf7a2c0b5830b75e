"""Runs a TorchScript graph as Python, so that `torch.export` can follow it with the inputs' sizes left free.

TorchScript's own interpreter turns every size into a plain number. This one also stands in for the kinds of tensor
that no exporter takes: packed sequences, nested tensors and packed weights.
"""

from compiler.loaders.pytorch.replay.interpreter import needs_replay, replayed

__all__ = ["needs_replay", "replayed"]
