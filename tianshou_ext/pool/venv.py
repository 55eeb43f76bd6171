"""Wraps an EnvPool pool as one of Tianshou's vector envs."""

import copy
from collections import deque
from typing import Any

import numpy as np
from gymnasium import Space
from tianshou.env import BaseVectorEnv

from rl_bridges.pool.layout import Step
from rl_bridges.pool.pool import Pool, Ticket
from rl_bridges.pool.recipe import has_many_players
from rl_bridges.pool.seeds import Seed, spread_seed
from tianshou_ext._columns import concatenate, take, to_rows
from tianshou_ext.players.venv import PlayersVectorEnv


class EnvPoolVectorEnv(BaseVectorEnv):
    """Takes over a pool from `envpool.make_gymnasium`. `make` builds the pool as well.

    It returns what Tianshou's own vector envs return: infos, and Dict observations, are arrays with one dict
    per env. With `batch_size < num_envs` it is async: `step` returns the envs that were sent first, which
    `info["env_id"]` names. A copy or an unpickled env starts again from the same seeds.

    >>> envs = EnvPoolVectorEnv.make("CartPole-v1", 4, seed=0)
    >>> obs, info = envs.reset()
    >>> obs, reward, terminated, truncated, info = envs.step([1, 0], id=[3, 1])
    >>> [int(one["env_id"]) for one in info]
    [3, 1]
    >>> envs.close()
    """

    def __init__(self, pool: Any, *misplaced: Any, **options: Any) -> None:
        if misplaced or options:
            raise TypeError(
                "EnvPoolVectorEnv takes only a pool. To build one, call "
                "EnvPoolVectorEnv.make(task, num_envs, ...)."
            )
        # The base constructor starts one worker per env, and a pool has none.
        self.pool = pool if isinstance(pool, Pool) else Pool.adopt(pool)
        self.env_num = self.pool.num_envs
        self.wait_num = self.pool.recipe.batch_size
        self.timeout = None
        self.is_async = self.wait_num < self.env_num
        self.is_closed = False
        self._waiting: deque[tuple[np.ndarray, Ticket | Step]] = deque()
        self._action_spaces: dict[int, Space] = {}

    @classmethod
    def make(cls, task: str, num_envs: int, seed: Seed = None, **envpool_kwargs: Any) -> Any:
        """Env i gets the seed `seed + i`; a list gives one each, and None draws fresh entropy.

        A multi-player task gives a PlayersVectorEnv.
        """
        if has_many_players(task):
            return PlayersVectorEnv.make(task, num_envs, seed, **envpool_kwargs)
        return cls(Pool.make(task, num_envs, seed, **envpool_kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pool,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.pool.recipe.task}, num_envs={self.env_num})"

    @property
    def waiting_id(self) -> list[int]:  # type: ignore[override]
        return [env for ids, _ in self._waiting for env in ids.tolist()]

    @property
    def ready_id(self) -> list[int]:  # type: ignore[override]
        return sorted(set(range(self.env_num)) - set(self.waiting_id))

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        """An int `seed` gives env i the seed `seed + i`. Steps in flight for these envs are dropped."""
        obs, info = self.reset_columns(env_id, **kwargs)
        return to_rows(obs), to_rows(info)

    def reset_columns(
        self, env_id: Any = None, seed: Any = None, **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Does `reset`, with dicts of arrays instead of arrays of dicts."""
        if kwargs and (unknown := [key for key, value in kwargs.items() if key != "options" or value]):
            raise TypeError(f"EnvPool's reset takes a seed and nothing else, found {unknown}")
        if not self._waiting and seed is None:
            return self.pool.reset(env_id)
        ids = self.pool.ids(env_id)
        # Reseeding replaces the envs, so what is in flight must land first.
        self._land()
        result = self.pool.reset(ids, seed)
        self._forget(ids)
        if seed is not None:
            self._reseed_action_spaces(ids)
        return result

    def step(self, action: Any, id: Any = None) -> tuple[np.ndarray, ...]:  # type: ignore[override]
        """Steps the envs `id`. On an async pool, `action=None` only returns all that is in flight."""
        if self.is_async:
            step = self._step_async(action, id)
        elif action is None:
            raise ValueError("action is None, which only an async pool (batch_size < num_envs) accepts.")
        else:
            step = self.pool.step(action, id)
        return to_rows(step.obs), step.reward, step.terminated, step.truncated, to_rows(step.info)

    def seed(self, seed: Seed = None) -> list[list[int] | None]:
        """Reseeds every env and its action space. A reset must follow."""
        seeds = spread_seed(seed, self.env_num)
        self.pool.reseed(dict(enumerate(seeds)))
        self._waiting.clear()
        self._reseed_action_spaces(self.pool.all_ids)
        return [[one] for one in seeds]

    def render(self, **kwargs: Any) -> list[Any]:
        return self.pool.render(**kwargs)

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        """Gives the spaces, `metadata`, `render_mode`, `spec`, or an entry of EnvPool's config."""
        ids = self.pool.ids(id).tolist()
        if key == "action_space":
            return [self._action_space(env) for env in ids]
        if key == "seed":
            return [self.pool.recipe.seeds[env] for env in ids]
        if key == "spec":
            return [self.pool.spec] * len(ids)
        shared = {
            **self.pool.config,
            "observation_space": self.pool.observation_space,
            "metadata": {"render_modes": ["rgb_array", "human"]},
            "render_mode": self.pool.render_mode,
            "reward_range": (-np.inf, np.inf),
        }
        if key not in shared:
            known = ", ".join(sorted([*shared, "action_space", "spec"]))
            raise AttributeError(
                f"{self.pool.recipe.task} in EnvPool has no attribute {key!r}. It has {known}."
            )
        return [shared[key]] * len(ids)

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        raise AttributeError(
            f"Cannot set {key!r}: EnvPool's envs live in C++ and are fixed once made. "
            "Pass options to EnvPoolVectorEnv.make(...)."
        )

    def close(self) -> None:
        self.pool.close()
        self._waiting.clear()
        self.is_closed = True

    def _action_space(self, env: int) -> Space:
        """Gives one per env, seeded as the env is, so that random actions repeat with the seed."""
        if env not in self._action_spaces:
            self._action_spaces[env] = copy.copy(self.pool.action_space)
            self._action_spaces[env].seed(self.pool.recipe.seeds[env] % 2**32)
        return self._action_spaces[env]

    def _reseed_action_spaces(self, ids: np.ndarray) -> None:
        # Seeded in place, because collectors keep the spaces that they were given.
        for env in self._action_spaces.keys() & set(ids.tolist()):
            self._action_spaces[env].seed(self.pool.recipe.seeds[env] % 2**32)

    def _step_async(self, action: Any, id: Any) -> Step:
        self.pool.check_usable()
        if action is not None:
            ids = self.pool.ids(id)
            if busy := sorted(set(self.waiting_id).intersection(ids.tolist())):
                raise ValueError(f"Envs {busy} are still stepping. Step only the envs in ready_id.")
            self._waiting.extend((ticket.ids, ticket) for ticket in self.pool.send(action, ids).split())
            return self._result(self._waiting.popleft()[1])
        if not self._waiting:
            raise RuntimeError("No step is in flight, so there is nothing to wait for. Pass actions.")
        steps = [self._result(pending) for _, pending in self._waiting]
        self._waiting.clear()
        return Step(*(concatenate(list(parts)) for parts in zip(*steps, strict=True)))

    def _result(self, pending: Ticket | Step) -> Step:
        return pending if isinstance(pending, Step) else self.pool.receive(pending)

    def _land(self) -> None:
        self._waiting = deque((ids, self._result(pending)) for ids, pending in self._waiting)

    def _forget(self, dropped: np.ndarray) -> None:
        waiting, self._waiting = self._waiting, deque()
        for ids, step in waiting:
            if (keep := ~np.isin(ids, dropped)).any():
                self._waiting.append((ids[keep], Step(*(take(part, keep) for part in step))))
