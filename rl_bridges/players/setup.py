"""Holds the keywords that describe a game and its players, for both frameworks."""

import functools
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl_bridges._petting_zoo import is_raw_petting_zoo
from rl_bridges.bridge.builder import Agent
from rl_bridges.bridge.masking.sources import Probe, row_of_infos
from rl_bridges.keywords import check_flags
from rl_bridges.players.games import Games
from rl_bridges.players.groups import groups_of
from rl_bridges.players.opponents import Lineup
from rl_bridges.players.pool_games import PoolGames
from rl_bridges.players.table import Table
from rl_bridges.players.zoo_games import ZooGames
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief

_MOST_PROBED_STEPS = 200


@dataclass(frozen=True)
class Setup:
    env: Any
    opponents: Any = None
    critic_state: bool = False
    openings: int = 0
    groups: Mapping[str, Any] | None = None
    processes: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """These are EnvPool's."""

    def __post_init__(self) -> None:
        check_flags(critic_state=self.critic_state)
        for name, value in ("openings", self.openings), ("processes", self.processes):
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
                raise ValueError(f"{name}: expected an int of 0 or more, found {brief(value)}")
        if isinstance(self.env, str):
            if self.processes:
                raise ValueError("processes is for PettingZoo envs. An EnvPool task takes num_threads.")
        elif is_raw_petting_zoo(self.env) or not callable(self.env):
            raise TypeError(
                "env: expected an EnvPool task, or a function that makes a PettingZoo env, such as "
                f"connect_four_v3.env, found {type(self.env).__name__}"
            )
        elif self.options:
            raise TypeError(
                f"Unknown keywords {sorted(self.options)}. Give the env's own to functools.partial."
            )

    def games(self, count: int) -> Games:
        count = checked_length(count, "num_envs")
        if isinstance(self.env, str):
            return PoolGames(self.env, count, self.critic_state, self.options)
        return ZooGames(self.env, count, self.critic_state, self.processes)

    def table(self, count: int) -> Table:
        games = self.games(count)
        try:
            groups = groups_of(games.rules, self.groups)
            return Table(games, groups, Lineup(self.opponents, games.rules, groups), self.openings)
        except BaseException:
            games.close()
            raise

    def probe(self) -> Table:
        """Gives a table of one game, which tells the spaces and shows a mistake in the keywords."""
        return replace(self, processes=0).table(1)

    def agents(self, table: Table) -> dict[str, Agent]:
        """Describes each learning group to the builder of specs."""
        rules = table.games.rules
        return {
            name: Agent(
                rules.observation_spaces[seats[0]],
                rules.action_spaces[seats[0]],
                self._probe(name),
                rules.state_spaces,
            )
            for name, seats in table.learning.items()
        }

    def _probe(self, group: str) -> Probe:
        first = functools.cache(functools.partial(self._first_turn, group))
        return Probe(lambda: first()[1], lambda name: None, lambda: first()[0])

    def _first_turn(self, group: str) -> tuple[Any, dict[str, Any]]:
        """Plays a game of its own until a seat of this group must move. Gives its observation and info."""
        with closing(replace(self, opponents=None, critic_state=False, openings=0).probe()) as table:
            turns = table.reset([0])
            for _ in range(_MOST_PROBED_STEPS):
                if (turn := turns.get(group)) and len(rows := np.flatnonzero(~turn.has_ended)):
                    return list(turn.observations)[rows[0]], row_of_infos(turn.infos, rows[0])
                turns = table.step(table.random_actions())
        return None, {}
