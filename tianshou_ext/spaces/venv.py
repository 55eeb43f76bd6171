"""Gives any vector env's observations and actions forms that all of Tianshou takes."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from tianshou.env import VectorEnvWrapper

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge.masking.referee import ALL
from rl_bridges.bridge.masking.sources import usual_source_in
from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.bridge.observing.previous import Recall
from rl_bridges.spaces.codec import root_of
from rl_bridges.spaces.nodes.array import ArrayNode, masked_numbers
from rl_bridges.spaces.nodes.record import DictNode
from tianshou_ext._columns import to_rows
from tianshou_ext._sub_envs import ForwardsAsyncState, boxed_observations, unboxed, workers_of
from tianshou_ext.spaces.bridge import BatchBridge
from tianshou_ext.spaces.kept_reset import release
from tianshou_ext.spaces.masks import sub_env_method

ADVICE = (
    "The policies of make_algorithm follow masks and roles. One of your own must do so itself, or you can "
    "pass action_mask=False to use_spaces."
)


class SpacesVectorEnv(ForwardsAsyncState, VectorEnvWrapper):
    """Is what `use_spaces` returns."""

    expects_no_mask = False
    """It tells whether the sub-envs showed none, so that only the vector env or a wrapper can add one."""
    _recall: Recall | None = None

    def __init__(
        self, venv: Any, bridge: BatchBridge, update_obs_rms: bool, action_spaces: list[Space]
    ) -> None:
        super().__init__(venv)
        self.bridge, self.update_obs_rms = bridge, update_obs_rms
        self._action_spaces = [
            copy.deepcopy(bridge.action_space, {id(bridge): bridge}) for _ in action_spaces
        ]
        # So that random actions repeat if the envs were seeded already.
        for ours, theirs in zip(self._action_spaces, action_spaces, strict=True):
            ours.seed(int(theirs.np_random.integers(2**31)))
        self._recall = Recall(len(action_spaces)) if bridge.spec.previous else None
        self._referee = bridge.spec.plan and bridge.referee(len(action_spaces), ADVICE)
        self._follow_referee()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if referee := state["_referee"]:
            self._referee = self.bridge.referee(len(self._action_spaces), ADVICE)
            self._referee.legal, self._referee.is_running = referee
        self._follow_referee()

    def __getstate__(self) -> dict[str, Any]:
        referee = self._referee and (self._referee.legal, self._referee.is_running)
        return vars(self) | {"_referee": referee}

    @property
    def codec(self) -> Codec:
        return self.bridge.codec

    def env_actions(self, actions: Any, ids: Any) -> Any:
        if self._referee:
            self._referee.check(self.bridge.with_own_keys(actions), ALL if ids is None else np.ravel(ids))
        if self._recall:
            self._recall.note(self.bridge.act(actions), self._ids(ids))
        return self.bridge.act_stacked(actions)

    def observed_columns(
        self, obs: Any, infos: dict[str, Any], ids: Any, ended: Any = None, rewards: Any = None
    ) -> Any:
        """Observes a pool's results."""
        if self._recall:
            previous = self._recall.previous(self._ids(ids), rewards, False if ended is None else ended)
            obs = self.bridge.with_previous(self.bridge.env_rows(obs), previous)
        if not self._referee:
            return self.bridge.observe_stacked(obs, self.update_obs_rms)
        masks = self.bridge.masks_of_stacked(obs, infos, len(infos["env_id"]), ended)
        legal = partial(self._referee.note, envs=ALL if ids is None else ids, ended=ended)
        return self.bridge.observe_stacked(obs, self.update_obs_rms, masks=masks, legal=legal)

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
        result = self._observed(lambda: self.venv.reset(env_id, **kwargs), env_id, False)
        self.seed_action_spaces(kwargs.get("seed"), env_id)
        if workers := workers_of(self.venv):
            release(workers[0])
        if self.expects_no_mask and (source := usual_source_in(result[1][0])):
            raise SpaceError(
                f'The vector env adds a mask at {source}. Pass action_mask="{source}" to use_spaces to '
                "follow it, or action_mask=False."
            )
        return result

    def step(self, action: Any, id: Any = None) -> Any:
        action = None if action is None else self.env_actions(action, id)
        return self._observed(lambda: self.venv.step(action, id), id, True)

    def seed_action_spaces(self, seed: Any, env_id: Any = None) -> None:
        if seed is None:
            return
        ids = self._ids(env_id)
        for env, own in zip(ids, seed if np.ndim(seed) else [seed + env for env in ids], strict=True):
            if own is not None:
                self._action_spaces[env].seed(int(own))

    def _ids(self, env_id: Any) -> list[int]:
        return list(range(len(self))) if env_id is None else np.ravel(env_id).tolist()

    def _follow_referee(self) -> None:
        if self._referee:
            keys, own = self.bridge.action_keys, enumerate(self._action_spaces)
            self._action_spaces = [self._referee.sampling_legally(space, env, keys) for env, space in own]

    def _observed(self, call: Callable[[], Any], env_id: Any, is_step: bool) -> Any:
        raw, workers = self.bridge.spec.env_codec, workers_of(self.venv)
        is_boxed = bool(workers) and not isinstance(root_of(raw), ArrayNode | DictNode)
        with boxed_observations(workers) if is_boxed else nullcontext():
            obs, *rest = call()
        if isinstance(obs, np.ma.MaskedArray):  # stacking has lost the mask
            raise SpaceError(f"obs: {masked_numbers('')}")
        if is_step:
            require_finite(rest[0], "reward")
        obs = unboxed(obs) if is_boxed else obs
        if self._recall:
            ids, ended = self._ids_and_ends(rest, env_id, is_step)
            obs = self.bridge.with_previous(
                obs, self._recall.previous(ids, rest[0] if is_step else None, ended)
            )
        options = self._masks_of_rows(obs, rest, env_id, is_step) if self._referee else {}
        if is_boxed and not self._recall:
            columns = self.bridge.observe_own(obs, self.update_obs_rms, **options)
        else:
            columns = self.bridge.observe_stacked(obs, self.update_obs_rms, **options)
        if outside := self.bridge.outside:
            rest[-1] = np.array([outside.with_fixed_shapes(info) for info in rest[-1]], object)
        return to_rows(columns), *rest

    def _ids_and_ends(self, rest: list[Any], env_id: Any, is_step: bool) -> tuple[list[int], np.ndarray]:
        ids = [info["env_id"] for info in rest[-1]] if is_step and self.is_async else self._ids(env_id)
        return ids, np.logical_or(rest[1], rest[2]) if is_step else np.zeros(len(ids), bool)

    def _masks_of_rows(self, obs: Any, rest: list[Any], env_id: Any, is_step: bool) -> dict[str, Any]:
        infos, outside = rest[-1], self.bridge.outside
        ids, ended = self._ids_and_ends(rest, env_id, is_step)
        rows = zip(obs, infos, ids, ended, strict=True)
        masks = outside and outside.stack(
            [outside.read(own, info, partial(self._call, env), end) for own, info, env, end in rows]
        )
        return {"masks": masks, "legal": partial(self._referee.note, envs=ids, ended=ended)}  # type: ignore[union-attr]

    def _call(self, env: int, name: str) -> Any:
        return sub_env_method(self.venv, env, name)()
