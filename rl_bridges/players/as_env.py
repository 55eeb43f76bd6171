"""Presents a game as a Gymnasium env, so that the doctor can examine it."""

from typing import Any

import gymnasium as gym
import numpy as np

from rl_bridges.bridge.builder import Agent, specs_for
from rl_bridges.bridge.masking.sources import Probe, row_of_infos
from rl_bridges.bridge.settings import Settings
from rl_bridges.players.games import Games, Position
from rl_bridges.players.groups import groups_of
from rl_bridges.players.random_player import RandomPlayer


class GameAsEnv(gym.Env):
    """Its action is the seed from which all seats that must move draw legal moves.

    An observation has a list for each seat, with that seat's own if it must move or has just ended.
    """

    settings: Settings | None = None
    """With these, each seat follows the masks and the roles that they name."""

    def __init__(self, games: Games, env: Any = None) -> None:
        self.env = env
        self._games, rules = games, games.rules
        self._names = list(map(str, rules.seats))
        self._players = list(map(RandomPlayer, rules.observation_spaces, rules.action_spaces))
        views = zip(self._names, map(gym.spaces.Sequence, rules.observation_spaces), strict=True)
        self.observation_space, self.action_space = gym.spaces.Dict(list(views)), gym.spaces.Discrete(2**31)
        self.render_mode, self.metadata = rules.render_mode, rules.metadata
        by_group = {
            name: rules.observation_spaces[seats[0]] for name, seats in groups_of(rules, None).items()
        }
        self.seats_space = gym.spaces.Dict(by_group) if len(by_group) > 1 else rules.observation_spaces[0]
        """It is the one that all seats have, or else a Dict by group."""
        self._is_seeded, self._following = False, set[int]()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seeds = None if seed is None and self._is_seeded else [seed or 0]
        self._is_seeded = True
        return self._observed(self._games.reset(seeds)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        games, rng = self._games, np.random.default_rng(action)
        for seat in set(self._movers.tolist()) - self._following if self.settings else ():
            self._follow(seat)
        moves = [
            (slots, self._players[slots[0]].draw(games.observations(slots), games.infos(slots), rng))
            for slots in self._movers[:, None]
        ]
        position = games.step(moves)
        # Weighted, since the rewards of most games sum to zero.
        reward = float(position.rewards @ np.arange(1, len(self._names) + 1))
        return self._observed(position), reward, bool(position.is_over[0]), False, {}

    def render(self) -> Any:
        return self._games.render()

    def close(self) -> None:
        self._games.close()

    def _follow(self, seat: int) -> None:
        games, rules, slots = self._games, self._games.rules, np.array([seat])
        (obs,), info = games.observations(slots), row_of_infos(games.infos(slots), 0)
        probe = Probe(lambda: info, lambda name: None, lambda: obs)
        agent = Agent(rules.observation_spaces[seat], rules.action_spaces[seat], probe)
        self._players[seat].follow(specs_for(self.settings, {seat: agent}, complete=False)[seat])  # type: ignore[arg-type]
        self._following.add(seat)

    def _observed(self, position: Position) -> dict[str, tuple[Any, ...]]:
        self._movers = np.flatnonzero(position.must_move)
        slots = np.flatnonzero(position.must_move | position.terminated | position.truncated)
        seen = dict(zip(slots.tolist(), self._games.observations(slots), strict=True))
        return {
            name: () if seen.get(seat) is None else (seen[seat],) for seat, name in enumerate(self._names)
        }
