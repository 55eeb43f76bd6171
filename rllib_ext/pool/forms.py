"""A pool's observations and actions in the forms that RLlib's default modules take."""

from typing import Any

import numpy as np
from gymnasium import spaces

# An integer with more values than this is a quantity, and no choice among categories.
_MOST_CHOICES = 2**16


class ModuleInput:
    """RLlib's default encoders take floats only, and images with their channels last."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._converts = self._is_image = self._channels_first = False
        if not isinstance(space, spaces.Box) or np.issubdtype(space.dtype, np.floating):
            return
        self._converts = True
        self._is_image = len(space.shape) == 3 and space.dtype == np.uint8 and bool(np.all(space.high == 255))
        self._channels_first = self._is_image and space.shape[0] < min(space.shape[1:])
        low, high = self(np.stack([space.low, space.high]))
        self.space = spaces.Box(low, high, dtype=np.float32)

    def __call__(self, batch: Any) -> Any:
        if not self._converts:
            return batch
        if self._channels_first:
            # Several times quicker than copying a transposed view, whose inner loop is a few bytes long.
            batch = np.stack(list(batch.swapaxes(0, 1)), axis=-1)
        return np.divide(batch, 255, dtype=np.float32) if self._is_image else batch.astype(np.float32)


class ModuleActions:
    """RLlib has no distribution for a Box of integers. It gets a MultiDiscrete that counts from each low."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._low: np.ndarray | None = None
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer):
            choices = space.high.astype(np.float64) - space.low + 1
            if choices.max() <= _MOST_CHOICES:
                self.space, self._low = spaces.MultiDiscrete(choices.astype(np.int64).ravel()), space.low

    def __call__(self, batch: Any) -> Any:
        if self._low is None:
            return batch
        return self._low + np.reshape(batch, (len(batch), *self._low.shape))
