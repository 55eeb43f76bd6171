"""Defines the env that `use_players` gives a runner if one policy learns."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from ray.rllib.utils.spaces.space_utils import batch

from rl_bridges.bridge.bridge import Bridge, require_finite_inputs
from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.players.setup import Setup
from rl_bridges.players.table import Table, Turn
from rllib_ext.settings import ADVICE, Settings

PLAYERS = "players"
"""Under this name `env_config` has the keywords of `use_players`."""


def setup_in(env_config: Mapping[str, Any], in_evaluation: bool = False) -> Setup:
    keywords = dict(env_config[PLAYERS])
    opponents = keywords.pop("eval_opponents")
    if in_evaluation:
        keywords |= {"openings": 0} if opponents is None else {"openings": 0, "opponents": opponents}
    return Setup(**keywords)


class EncodedTurn(NamedTuple):
    turn: Turn
    observations: Any


class RunnerSeats(VectorEnv):
    """Holds `num_envs` games. Their seats do not step together, so only our runner can play them.

    RLlib tells an env nothing of its runner, so the games are made only in `open`.
    """

    table: Table

    def __init__(self, env_config: Mapping[str, Any]) -> None:
        if "num_envs" not in env_config:
            raise ValueError('Leave gym_env_vectorize_mode at "vector_entry_point", as use_players sets it.')
        self.num_envs, self._config = env_config["num_envs"], env_config
        with closing((setup := setup_in(env_config)).probe()) as table:
            ((self.group, self._agent),) = setup.agents(table).items()
        self._show(*self._agent[:2])
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def encode_as(self, settings: Settings) -> None:
        self.bridge = Bridge(spec := settings.specs({None: self._agent})[None])
        self._show(spec.space(), spec.actions.space)

    def open(self, seeds: list[int], in_evaluation: bool) -> None:
        self.table = setup_in(self._config, in_evaluation).table(self.num_envs)
        self.table.random_players[self.group].follow(spec := self.bridge.spec)
        self._referee = spec.plan and self.bridge.referee(self.table.lane_count(self.group), ADVICE)
        self.single_action_space.seed(seeds[0])
        self._seeds: list[int] | None = seeds

    def begin(self) -> EncodedTurn | None:
        seeds, self._seeds = self._seeds, None
        return self._encoded(self.table.reset(seeds))

    def play(self, actions: Any, lanes: np.ndarray) -> EncodedTurn | None:
        """Takes the actions of these lanes, which are those that must move."""
        if not len(lanes):
            return self._encoded(self.table.step({}))
        require_finite(actions, "action")
        if self._referee:
            self._referee.check(actions, lanes)
        return self._encoded(self.table.step({self.group: self.bridge.actions.by_row(actions, len(lanes))}))

    def random_actions(self, lanes: np.ndarray) -> Any:
        space = self.single_action_space
        actions = batch([space.sample() for _ in lanes])
        return self._referee.made_legal(actions, space.np_random, lanes) if self._referee else actions

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        raise TypeError(
            "Only BatchedEnvRunner can play the games of use_players. Leave env_runner_cls at that."
        )

    def close_extras(self, **kwargs: Any) -> None:
        if "table" in vars(self):
            self.table.close()

    def _show(self, observations: Any, actions: Any) -> None:
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space, self.action_space = batch_space(observations, 1), batch_space(actions, 1)

    def _encoded(self, turns: dict[str, Turn]) -> EncodedTurn | None:
        if (turn := turns.get(self.group)) is None:
            return None
        spec = self.bridge.spec
        encoded = self.bridge.encode_raw(
            turn.observations, masks=turn.masks(spec.outside), states=turn.states
        )
        if self._referee:
            self._referee.note(encoded, turn.lanes, turn.has_ended)
        require_finite_inputs(encoded, spec)
        return EncodedTurn(turn, encoded)
