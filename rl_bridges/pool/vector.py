from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from rl_bridges.nests import map_arrays
from rl_bridges.pool.pool import Pool
from rl_bridges.pool.recipe import Recipe
from rl_bridges.pool.seeds import Seed, seeds_by_env


def make_vec(
    task: str, num_envs: int, seed: Seed = None, *, autoreset_mode: Any = "NextStep", **envpool_kwargs: Any
) -> VectorEnv:
    """Builds an EnvPool task as a Gymnasium vector env.

    Args:
        task: A single-player task from `envpool.list_all_envs()`.
        num_envs: How many envs the pool has.
        seed: Env i gets `seed + i`. A list gives one each, and None draws fresh entropy.
        autoreset_mode: Gymnasium's `AutoresetMode.NEXT_STEP` or `SAME_STEP`, or its value. With the latter,
            the last observation and info of an episode are in `info["final_obs"]` and `info["final_info"]`.
        envpool_kwargs: The task's options.

    >>> envs = make_vec("CartPole-v1", 4, seed=0)
    >>> envs.reset()[0].shape
    (4, 4)
    >>> envs.close()
    """
    mode = getattr(autoreset_mode, "value", autoreset_mode)
    if mode not in ("NextStep", "SameStep"):
        raise ValueError(
            f'autoreset_mode: expected "NextStep" or "SameStep", or that AutoresetMode, found {mode!r}'
        )
    pool = synchronous_pool(task, num_envs, seed, envpool_kwargs)
    return PoolVectorEnv(pool) if mode == "NextStep" else SameStepVectorEnv(pool)


def synchronous_pool(task: str, num_envs: int, seed: Seed, options: dict[str, Any]) -> Pool:
    recipe = Recipe.for_task(task, num_envs, seed, options)
    if recipe.batch_size != num_envs:
        raise ValueError(
            f"This vector env steps all its envs together, but batch_size is {recipe.batch_size} and "
            f"num_envs is {num_envs}. Leave out batch_size."
        )
    return Pool(recipe)


class PoolVectorEnv(VectorEnv):
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.num_envs = pool.num_envs
        self.render_mode = pool.render_mode
        self.metadata = {
            "autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP,
            "render_modes": ["rgb_array", "human"],
            "render_fps": 30,
        }
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        self.observation_space = batch_space(pool.observation_space, pool.num_envs)
        self.action_space = batch_space(pool.action_space, pool.num_envs)
        self._every_env = np.ones(pool.num_envs, bool)
        # A masked reset returns the other envs' latest observations too.
        self._latest_obs: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pool,)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = self._reset_mask(options or {})
        seeds = seeds_by_env(seed, range(self.num_envs))
        ids = np.flatnonzero(mask)
        obs, info = self.pool.reset(ids, [seeds.get(env) for env in ids.tolist()] if seeds else None)
        if 0 in seeds:
            super().reset(seed=seeds[0])
        if not mask.all():
            obs, info = _scatter(obs, mask, self._latest_obs), _scatter(info, mask, None)
        self._latest_obs = map_arrays(np.copy, obs)
        return obs, _with_masks(info, mask)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.pool.step(actions)
        self._latest_obs = map_arrays(np.copy, obs)
        return obs, reward, terminated, truncated, _with_masks(info, self._every_env)

    def render(self) -> Any:
        frames = self.pool.render()
        return None if self.render_mode == "human" else tuple(frames)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.pool.recipe.task}, num_envs={self.num_envs})"

    def _reset_mask(self, options: dict[str, Any]) -> np.ndarray:
        if unknown := sorted(set(options) - {"reset_mask"}):
            raise ValueError(f"EnvPool's only reset option is 'reset_mask', found {unknown}")
        if options.get("reset_mask") is None:
            return self._every_env
        mask = np.asarray(options["reset_mask"])
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ValueError(
                f"reset_mask: expected bools of shape ({self.num_envs},), "
                f"found {mask.dtype} of shape {mask.shape}"
            )
        if not mask.any():
            raise ValueError("reset_mask: expected at least one True, found none")
        if self._latest_obs is None and not mask.all():
            raise RuntimeError("The first reset must cover every env. Leave out reset_mask.")
        return mask


class SameStepVectorEnv(PoolVectorEnv):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self.metadata["autoreset_mode"] = gymnasium.vector.AutoresetMode.SAME_STEP

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.pool.step(actions)
        finals: dict[str, Any] = {}
        if (ended := terminated | truncated).any():
            final_obs = np.full(self.num_envs, None, object)
            for env in (ids := np.flatnonzero(ended)):
                final_obs[env] = rows_of(obs, env)
            final_info = _with_masks(_scatter(rows_of(info, ids), ended, None), ended)
            finals = {"final_obs": final_obs, "_final_obs": ended}
            finals |= {"final_info": final_info, "_final_info": ended.copy()}
            first_obs, first_info = self.pool.reset(ids)
            obs, info = _scatter(first_obs, ended, obs), _scatter(first_info, ended, info)
        self._latest_obs = map_arrays(np.copy, obs)
        return obs, reward, terminated, truncated, _with_masks(info, self._every_env) | finals


def rows_of(value: Any, rows: Any) -> Any:
    return map_arrays(lambda array: array[rows].copy(), value)


def _scatter(rows: Any, mask: np.ndarray, others: Any) -> Any:
    """Puts `rows` where the mask is set, and `others` or zeros elsewhere."""
    if isinstance(rows, dict):
        return {
            key: _scatter(part, mask, None if others is None else others[key]) for key, part in rows.items()
        }
    whole = np.zeros((len(mask), *rows.shape[1:]), rows.dtype) if others is None else others.copy()
    whole[mask] = rows
    return whole


def _with_masks(info: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    masked = {}
    for key, value in info.items():
        masked[key] = _with_masks(value, mask) if type(value) is dict else value
        masked["_" + key] = mask.copy()
    return masked
