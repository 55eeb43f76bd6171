"""Gives a list or an array another number of rows."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces


def resized(space: Any, shape: tuple[int, ...]) -> Space:
    """Resizes a list, or an array whose rows are alike."""
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(np.resize(space.nvec, shape), start=np.resize(space.start, shape))
    if isinstance(space, spaces.Box):
        return spaces.Box(np.resize(space.low, shape), np.resize(space.high, shape), dtype=space.dtype)  # type: ignore[arg-type]
    space = copy.copy(space)
    if hasattr(space, "max_len"):
        space.max_len = shape[0]
    return space
