from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from rl_bridges.bridge.acting.action_map import ActionMap, choice_counts
from rl_bridges.bridge.masking.sources import USUAL_KEYS
from rl_bridges.nests import Keys, part_at
from rl_bridges.pool.pool import Ticket
from rl_bridges.pool.seeds import Seed
from rl_bridges.pool.vector import rows_of, synchronous_pool
from rl_bridges.spaces.errors import SpaceError, brief_space

_MASK_METHOD = "action_masks"
# SB3 keeps a network for each key in a ModuleDict, which refuses the names of its own attributes.
_TAKEN_KEYS = frozenset(dir(nn.ModuleDict()))


class EnvPoolVecEnv(VecEnv):
    """Runs an EnvPool task as a VecEnv, with `terminal_observation` and, if it has a mask, `action_masks`.

    SB3 takes only a Dict of one level, so the keys of a nested one are joined by "/". A key that its
    networks cannot take, such as "values", gets a "_" at its end.

    Args:
        task: A single-player task from `envpool.list_all_envs()`.
        num_envs: How many envs the pool has.
        seed: Env i gets `seed + i`. A list gives one each, and None draws fresh entropy.
        envpool_kwargs: The task's options.
    """

    def __init__(self, task: str, num_envs: int, seed: Seed = None, **envpool_kwargs: Any) -> None:
        self.pool = synchronous_pool(task, num_envs, seed, envpool_kwargs)
        self._actions = ActionMap(self.pool.action_space, as_vectors=True)
        self._leaves = {keys: _offered(leaf) for keys, leaf in _leaves(self.pool.observation_space, ())}
        self._mask_key = _mask_key(self.pool)
        self._masks: Any = None
        self._ticket: Ticket | None = None
        space = self._leaves.get(()) or spaces.Dict({_name(k): one for k, one in self._leaves.items()})
        super().__init__(num_envs, space, self._actions.space)

    def reset(self) -> Any:
        if any(self._options):
            self._reset_options()
            raise ValueError("EnvPool's reset takes no options. Pass the task's options to EnvPoolVecEnv.")
        if self._ticket is not None:
            self.step_wait()
        obs, info = self.pool.reset(None, self._seeds if any(s is not None for s in self._seeds) else None)
        self._reset_seeds()
        self._masks = self._masks_in(obs, info)
        self.reset_infos = _one_for_each_env(info)
        return self._converted(obs)

    def step_async(self, actions: np.ndarray) -> None:
        if self._ticket is not None:
            raise RuntimeError("A step is in flight. Call step_wait() first.")
        self._ticket = self.pool.send(self._actions.stacked(actions))

    def step_wait(self) -> Any:
        if self._ticket is None:
            raise RuntimeError("No step is in flight. Call step_async(actions) first.")
        ticket, self._ticket = self._ticket, None
        raw, rewards, terminated, truncated, info = self.pool.receive(ticket)
        obs, dones, self._masks = self._converted(raw), terminated | truncated, self._masks_in(raw, info)
        infos = _one_for_each_env(info | {"TimeLimit.truncated": truncated})
        if dones.any():
            ids = np.flatnonzero(dones)
            raw, info = self.pool.reset(ids)
            for env, first_info in zip(ids.tolist(), _one_for_each_env(info), strict=True):
                infos[env]["terminal_observation"], self.reset_infos[env] = rows_of(obs, env), first_info
            firsts = self._converted(raw)
            for key in obs if isinstance(obs, dict) else [...]:
                obs[key][ids] = firsts[key]
            if self._mask_key:
                self._masks[ids] = self._masks_in(raw, info)
        return obs, rewards, dones, infos

    def action_masks(self) -> np.ndarray:
        """Returns a row for each env. The masks of several components lie end to end, as MaskablePPO asks."""
        task = self.pool.recipe.task
        if not self._mask_key:
            raise AttributeError(f"{task} has no action mask.")
        if self._masks is None:
            raise RuntimeError("Call reset() before action_masks().")
        counts, shape = np.ravel(choice_counts(self.action_space)), self._masks.shape[1:]  # type: ignore[arg-type]
        if np.prod(shape) != counts.sum() or (len(counts) > 1 and shape == tuple(counts)):
            raise SpaceError(
                f"The mask of {task} has shape {shape}, and is not one for each component of "
                f"{brief_space(self.action_space)}. MaskablePPO cannot follow a mask of combinations."
            )
        return self._masks.reshape(self.num_envs, -1).copy()

    def get_images(self) -> list[np.ndarray | None]:
        return self.pool.render()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        envs = list(self._get_indices(indices))
        if attr_name == _MASK_METHOD and self._mask_key:
            return [lambda env=env: self.action_masks()[env] for env in envs]
        shared = {**self.pool.config, "render_mode": self.pool.render_mode}
        shared |= {"observation_space": self.observation_space, "action_space": self.action_space}
        if attr_name not in shared:
            raise AttributeError(f"{self.pool.recipe.task} in EnvPool has no attribute {attr_name!r}.")
        return [shared[attr_name]] * len(envs)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise AttributeError(f"Cannot set {attr_name!r}: EnvPool's envs are fixed once made.")

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        if method_name != _MASK_METHOD:
            raise AttributeError(f"EnvPool's envs have no method {method_name!r}.")
        return list(self.action_masks()[list(self._get_indices(indices))])

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def close(self) -> None:
        self.pool.close()

    def _converted(self, obs: Any) -> Any:
        arrays = {
            _name(keys): np.array(part_at(obs, keys)).reshape(-1, *(space.shape or ()))
            for keys, space in self._leaves.items()
        }
        return arrays.get("", arrays)

    def _masks_in(self, obs: Any, info: dict[str, Any]) -> Any:
        return self._mask_key and part_at({"obs": obs, "info": info}, self._mask_key).astype(bool)


def _leaves(space: Space, keys: Keys) -> Iterator[tuple[Keys, Space]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _leaves(part, (*keys, key))
    else:
        yield keys, space


def _name(keys: Keys) -> str:
    name = "/".join(keys)
    return f"{name}_" if name in _TAKEN_KEYS else name


def _offered(leaf: Any) -> Space:
    """SB3's networks fail on a Box without an axis, and on a Discrete that does not count from zero."""
    if isinstance(leaf, spaces.Discrete) and leaf.start:
        return spaces.Box(int(leaf.start), int(leaf.start) + int(leaf.n) - 1, (1,), np.int64)
    if isinstance(leaf, spaces.Box) and not leaf.shape:
        return spaces.Box(leaf.low[None], leaf.high[None], dtype=leaf.low.dtype.type)
    return leaf


def _mask_key(pool: Any) -> Keys | None:
    arrays = pool.spec.state_array_spec
    places = ((where, key) for where in ("obs", "info") for key in USUAL_KEYS)
    return next((place for place in places if ":".join(place) in arrays), None)


def _one_for_each_env(info: dict[str, Any]) -> list[dict[str, Any]]:
    columns = [_one_for_each_env(part) if type(part) is dict else part for part in info.values()]
    return [dict(zip(info, row, strict=True)) for row in zip(*columns, strict=True)]
