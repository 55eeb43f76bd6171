"""Converts a lone Box of integers to floats, for networks that take nothing else."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.nodes.base import Column


class Frames:
    """Casts to float32. An image is also divided by 255, and gets its channels last."""

    def __init__(self, raw_space: spaces.Box) -> None:
        self.raw_space = raw_space
        shape = raw_space.shape
        self.is_image = (
            len(shape) == 3 and raw_space.dtype == np.uint8 and bool(np.all(raw_space.high == 255))
        )
        self.channels_first = self.is_image and shape[0] < min(shape[1:])

    @classmethod
    def for_space(cls, space: Space) -> "Frames | None":
        is_integers = isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating)
        return cls(space) if is_integers else None  # type: ignore[arg-type]

    @cached_property
    def space(self) -> Space:
        low, high = self(np.stack([self.raw_space.low, self.raw_space.high]))
        return spaces.Box(low, high, dtype=np.float32)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        batch = self.with_channels_last(batch)
        return np.divide(batch, 255, dtype=np.float32) if self.is_image else batch.astype(np.float32)

    def with_channels_last(self, batch: np.ndarray) -> np.ndarray:
        # This is several times quicker than copying a transposed view, whose inner loop is a few bytes long.
        return np.stack(list(batch.swapaxes(0, 1)), axis=-1) if self.channels_first else batch

    def checked(self, values: Column) -> Column:
        """Converts values of unknown origin. Images that the caller has converted already pass."""
        if self.is_image and all(map(self._is_converted, values)):
            return values
        return self(self._raw_codec.pad_batch(values))

    def _is_converted(self, value: Any) -> bool:
        image = np.asarray(value)
        return image.dtype.kind == "f" and image.shape == self.space.shape and bool(image.max() <= 1)

    @cached_property
    def _raw_codec(self) -> Codec:
        return Codec(self.raw_space)
