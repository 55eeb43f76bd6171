"""Scores a run's greedy policies and a legal random player on the same episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_bridges.players.match import match_between
from rl_bridges.serving.evaluation import best_episodes, lanes_for
from rl_bridges.training.plan import Plan

_PROBED_GAMES = 64


class Judge:
    """Where seats gain at each other's cost, a policy plays random opponents. A team plays alone."""

    def __init__(self, plan: Plan, episodes: int, max_steps: int) -> None:
        self._plan, self._episodes, self._max_steps = plan, episodes, max_steps
        self.groups = list(plan.specs) if len(plan.specs) > 1 else [None]
        self._lanes = None if plan.task.is_game else lanes_for(plan.task, plan.settings["num_envs"])
        self.has_opponents = plan.task.is_game and self._seats_are_rivals()
        self.cut_episodes = 0
        """So many of the last episodes were cut at `max_steps`."""

    def returns(self, policies: Mapping[Any, Any] | None, seed: int) -> np.ndarray:
        """Takes a policy for each group, or None for the random player."""
        policies = policies or dict.fromkeys(self.groups, "random")
        if self._lanes:
            seeds, spec = list(range(seed, seed + self._episodes)), self._plan.specs[None]
            episodes = best_episodes(policies[None], self._lanes, seeds, 1, self._max_steps, spec)
            self.cut_episodes = sum(not one.has_ended for one in episodes)
            return np.array([one.total for one in episodes])
        if not self.has_opponents:
            return self._played(list(policies.values()) if None in policies else policies, seed).mean(1)
        if None in policies:
            return self._played([policies[None], "random"], seed)[:, 0]
        lineups = (
            {own: policies[own]} | {one: "random" for one in policies if one != own} for own in policies
        )
        return np.mean([self._played(players, seed)[:, 0] for players in lineups], 0)

    def close(self) -> None:
        if self._lanes:
            self._lanes.close()

    def _played(self, players: Any, seed: int, games: int | None = None) -> np.ndarray:
        return match_between(
            players, self._plan.task.env, games or self._episodes, seed, self._plan.specs
        ).returns

    def _seats_are_rivals(self) -> bool:
        """Tells whether their returns in random play vary against each other, or not at all."""
        seats = self._plan.task.seat_count
        by_seat = self._played(dict.fromkeys(range(seats), "random"), 0, _PROBED_GAMES)
        return seats > 1 and bool(by_seat.sum(1).var() <= by_seat.var(0).sum())
