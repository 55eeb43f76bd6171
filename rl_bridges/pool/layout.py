"""Corrects the bounds of a task's spaces, and reads the flat list of arrays that its C++ returns."""

import warnings
from collections.abc import Callable, Mapping
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

State = list[np.ndarray]
Reader = Callable[[State], Any]


class Step(NamedTuple):
    """Holds one row per env. `obs` is an array or a dict of them, and `info` is a dict of arrays."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, Any]


class Layout:
    def __init__(self, spec: Any) -> None:
        with warnings.catch_warnings():
            # EnvPool gives float64 bounds for float32 values.
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.observation_space = honest_space(_observation_space(spec))
            self.action_space = honest_space(spec.action_space)
        arrays = spec.state_array_spec
        position = {key: index for index, key in enumerate(arrays)}
        self.env_id, self.done = position["info:env_id"], position["done"]
        self._reward, self._truncated = position["reward"], position["trunc"]
        self._elapsed = position["elapsed_step"]

        obs_keys = {_path(key): key for key in arrays if key.startswith("obs")}
        obs_readers = {}
        for path, key in obs_keys.items():
            leaf: Any = self.observation_space
            for name in path if len(obs_keys) > 1 else ():
                leaf = leaf[name]
            obs_readers[path] = _leaf_reader(position[key], arrays[key], leaf)
        self.read_obs = _dict_reader(obs_readers) if len(obs_keys) > 1 else obs_readers.popitem()[1]

        # With one player, players.env_id only repeats env_id.
        info_keys = [key for key in arrays if key.startswith("info:") and key != "info:players.env_id"]
        info_readers: dict[tuple[str, ...], Reader] = {_path(k): itemgetter(position[k]) for k in info_keys}
        info_readers["elapsed_step",] = itemgetter(self._elapsed)
        self.read_info = _dict_reader(info_readers)

    def truncate_at(self, state: State, limit: int) -> np.ndarray:
        """Ends the running episodes that have had `limit` steps, and returns which those are."""
        overdue = (state[self._elapsed] >= limit) > state[self.done]
        if overdue.any():
            state[self.done] = state[self.done] | overdue
            state[self._truncated] = state[self._truncated] | overdue
        return overdue

    def read(self, state: State) -> Step:
        truncated = state[self._truncated]
        terminated = state[self.done] > truncated
        return Step(self.read_obs(state), state[self._reward], terminated, truncated, self.read_info(state))


def _observation_space(spec: Any) -> spaces.Space:
    try:
        return spec.observation_space
    except TypeError:
        # On NumPy 1, EnvPool fails at a lone float whose bound is a float limit, and takes an infinite one.
        arrays, limit = spec.state_array_spec, np.finfo(np.float32).max
        for array in arrays.values():
            if np.dtype(array.dtype).kind == "f" and np.ndim(array.minimum) == np.ndim(array.maximum) == 0:
                array.minimum = -np.inf if array.minimum <= -limit else array.minimum
                array.maximum = np.inf if array.maximum >= limit else array.maximum
        return type(spec).observation_space.fget(SimpleNamespace(state_array_spec=arrays))


def honest_space(space: spaces.Space) -> spaces.Space:
    """EnvPool writes "no bound" as C++'s float limits, whose lower one is the smallest positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, honest_space(part)) for key, part in space.spaces.items()])
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return space
    dtype = space.low.dtype
    limits = np.finfo(dtype)
    low = np.where((space.low == limits.tiny) | (space.low == limits.min), -np.inf, space.low)
    high = np.where(space.high == limits.max, np.inf, space.high)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)


def _path(key: str) -> tuple[str, ...]:
    return tuple(key.replace(":", ".").split(".")[1:])


def _leaf_reader(index: int, array: Any, space: spaces.Space) -> Reader:
    """Discrete and MultiBinary values arrive in another dtype, or shape, than their space's."""
    shape, dtype = tuple(space.shape or ()), space.dtype
    if array.dtype == dtype and tuple(size for size in array.shape if size != -1) == shape:
        return itemgetter(index)
    return lambda state: state[index].astype(dtype).reshape(len(state[index]), *shape)


def _dict_reader(leaves: Mapping[tuple[str, ...], Reader]) -> Reader:
    readers = []
    for name in dict.fromkeys(path[0] for path in leaves):
        below = {path[1:]: reader for path, reader in leaves.items() if path[0] == name}
        readers.append((name, below[()] if () in below else _dict_reader(below)))
    return lambda state: {name: reader(state) for name, reader in readers}
