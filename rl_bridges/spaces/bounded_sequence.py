"""Defines a Gymnasium Sequence that knows its bound."""

from typing import Any

from gymnasium import Space
from gymnasium.spaces import Sequence
from gymnasium.vector.utils import create_empty_array

from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.check import contains
from rl_bridges.spaces.errors import brief


class BoundedSequence(Sequence):
    """Holds up to `max_len` items of `feature_space`. A codec needs no `max_len` entry for it.

    With `stack`, a value is the items stacked into arrays, as in Gymnasium, and otherwise a tuple of them.

    >>> from gymnasium.spaces import Discrete
    >>> space = BoundedSequence(Discrete(3), max_len=2)
    >>> (0, 2) in space, (0, 1, 2) in space
    (True, False)
    """

    def __init__(self, feature_space: Space, max_len: int, stack: bool = False) -> None:
        if not isinstance(feature_space, Space):
            raise TypeError(f"feature_space must be a gymnasium.Space, found {brief(feature_space)}")
        self.max_len = checked_length(max_len, "max_len")
        super().__init__(feature_space, stack=stack)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        """Draws a value. Its length is uniform unless the first item of `mask` or `probability` sets it."""
        if mask is not None and probability is not None:
            raise ValueError("Pass either mask or probability, not both")
        lengths, item_option = mask or probability or (None, None)
        if lengths is None:
            length = self.np_random.integers(self.max_len + 1)
        else:
            length = self.np_random.choice(lengths) if getattr(lengths, "ndim", 0) else lengths
        if not 0 <= length <= self.max_len:
            raise ValueError(f"Cannot sample {length} items: max_len is {self.max_len}")
        if length == 0 and self.stack:  # Gymnasium cannot stack nothing
            return create_empty_array(self.feature_space, 0)
        return super().sample(
            **{"mask" if probability is None else "probability": (int(length), item_option)}
        )

    def contains(self, x: Any) -> bool:
        return contains(self, x)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, BoundedSequence) and self.max_len == other.max_len and super().__eq__(other)

    def __repr__(self) -> str:
        return f"BoundedSequence({self.feature_space}, max_len={self.max_len}, stack={self.stack})"
