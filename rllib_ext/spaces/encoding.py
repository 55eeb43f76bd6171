"""Checkpoints of format 1 look for these two classes here."""

from rl_bridges.bridge.encoding import Encoding, FlatBox

__all__ = ["Encoding", "FlatBox"]
