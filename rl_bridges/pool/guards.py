"""Checks ids and actions, since EnvPool's C++ crashes on bad ones or misreads them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.spaces.errors import brief, brief_list, brief_space
from rl_bridges.spaces.nodes.array import hides_numbers


class IdGuard:
    def __init__(self, num_envs: int) -> None:
        self._known = frozenset(range(num_envs))

    def __call__(self, ids: Any) -> np.ndarray:
        """Returns `ids` as a fresh 1-D array of distinct envs of the pool."""
        array = np.array(ids, ndmin=1)
        if array.dtype.kind not in "iu" or array.ndim != 1 or not array.size:
            raise _not_ids(array)
        if len(self._known.intersection(array.tolist())) != len(array):
            raise self._unknown_or_repeated(array)
        return array.astype(np.intp, copy=False)

    def _unknown_or_repeated(self, ids: np.ndarray) -> ValueError:
        unknown = sorted(set(ids.tolist()) - self._known)
        if unknown:
            return ValueError(f"env ids: expected 0 to {len(self._known) - 1}, found {brief_list(unknown)}")
        values, counts = np.unique(ids, return_counts=True)
        return ValueError(
            f"env ids: expected each at most once, found {brief_list(values[counts > 1].tolist())} repeated"
        )


def _not_ids(ids: np.ndarray) -> Exception:
    if not ids.size:
        return ValueError("env ids: expected at least one, found none")
    if ids.dtype.kind == "b":
        return TypeError("env ids: expected integers, found a bool mask. Pass np.flatnonzero(mask).")
    if ids.ndim != 1:
        return ValueError(f"env ids: expected a flat list, found shape {ids.shape}")
    return TypeError(f"env ids: expected integers, found {ids.dtype}")


class ActionGuard:
    """Continuous actions may leave their bounds. Discrete ones may not: the C++ uses them as indices."""

    def __init__(self, space: spaces.Space, dtype: np.dtype, raw_shape: tuple[int, ...]) -> None:
        self._dtype = dtype
        self._raw_shape = tuple(size for size in raw_shape if size != -1)
        self._low: Any
        self._high: Any
        if isinstance(space, spaces.Discrete):
            self._low, self._high = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.Box):
            self._low, self._high = space.low, space.high
        else:
            raise ValueError(
                f"Only pools with Discrete or Box actions are supported, found {brief_space(space)}."
            )
        self._shape = tuple(space.shape or ())
        self._continuous = np.issubdtype(space.dtype, np.floating)
        self._largest = np.finfo(dtype).max if self._continuous else None
        self._counts_from_zero = isinstance(space, spaces.Discrete) and self._low == 0

    def __call__(self, actions: Any, count: int) -> np.ndarray:
        """Returns `actions` for `count` envs as a fresh array in the form that the C++ reads."""
        if type(actions) is not np.ndarray:
            actions = _as_array(actions)
        if actions.shape != (count, *self._shape):
            raise ValueError(
                f"actions: expected shape {(count, *self._shape)} for {count} envs, found {actions.shape}"
            )
        # One reduction settles the usual case. Read as unsigned, a negative action is a huge one.
        if not (
            self._counts_from_zero
            and actions.dtype == np.int64
            and np.maximum.reduce(actions.view(np.uint64)) <= self._high
        ):
            self._check_values(actions)
        actions = actions.astype(self._dtype, order="C")
        return actions if self._shape == self._raw_shape else actions.reshape(count, *self._raw_shape)

    def placeholder(self, count: int) -> np.ndarray:
        """Makes actions for envs that will discard them."""
        return np.zeros((count, *self._raw_shape), self._dtype)

    def _check_values(self, actions: np.ndarray) -> None:
        if actions.dtype.kind not in "biuf":
            raise TypeError(f"actions: expected numbers, found dtype {actions.dtype}")
        if self._continuous:
            good = np.abs(actions) <= self._largest
        else:
            good = (actions >= self._low) & (actions <= self._high)
            if actions.dtype.kind == "f":
                good &= actions == np.floor(actions)
        if np.count_nonzero(good) != good.size:
            raise self._bad_value(actions, tuple(np.argwhere(~good)[0].tolist()))

    def _bad_value(self, actions: np.ndarray, index: tuple[int, ...]) -> ValueError:
        if self._continuous:
            expected = f"a finite {self._dtype}"
        else:
            low, high = (np.broadcast_to(bound, actions.shape)[index] for bound in (self._low, self._high))
            expected = f"a whole number from {low} to {high}"
        return ValueError(f"actions{list(index)}: expected {expected}, found {actions[index]}")


def _as_array(actions: Any) -> np.ndarray:
    if hides_numbers(actions):
        raise ValueError("actions: expected a number in every place, found a masked array")
    if hasattr(actions, "detach"):
        actions = actions.detach().cpu().numpy()
    try:
        return np.asarray(actions)
    except ValueError as error:
        raise ValueError(f"actions: expected rows of one shape, found {brief(actions)}") from error
