"""Defines what `use_spaces` returns for games."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from tianshou.env import VectorEnvWrapper

from rl_bridges.bridge.masking.referee import stacked_samples
from rl_bridges.players.table import Turn
from rl_bridges.spaces.codec import Codec
from tianshou_ext.players.venv import PlayersVectorEnv
from tianshou_ext.spaces.bridge import BatchBridge
from tianshou_ext.spaces.venv import ADVICE


class SeatsVectorEnv(VectorEnvWrapper):
    """Has a bridge for each learning group. With one group, `bridge`, `codec` and the spaces are its own."""

    venv: Any

    def __init__(
        self, venv: PlayersVectorEnv, bridges: Mapping[str, BatchBridge], update_obs_rms: bool
    ) -> None:
        super().__init__(venv)
        self.bridges, self.update_obs_rms = dict(bridges), update_obs_rms
        self._referees = {}
        for name, bridge in bridges.items():
            venv.table.random_players[name].follow(bridge.spec)
            if bridge.spec.plan:
                self._referees[name] = bridge.referee(venv.table.lane_count(name), ADVICE)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.venv, self.bridges, self.update_obs_rms)

    def __getattribute__(self, key: str) -> Any:
        if key in ("observation_space", "action_space"):
            return self.get_env_attr(key)
        return super().__getattribute__(key)

    @property
    def bridge(self) -> BatchBridge:
        if len(self.bridges) > 1:
            raise ValueError(
                f"These games have a policy for each of {list(self.bridges)}. Use bridges[name]."
            )
        return next(iter(self.bridges.values()))

    @property
    def codec(self) -> Codec:
        return self.bridge.codec

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        if key not in ("observation_space", "action_space"):
            return self.venv.get_env_attr(key, id)
        count = self.venv.table.lane_count
        spaces = [getattr(bridge, key) for name, bridge in self.bridges.items() for _ in range(count(name))]
        return spaces if id is None else [spaces[env] for env in np.ravel(id)]

    def observed(self, group: str, turn: Turn) -> Any:
        bridge, referee = self.bridges[group], self._referees.get(group)
        legal = partial(referee.note, envs=turn.lanes, ended=turn.has_ended) if referee else None
        masks = turn.masks(bridge.outside)
        return bridge.observe_own(
            turn.observations, self.update_obs_rms, masks=masks, states=turn.states, legal=legal
        )

    def env_actions(self, group: str, actions: Any, lanes: np.ndarray) -> Any:
        bridge = self.bridges[group]
        if referee := self._referees.get(group):
            referee.check(bridge.with_own_keys(actions), lanes)
        return bridge.act_stacked(actions)

    def random_actions(self, group: str, lanes: np.ndarray, rng: np.random.Generator) -> Any:
        """Gives legal ones, in the form that a policy's `map_action` gives."""
        bridge, referee = self.bridges[group], self._referees.get(group)
        actions = stacked_samples(copy.deepcopy(bridge.actions.space), len(lanes), rng)
        return bridge.action_keys.stored(referee.made_legal(actions, rng, lanes) if referee else actions)
