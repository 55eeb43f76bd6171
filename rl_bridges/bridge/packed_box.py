"""Defines the space of packed values, as frameworks see it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.bridge.notes import note_on
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.ragged import is_packed


class PackedBox(spaces.Box):
    """Holds object arrays with the bytes of one value. It is a Box because RLlib takes no other leaf."""

    def __init__(self, columns: int = 1) -> None:
        super().__init__(-np.inf, np.inf, (columns,), np.float32)

    def contains(self, x: Any) -> bool:
        return is_packed(x) and x.shape == self.low.shape

    def sample(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """Gives the blank value, in which every list is empty."""
        return np.zeros(self.low.shape, object)

    def __eq__(self, other: object) -> bool:
        """RLlib gives agents with equal spaces the same module space, so their specs must agree too."""
        if not isinstance(other, PackedBox) or self.low.shape != other.low.shape:
            return False
        own, others = note_on(self), note_on(other)
        if not (hasattr(own, "codec") and hasattr(others, "codec")) or own.codec is others.codec:
            return True
        return own.rules == others.rules and not diff_but_key_order(own.codec.space, others.codec.space)

    def __repr__(self) -> str:
        return "PackedBox()"
