"""Puts nested values under keys that Tianshou can store.

A Batch takes neither tuples nor keys that are no strings, and a key such as `values` hides its method. At the
top, Q-learning policies take `mask` and `obs` for their own. So a tuple becomes a dict by position, and such
a key gains an underscore.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space, spaces
from tianshou.data import Batch

from rl_bridges import Codec
from rl_bridges.spaces.ragged import is_packed

# A Batch takes some of its methods from its own __dict__.
_RESERVED = frozenset([*dir(Batch), *dir(dict)])
_RESERVED_AT_THE_TOP = _RESERVED | {"mask", "obs"}


class StorableKeys:
    def __init__(self, space: Space, reserved: frozenset[str] = _RESERVED_AT_THE_TOP) -> None:
        self.is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self._build: Callable[[dict[Any, Any]], Any] = _in_order if isinstance(space, spaces.Tuple) else dict
        parts = dict(enumerate(space)) if isinstance(space, spaces.Tuple) else getattr(space, "spaces", {})
        self._fields: list[tuple[Any, str, StorableKeys]] = []
        taken = set(parts)
        for key, part in parts.items():
            name = str(key)
            while name in reserved or (name != key and name in taken):
                name += "_"
            taken.add(name)
            self._fields.append((key, name, StorableKeys(part, _RESERVED)))

    def space(self, original: Any) -> Space:
        if not self.is_nested:
            return original
        return spaces.Dict([(name, part.space(original[key])) for key, name, part in self._fields])

    def stored(self, value: Any) -> Any:
        if not self.is_nested or is_packed(value):
            return value
        return {name: part.stored(value[key]) for key, name, part in self._fields}

    def restored(self, value: Any) -> Any:
        """Restores the keys, also of a dict or a Batch whose keys were never changed."""
        if not (self.is_nested and isinstance(value, dict | Batch)):
            return value
        parts = {
            key: part.restored(value[name if name in value else key]) for key, name, part in self._fields
        }
        return self._build(parts)


def with_own_keys(obs: Any, codec: Codec) -> Any:
    """Gives encoded observations as their codec has them, without the mask and the agent beside them."""
    if isinstance(obs, dict | Batch) and {"obs"} < set(obs.keys()) <= {"agent_id", "mask", "obs"}:
        own_keys = getattr(codec.space, "spaces", ())
        # A Dict of just these keys, from PadObservation, is no such pair.
        obs = (
            obs
            if isinstance(own_keys, Mapping) and own_keys.keys() == set(obs.keys()) and _is_padded(obs, codec)
            else obs["obs"]
        )
    if not isinstance(obs, dict | Batch):
        return obs
    try:
        return _storable_keys(codec).restored(obs)
    except KeyError:  # the encoder says what is missing
        return obs


def _is_padded(obs: Any, codec: Codec) -> bool:
    if is_packed(inner := obs["obs"]):
        return False
    return (
        "obs_" not in inner if isinstance(inner, dict | Batch) else inner.shape[-1:] != codec.flat_space.shape
    )


@functools.lru_cache(maxsize=64)
def _storable_keys(codec: Codec) -> StorableKeys:
    return StorableKeys(codec.padded_space)


def _in_order(parts: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(parts.values())
