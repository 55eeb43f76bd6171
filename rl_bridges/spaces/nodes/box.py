"""Defines Box, and RLlib's Simplex."""

from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rl_bridges.spaces.errors import Mismatch, brief
from rl_bridges.spaces.nodes.array import ArrayNode, hides_numbers
from rl_bridges.spaces.nodes.base import Column, Refused, Shape

_dtype_of = attrgetter("dtype")
_CHANNEL_COUNTS = range(1, 17)
_SMALLEST_FLOAT_IMAGE = 16


class BoxNode(ArrayNode):
    origin: np.ndarray | None = None
    """If it is set, both layouts hold each value's distance from it."""

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"bounds": (self.space.low, self.space.high)}

    def holds(self, values: Column) -> bool:
        space = self.space
        uniform = set(map(type, values)) == {np.ndarray} and set(map(_dtype_of, values)) == {self.dtype}
        if not uniform or type(space).contains is not Box.contains:
            return super().holds(values)
        array = np.array(values)
        if array.shape[1:] != self.shape:
            return False
        return np.count_nonzero((array >= space.low) & (array <= space.high)) == array.size

    def holds_one(self, value: Any) -> bool:
        # Gymnasium casts too, but warns each time.
        if not isinstance(value, np.ndarray) and not hides_numbers(value):
            with np.errstate(all="ignore"):
                value = np.asarray(value, self.dtype)
        return super().holds_one(value)

    def out_of_range(self, array: np.ndarray, mode: str) -> tuple[np.ndarray, Any, Any] | None:
        low, high = self.space.low, self.space.high
        is_enforced = mode == "holds" or (self.origin is not None and self.dtype.kind == "u")
        return (~np.asarray((array >= low) & (array <= high)), low, high) if is_enforced else None

    def pad(self, values: Column) -> np.ndarray:
        array = self.column(values)
        if self.origin is None:
            return array
        if self.dtype.kind == "u" and (array < self.origin).any():  # the distance would wrap around
            raise Refused
        return array - self.origin

    def unpad(self, padded: Any) -> Any:
        return self._from_origin(super().unpad(padded))

    def unflatten(self, row: np.ndarray) -> Any:
        return self._from_origin(super().unflatten(row))

    def _from_origin(self, array: np.ndarray) -> np.ndarray:
        return array if self.origin is None else np.asarray(array + self.origin)

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Box:
        low, high = self.space.low, self.space.high
        if self.origin is not None:
            low, high = low - self.origin, high - self.origin
        if holds_filler:
            zero = self.dtype.type(0)
            low, high = np.minimum(low, zero), np.maximum(high, zero)
        shape = lead + self.shape
        low, high = (np.array(np.broadcast_to(end, shape)) for end in (low, high))
        return Box(low, high, shape, self.dtype.type)

    @property
    def is_image(self) -> bool:
        return self.image_channel_axis() is not None

    def image_channel_axis(self) -> int | None:
        """Gives an image's `channel_axis`, and None for any other array.

        An image is a uint8 Box of rank 3, or any Box of rank 3 (uint8: also 2) with sides of 16 or more.
        """
        is_bytes = self.dtype == np.uint8
        if len(self.shape) == 2 and is_bytes and min(self.shape) >= _SMALLEST_FLOAT_IMAGE:
            return 0
        if len(self.shape) != 3 or 0 in self.shape:
            return None
        axis = channel_axis(self.shape)
        sides = self.shape[1:] if axis == -3 else self.shape[:2]
        large = min(sides) >= _SMALLEST_FLOAT_IMAGE and self.shape[axis] in _CHANNEL_COUNTS
        return axis if is_bytes or large else None


def channel_axis(shape: Shape) -> int:
    """Reads an array of rank 2 or 3 as an image, and gives -3 or -1, or 0 if it has no channels."""
    if len(shape) == 2:
        return 0
    return -3 if shape[0] < shape[2] and shape[0] <= shape[1] else -1


class SimplexNode(ArrayNode):
    def traits(self) -> dict[str, Any]:
        return super().traits() | {"concentration": np.asarray(self.space.concentration).tolist()}

    def holds_one(self, value: Any) -> bool:
        # RLlib checks only the sum, and so lets negative shares through.
        return super().holds_one(value) and bool((value >= 0).all())

    def _explain(self, value: Any, path: str, mode: str) -> Mismatch:
        if mode == "holds" and isinstance(value, np.ndarray) and value.shape == self.shape:
            return Mismatch(path, "shares of at least 0 that sum to 1", brief(value))
        return super()._explain(value, path, mode)

    def padded_space(self, lead: Shape, holds_filler: bool | None) -> Box:
        return Box(0, 1, lead + self.shape, self.dtype.type)
