"""Runs several episodes side by side, each from a seed of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_bridges.bridge.masking.sources import results_of_methods
from rl_bridges.pool.pool import Pool
from rl_bridges.pool.vector import rows_of


class Moment(NamedTuple):
    obs: Any
    info: Any
    reward: float | None = None
    terminated: bool = False
    truncated: bool = False


class EnvLanes:
    """It makes up to `width` envs, and puts the results of their `methods` into the infos."""

    def __init__(self, make: Callable[[], Any], width: int) -> None:
        self._make, self._envs, self.width = make, [make()], width
        self.spaces = self._envs[0].observation_space, self._envs[0].action_space
        self.methods: Sequence[str] = ()

    def reset(self, seeds: list[int]) -> list[Moment]:
        self._envs += [self._make() for _ in seeds[len(self._envs) :]]
        return [
            self._moment(env, *env.reset(seed=seed)) for env, seed in zip(self._envs, seeds, strict=False)
        ]

    def step(self, lanes: list[int], actions: list[Any]) -> list[Moment]:
        moments = []
        for lane, action in zip(lanes, actions, strict=True):
            obs, reward, terminated, truncated, info = self._envs[lane].step(action)
            moments.append(self._moment(self._envs[lane], obs, info, float(reward), terminated, truncated))
        return moments

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _moment(self, env: Any, obs: Any, info: Any, *numbers: Any) -> Moment:
        is_running = self.methods and not any(numbers[1:])
        return Moment(
            obs, {**info, **results_of_methods(env, self.methods)} if is_running else info, *numbers
        )


class PoolLanes:
    width = 256

    def __init__(self, task: str) -> None:
        self._task, self._pool = task, Pool.make(task, 1, 0)
        self.spaces = self._pool.observation_space, self._pool.action_space
        self.methods: Sequence[str] = ()

    def reset(self, seeds: list[int]) -> list[Moment]:
        self._pool.close()
        self._pool = Pool.make(self._task, len(seeds), seeds)
        obs, infos = self._pool.reset()
        return [Moment(rows_of(obs, row), rows_of(infos, row)) for row in range(len(seeds))]

    def step(self, lanes: list[int], actions: list[Any]) -> list[Moment]:
        space = self._pool.action_space
        stacked = concatenate(space, actions, create_empty_array(space, len(actions)))
        obs, *numbers, infos = self._pool.step(stacked, np.array(lanes))
        rows = enumerate(zip(*(column.tolist() for column in numbers), strict=True))
        return [Moment(rows_of(obs, row), rows_of(infos, row), *own) for row, own in rows]

    def close(self) -> None:
        self._pool.close()


Lanes = EnvLanes | PoolLanes
