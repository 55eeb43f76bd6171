"""Standardises the measured numbers in encoded observations by their running statistics."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.observing.measurements import Measurement, mapped
from rl_bridges.bridge.packed_box import PackedBox
from rl_bridges.nests import part_at, with_part
from rl_bridges.spaces.codec import Codec
from rl_bridges.spaces.errors import SpaceError, brief_list
from rl_bridges.spaces.packed_batches import read_packed, written
from rl_bridges.spaces.ragged import is_packed

CLIP = 10.0
_LEAST_VARIANCE = 1e-8
EXACT_IN_FLOAT32 = 2.0**24
_ENOUGH_SAMPLES = 1000
_FEWEST_FLOAT32_STEPS = 8


class Moments(NamedTuple):
    samples: Any
    """It is one count for all columns, or one for each once some have held an infinity or a NaN."""
    mean: np.ndarray
    squares: np.ndarray
    """It is the sum of squared distances from the mean."""

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        """Counts only the finite numbers, since any other would spoil the statistics for good."""
        finite = np.isfinite(rows)
        if finite.all():
            mean = rows.sum(0, dtype=np.float64) / max(len(rows), 1)
            return cls(len(rows), mean, np.square(rows - mean).sum(0))
        samples = finite.sum(0)
        mean = np.where(finite, rows, 0).sum(0, dtype=np.float64) / np.maximum(samples, 1)
        return cls(samples, mean, np.square(np.where(finite, rows - mean, 0)).sum(0))

    def merged(self, other: "Moments") -> "Moments":
        samples = self.samples + other.samples
        share, gap = other.samples / (samples + (samples == 0)), other.mean - self.mean
        return Moments(
            samples, self.mean + gap * share, self.squares + other.squares + gap**2 * (self.samples * share)
        )

    @property
    def variance(self) -> np.ndarray:
        """It is 1 where nothing has been seen."""
        unseen = self.samples == 0
        return (self.squares + unseen) / (self.samples + unseen)


Statistics = list[Moments]
"""It has one entry for each measurement."""


def merged_statistics(first: Sequence[Any], *others: Sequence[Any]) -> Statistics:
    """Merges statistics, which may also be the plain lists of a stored state."""
    total = [Moments(*moments) for moments in first]
    for other in others:
        total = [own.merged(Moments(*more)) for own, more in zip(total, other, strict=True)]
    return total


class Normalizer:
    """Standardises Boxes, and leaves images, masks, one-hots, links, indices, tokens and padding alone.

    All slots of a list or of Rows share their statistics, so an item's value does not depend on its position.
    """

    def __init__(self, measurements: list[Measurement], flat: bool) -> None:
        self.measurements, self._flat = measurements, flat
        boxes = enumerate(one.box for one in measurements if flat)
        self._rounded = {index for index, box in boxes if not np.can_cast(box.dtype, np.float32)}
        self.shared = self.no_statistics()
        """It is what was last adopted from elsewhere."""
        self.own = self.no_statistics()
        """It is what has been seen here since."""

    def no_statistics(self) -> Statistics:
        return [Moments.of(np.zeros((0, measurement.box.size))) for measurement in self.measurements]

    def output_space(self, space: Space) -> Space:
        for measurement in () if self._flat or isinstance(space, PackedBox) else self.measurements:
            box = spaces.Box(-CLIP, CLIP, part_at(space, measurement.keys).shape, np.float32)
            space = with_part(space, measurement.keys, box)
        return space

    def __call__(self, batch: Any, update: bool = True) -> Any:
        """Gives a standardised copy of a batch of encoded observations."""

        def standardised(index: int, rows: np.ndarray) -> np.ndarray:
            if update:
                self.own[index] = self.own[index].merged(Moments.of(rows))
            moments = self.shared[index].merged(self.own[index])
            if update and index in self._rounded:
                _require_visible_changes(self.measurements[index], moments)
            return ((rows - moments.mean) / np.sqrt(moments.variance + _LEAST_VARIANCE)).clip(-CLIP, CLIP)

        return mapped(batch, self._flat, self.measurements, standardised)

    def of_encoded(self, encoded: Any, codec: Codec, update: bool) -> Any:
        """Does the same in any layout. `codec` reads all that the batch holds, a critic's state too."""
        if not is_packed(encoded):
            return self(encoded, update)
        return written(codec, self(read_packed(codec, encoded, to_change=True), update))

    def scales(self) -> Iterator[tuple[Measurement, np.ndarray, np.ndarray]]:
        """Gives each measurement, with the mean and the deviation that now standardise it."""
        for measurement, moments in zip(
            self.measurements, merged_statistics(self.shared, self.own), strict=True
        ):
            yield measurement, moments.mean, np.sqrt(moments.variance + _LEAST_VARIANCE)

    def adopt(self, statistics: Statistics) -> None:
        expected, found = ([np.shape(m.mean) for m in one] for one in (self.own, statistics))
        if expected != found:
            raise ValueError(
                f"These statistics belong to another space: expected sizes {brief_list(expected)}, found "
                f"{brief_list(found)}."
            )
        self.shared, self.own = statistics, self.no_statistics()

    def get_state(self) -> dict[str, Any]:
        return {"shared": [list(m) for m in self.shared], "own": [list(m) for m in self.own]}

    def set_state(self, state: dict[str, Any]) -> None:
        self.adopt(merged_statistics(state["shared"], state["own"]))


def _require_visible_changes(measurement: Measurement, moments: Moments) -> None:
    """Standardising would magnify a timestamp's last digits, which the flat layout has rounded away."""
    sizes = np.abs(moments.mean)
    if sizes.max(initial=0) < EXACT_IN_FLOAT32:
        return
    is_lost = np.sqrt(moments.variance) < _FEWEST_FLOAT32_STEPS * sizes / EXACT_IN_FLOAT32
    if (is_lost := is_lost & (sizes >= EXACT_IN_FLOAT32) & (moments.samples >= _ENOUGH_SAMPLES)).any():
        raise SpaceError(
            f"obs{''.join(f'[{key!r}]' for key in measurement.keys)} stays so near "
            f"{moments.mean[is_lost][0]:.9g} that the flat layout rounds its changes away before they are "
            'normalised. Pass layout="padded", or give the Box bounds close around its values.'
        )
