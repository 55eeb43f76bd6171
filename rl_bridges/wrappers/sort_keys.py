"""Gives every Dict one key order, whichever process built it."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from rl_bridges.wrappers.align import ConvertObservation

# Where Sequence, Graph and RLlib's Repeated keep the spaces inside them.
_CHILD_ATTRIBUTES = ("feature_space", "stacked_feature_space", "node_space", "edge_space", "child_space")


class SortKeys(ConvertObservation, gym.utils.RecordConstructorArgs):
    """Sorts the keys of every Dict in the spaces and in the observations of `env`, at any depth.

    An env that builds its keys from a set orders them differently in each process. Its workers then
    fail a vector env's space check, or flatten the same observation to different vectors.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        ConvertObservation.__init__(self, env)
        self.observation_space = _sorted_space(env.observation_space)
        self.action_space = _sorted_space(env.action_space)

    def observation(self, observation: Any) -> Any:
        return _sorted_value(observation)


def _sorted_keys(keys: Iterable[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:  # keys of several types
        return sorted(keys, key=repr)


def _sorted_space(space: Any) -> Any:
    # Shallow copies keep subclasses, their attributes and the state of their generators.
    if isinstance(space, spaces.Dict):
        result: Any = copy.copy(space)
        result.spaces = type(space.spaces)((key, _sorted_space(space[key])) for key in _sorted_keys(space))
    elif isinstance(getattr(space, "spaces", None), tuple):  # Tuple and OneOf
        result = copy.copy(space)
        result.spaces = tuple(_sorted_space(child) for child in space.spaces)
    else:
        names = [name for name in _CHILD_ATTRIBUTES if isinstance(getattr(space, name, None), spaces.Space)]
        result = copy.copy(space) if names else space
        for name in names:
            setattr(result, name, _sorted_space(getattr(space, name)))
    return result


def _sorted_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted_value(value[key]) for key in _sorted_keys(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_sorted_value, value))
    if type(value) in (tuple, list):
        return type(value)(map(_sorted_value, value))
    return value
