"""Joins the previous action and its reward to an observation, so that every later stage has them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.spaces.errors import SpaceError

NOW, PREVIOUS = "now", "previous"
Previous = tuple[Any, Any] | None
"""It is the env's action and the reward that followed, or None at an episode's first step."""


def space_with_previous(observations: Space, actions: Space) -> spaces.Dict:
    parts = {
        "action": _as_observed(actions),
        "is_first": spaces.Discrete(2),
        "reward": spaces.Box(-np.inf, np.inf, ()),
    }
    return spaces.Dict({NOW: observations, PREVIOUS: spaces.Dict(parts)})


def with_previous(space: Any, observations: Iterable[Any], previous: Sequence[Previous] | None) -> list[Any]:
    """`space` is the result of `space_with_previous`."""
    observations, blank = list(observations), _blank(space[PREVIOUS]["action"])
    if previous is None or len(previous) != len(observations):
        raise SpaceError(
            "This policy reads its previous action and reward. Pass previous=[(action, reward), ...] with "
            "one entry for each observation, which is None at an episode's first step."
        )
    steps = [(blank, 0.0) if one is None else one for one in previous]
    return [
        {NOW: now, PREVIOUS: {"action": action, "is_first": int(one is None), "reward": np.float32(reward)}}
        for now, one, (action, reward) in zip(observations, previous, steps, strict=True)
    ]


class Recall:
    """Keeps the newest action of each env. An env ignores the action after its episode's end."""

    def __init__(self, env_count: int) -> None:
        self.actions: list[Any] = [None] * env_count
        self.is_running = [False] * env_count

    def note(self, actions: Iterable[Any], envs: Iterable[int]) -> None:
        for env, action in zip(envs, actions, strict=True):
            self.actions[env] = action

    def previous(self, envs: Sequence[int], rewards: Any = None, ended: Any = False) -> list[Previous]:
        """Takes the results of a step or, without `rewards`, of a reset."""
        found: list[Previous] = []
        for row, (env, has_ended) in enumerate(zip(envs, np.broadcast_to(ended, len(envs)), strict=True)):
            found.append(
                (self.actions[env], rewards[row]) if rewards is not None and self.is_running[env] else None
            )
            self.is_running[env] = not has_ended
        return found


def previous_when_serving(actions: list[Any], rewards: Any, count: int) -> list[Previous]:
    """`actions` are those that a served policy gave last, and empty after its `reset`."""
    if not actions:
        return [None] * count
    if len(actions) != count:
        raise ValueError(
            f"The policy holds the actions of {len(actions)} episodes, but got {count} observations. Keep "
            "the size of the batch, or call reset()."
        )
    if rewards is None or len(rewards) != count or any(reward is None for reward in rewards):
        raise SpaceError(
            "This policy reads the reward of its previous action. Call policy(obs, info, reward), or give "
            "batch one for each observation. Call reset() between episodes."
        )
    return list(zip(actions, rewards, strict=True))


def _as_observed(space: Any) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _as_observed(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_as_observed, space))
    is_plain = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return space if is_plain else spaces.Box(0, 1, space.shape, space.dtype.type)  # a Simplex


def _blank(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space))
    zeros = np.zeros(space.shape, space.dtype)
    return (
        np.asarray(zeros.clip(space.low, space.high))
        if isinstance(space, spaces.Box)
        else getattr(space, "start", zeros)
    )
