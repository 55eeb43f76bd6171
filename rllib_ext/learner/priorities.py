"""Draws slots in proportion to their priorities."""

import numpy as np

# NumPy's cost is per call, so a wide and shallow tree beats a binary one.
_FAN_OUT, _MOST_ROOTS = 32, 2048


class PriorityTree:
    """A slot whose priority is 0 is never drawn, and does not count for the minimum."""

    def __init__(self, priorities: np.ndarray) -> None:
        self._sums = [_in_whole_groups(priorities.astype(np.float32))]
        self._minima = [self._sums[0]]
        while len(self._sums[-1]) > _MOST_ROOTS:
            sums, minima = _summary(
                *(level[-1].reshape(-1, _FAN_OUT) for level in (self._sums, self._minima))
            )
            self._sums.append(_in_whole_groups(sums))
            self._minima.append(_in_whole_groups(minima))

    @property
    def priorities(self) -> np.ndarray:
        return self._sums[0]

    def with_room_for(self, size: int) -> "PriorityTree":
        missing = size - len(self.priorities)
        return PriorityTree(np.pad(self.priorities, (0, missing))) if missing > 0 else self

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self._sums[0][slots] = priorities
        for depth in range(1, len(self._sums)):
            slots = slots // _FAN_OUT
            children = (level[depth - 1].reshape(-1, _FAN_OUT)[slots] for level in (self._sums, self._minima))
            self._sums[depth][slots], self._minima[depth][slots] = _summary(*children)

    def minimum(self) -> float:
        return float(_least_positive(self._minima[-1]))

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        ends = self._sums[-1].cumsum(dtype=np.float64)
        slots = ends.searchsorted(random.random(count) * ends[-1], side="right")
        # A new number for each level, since a remainder could round to beyond the last child.
        for level in reversed(self._sums[:-1]):
            ends = level.reshape(-1, _FAN_OUT)[slots].cumsum(axis=1, dtype=np.float64)
            slots = slots * _FAN_OUT + (ends > random.random((count, 1)) * ends[:, -1:]).argmax(axis=1)
        return slots


def _in_whole_groups(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, -len(values) % _FAN_OUT))


def _least_positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.inf).min(axis=-1)


def _summary(sums: np.ndarray, minima: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return sums.sum(axis=1, dtype=np.float64), _least_positive(minima)
