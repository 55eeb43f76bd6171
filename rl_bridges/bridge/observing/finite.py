"""Keeps NaN and infinity from networks and envs, since one such number spoils every weight."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.bridge.observing.places import SLOT, Flags, Place, all_places, places_in
from rl_bridges.nests import Keys, part_at
from rl_bridges.roles import Ignore, Rows
from rl_bridges.spaces.codec import Codec, plain_roles, root_of
from rl_bridges.spaces.errors import Mismatch, SpaceError, error_listing
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.ragged import Chosen, Packed, is_packed

LARGEST = float(np.finfo(np.float32).max)
"""Networks compute in float32, where anything larger is infinite."""
_ADVICE = {
    "obs": "Replace it in the env, or give a part that the network need not read the role Ignore(). "
    "With normalize=True, an infinite measurement becomes ±10.",
    "reward": "Replace it in the env.",
    "action": "The policy's weights or its inputs are too large. Lower the learning rate, or normalise.",
}


class FloatArray(NamedTuple):
    """Describes one array of floats in an encoded observation."""

    keys: Keys
    place: Place
    steps: tuple[str, ...]
    """It is its path in a raw observation, with a step for each list's slot."""
    is_ignored: bool = False
    used: Flags | None = None
    """It tells which rows the network reads, if the array lies in Rows."""

    @property
    def columns(self) -> np.ndarray:
        """Gives its columns of the flat layout, in the shape of the padded array."""
        return np.add.outer(self.place.starts, np.arange(self.place.node.size).reshape(self.place.node.shape))

    def values_in(self, encoded: Any, flat: bool) -> np.ndarray:
        return encoded[:, self.columns] if flat else part_at(encoded, self.keys)


def is_finite(values: Any) -> bool:
    """Takes arrays and numbers, nested in any way. What is no float counts as finite."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind != "f" or not values.size:
            return values.dtype.kind != "O" or is_packed(values) or is_finite(list(values.flat))
        if values.itemsize <= 4:
            return np.count_nonzero(np.isfinite(values)) == values.size
        low, high = float(np.minimum.reduce(values, None)), float(np.maximum.reduce(values, None))
        return low >= -LARGEST and high <= LARGEST
    if isinstance(values, dict):
        return all(map(is_finite, values.values()))
    if isinstance(values, list | tuple):
        return all(map(is_finite, values))
    return not isinstance(values, float | np.floating) or abs(float(values)) <= LARGEST


def require_finite(batch: Any, subject: str) -> None:
    """`subject` is "obs", "reward" or "action". The first axis or list of `batch` runs over its values."""
    if not is_finite(batch):
        raise _first_fault(batch, "", subject, has_rows=True)


def require_finite_observations(
    encoded: Any, codec: Codec, flat: bool, clipped: Collection[Keys], is_joined: bool
) -> None:
    """An infinity passes in the arrays at `clipped`, which a normaliser bounds.

    If masks have joined the observations, the raw ones lie one level down.
    """
    if is_finite(encoded):
        return
    for array in float_arrays(codec):
        values = array.values_in(encoded, flat)
        is_wrong = is_not_finite(values) & ~(np.isinf(values) & (array.keys in clipped))
        if is_wrong.any():
            raise _error(values, is_wrong, array.steps[is_joined:], "obs", has_rows=True)


def zero_unread(encoded: Any, codec: Codec, flat: bool, masks: Collection[Keys]) -> None:
    """Overwrites NaN and infinity where the roles say that no network looks. `masks` are read anyway."""
    if is_finite(encoded):
        return
    for array in float_arrays(codec):
        if array.keys in masks or not (array.is_ignored or array.used):
            continue
        values = array.values_in(encoded, flat)
        is_unread = is_not_finite(values)
        if array.used and not array.is_ignored:
            used = encoded[:, array.used.columns] if flat else part_at(encoded, array.used.keys)
            is_unread &= (used == 0).reshape(used.shape + (1,) * (values.ndim - used.ndim))
        values[is_unread] = 0
        if flat:
            encoded[:, array.columns] = values


def require_finite_packed(
    packed: Packed,
    arrays: Sequence[FloatArray],
    clipped: Collection[Keys],
    masks: Collection[Keys],
    is_joined: bool,
) -> None:
    """Does `zero_unread` and `require_finite_observations` for a packed batch."""
    for array in arrays:
        values, levels, _ = packed.find(array.keys)
        if values is None or is_finite(values):
            continue
        is_wrong = is_not_finite(values)
        if array.keys not in masks and (array.is_ignored or array.used):
            used = np.zeros(1) if array.is_ignored else packed.find(array.used.keys).values  # type: ignore[union-attr]
            values[is_wrong & (used == 0).reshape(used.shape + (1,) * (values.ndim - used.ndim))] = 0
        is_wrong = is_not_finite(values) & ~(np.isinf(values) & (array.keys in clipped))
        if is_wrong.any():
            row, *index = np.argwhere(is_wrong)[0].tolist()
            found = values[row, *index]
            for level in reversed(levels):
                row, index = (
                    level.owners[row],
                    [int(level.slots[row])] * (not isinstance(level, Chosen)) + index,
                )
            raise _error_at(found, index, array.steps[is_joined:], "obs")


def has_unread_parts(codec: Codec) -> bool:
    return any(isinstance(one, Ignore) or getattr(one, "used", None) for one in plain_roles(codec).values())


def float_arrays(codec: Codec) -> list[FloatArray]:
    places = places_in(root_of(codec))

    def lies_at(array: FloatArray, path: str) -> bool:
        return path in places and array.keys[: len(places[path].keys)] == places[path].keys

    arrays = []
    for place in all_places(root_of(codec)):
        if not (isinstance(node := place.node, ArrayNode) and node.dtype.kind == "f"):
            continue
        array = FloatArray(place.keys, place, place.steps)
        for path, role in plain_roles(codec).items():
            if isinstance(role, Ignore) and lies_at(array, path):
                array = array._replace(is_ignored=True)
            elif isinstance(role, Rows) and role.used and any(lies_at(array, one) for one in role.paths):
                array = array._replace(used=places[role.used].flags())
        arrays.append(array)
    return arrays


def is_not_finite(values: np.ndarray) -> np.ndarray:
    return np.asarray(~(np.abs(values, dtype=np.float64) <= LARGEST))


def _first_fault(values: Any, path: str, subject: str, has_rows: bool) -> SpaceError:
    if isinstance(values, dict | list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        parts = values.items() if isinstance(values, dict) else enumerate(values)
        key, part = next((key, part) for key, part in parts if not is_finite(part))
        is_row = has_rows and not isinstance(values, dict | tuple)
        return _first_fault(part, path if is_row else f"{path}[{key!r}]", subject, has_rows and not is_row)
    array = np.asarray(values)
    return _error(array, is_not_finite(array), (path,), subject, has_rows)


def _error(
    values: np.ndarray, is_wrong: np.ndarray, steps: tuple[str, ...], subject: str, has_rows: bool
) -> SpaceError:
    index = np.argwhere(is_wrong)[0].tolist()
    return _error_at(values[tuple(index)], index[has_rows:], steps, subject)


def _error_at(found: Any, index: list[int], steps: tuple[str, ...], subject: str) -> SpaceError:
    path = "".join(f"[{index.pop(0)}]" if step == SLOT else step for step in steps)
    mismatch = Mismatch(path, "a finite float32 number", f"{found}{f' at index {index}' if index else ''}")
    return error_listing([mismatch], subject, f". {_ADVICE[subject]}")
