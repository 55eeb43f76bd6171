"""Any vector env's observations and actions, in forms that all of Tianshou takes."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tianshou.env import VectorEnvWrapper

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.encoding import Encoding
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.nodes.array import ArrayNode, masked_numbers
from rl_bridges.spaces.nodes.record import DictNode
from tianshou_ext._columns import Columns, from_rows, to_rows
from tianshou_ext._sub_envs import ForwardsAsyncState, boxed_observations, unboxed, workers_of
from tianshou_ext.spaces.keys import StorableKeys


class BatchBridge(Bridge):
    """A Bridge whose network's side has keys that a Batch can hold."""

    encoding: Encoding

    @cached_property
    def observation_space(self) -> Space:
        space = self.encoding.space()
        return self._observation_keys.space(self.normalizer.output_space(space) if self.normalizer else space)

    @cached_property
    def action_space(self) -> Space:
        return self._action_keys.space(self.actions.space)

    def act(self, actions: Any) -> list[Any]:
        return super().act(self._action_keys.restored(_as_columns(actions)))

    def act_stacked(self, actions: Any) -> Any:
        """Tianshou's vector envs take anything that has one action per row."""
        if self._action_keys.is_nested:
            return self.act(actions)
        return actions if self.actions.changes_nothing else super().act_stacked(_as_columns(actions))

    def _finished(self, encoded: Any, update: bool) -> Any:
        return self._observation_keys.stored(super()._finished(encoded, update))

    @cached_property
    def _observation_keys(self) -> StorableKeys:
        return StorableKeys(self.encoding.space())

    @cached_property
    def _action_keys(self) -> StorableKeys:
        return StorableKeys(self.actions.space)


class SpacesVectorEnv(ForwardsAsyncState, VectorEnvWrapper):
    """What `use_spaces` returns."""

    def __init__(
        self, venv: Any, bridge: BatchBridge, update_obs_rms: bool, action_spaces: list[Space]
    ) -> None:
        super().__init__(venv)
        self.bridge, self.update_obs_rms = bridge, update_obs_rms
        self._action_spaces = [copy.deepcopy(bridge.action_space) for _ in action_spaces]
        # So that random actions repeat if the envs were seeded already.
        for ours, theirs in zip(self._action_spaces, action_spaces, strict=True):
            ours.seed(int(theirs.np_random.integers(2**31)))

    @property
    def codec(self) -> Codec:
        return self.bridge.encoding.codec

    def __getattribute__(self, key: str) -> Any:
        if key in ("observation_space", "action_space"):
            return self.get_env_attr(key)
        return super().__getattribute__(key)

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        if key not in ("observation_space", "action_space"):
            return self.venv.get_env_attr(key, id)
        spaces = self._action_spaces if key == "action_space" else [self.bridge.observation_space] * len(self)
        return [spaces[env] for env in self._ids(id)]

    def seed(self, seed: Any = None) -> list[list[int] | None]:
        seeds = self.venv.seed(seed)
        self.seed_action_spaces(seed)
        return seeds

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        result = self._observed(lambda: self.venv.reset(env_id, **kwargs))
        self.seed_action_spaces(kwargs.get("seed"), env_id)
        return result

    def step(self, action: Any, id: Any = None) -> Any:
        action = None if action is None else self.bridge.act_stacked(action)
        return self._observed(lambda: self.venv.step(action, id))

    def seed_action_spaces(self, seed: Any, env_id: Any = None) -> None:
        if seed is None:
            return
        ids = self._ids(env_id)
        for env, own in zip(ids, seed if np.ndim(seed) else [seed + env for env in ids], strict=True):
            if own is not None:
                self._action_spaces[env].seed(int(own))

    def _ids(self, env_id: Any) -> list[int]:
        return list(range(len(self))) if env_id is None else np.ravel(env_id).tolist()

    def _observed(self, call: Callable[[], Any]) -> Any:
        workers = workers_of(self.venv)
        if workers and not isinstance(root_of(self.codec), ArrayNode | DictNode):
            with boxed_observations(workers):
                obs, *rest = call()
            return to_rows(self.bridge.observe(unboxed(obs), self.update_obs_rms)), *rest
        obs, *rest = call()
        if isinstance(obs, np.ma.MaskedArray):  # stacking has lost the mask
            raise SpaceError(f"obs: {masked_numbers('')}")
        return to_rows(self.bridge.observe_stacked(obs, self.update_obs_rms)), *rest


def _as_columns(actions: Any) -> Columns:
    if isinstance(actions, torch.Tensor):
        return actions.numpy(force=True)
    return from_rows(np.array(actions) if isinstance(actions, list) else actions)
