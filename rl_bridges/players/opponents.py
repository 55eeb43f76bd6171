"""Decides who plays the seats that the learner does not."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_bridges.bridge.masking.sources import row_of_infos
from rl_bridges.players.games import Rules
from rl_bridges.players.groups import Groups, seats_named
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief


@dataclass(frozen=True)
class Snapshots:
    """Stands in `opponents` for the learner's earlier selves, of which each game draws one.

    Args:
        every: A snapshot is taken at the start, and then after so many of the learner's moves.
        keep: Only so many of the newest play.
    """

    every: int = 50_000
    keep: int = 10

    def __post_init__(self) -> None:
        checked_length(self.every, "every")
        checked_length(self.keep, "keep")


class Player:
    """Plays with a served policy, or with one for each group. Without a policy it is the random player."""

    def __init__(self, name: str, policy: Any = None) -> None:
        self.name, self.policy = name, policy
        self._memories: dict[Any, tuple[int, Any]] = {}

    def act(self, group: str, observations: Any, infos: Any, lives: list[tuple[Any, int]]) -> list[Any]:
        """`lives` names each row's slot and its episode there, so that a policy with memory can follow it."""
        policy = self.policy[group] if isinstance(self.policy, Mapping) else self.policy
        has_memory = getattr(policy, "has_memory", hasattr(policy, "reset"))
        if hasattr(policy, "batch") and not has_memory:
            return policy.batch(observations, infos)
        if isinstance(infos, dict):
            infos = [row_of_infos(infos, row) for row in range(len(lives))]
        policies = [self._remembering(policy, *life) if has_memory else policy for life in lives]
        return [own(obs, info) for own, obs, info in zip(policies, observations, infos, strict=True)]

    def _remembering(self, policy: Any, slot: Any, episode: int) -> Any:
        earlier, own = self._memories.get(slot) or (None, copy.deepcopy(policy))
        if earlier != episode:
            own.reset()
        self._memories[slot] = episode, own
        return own


RANDOM = Player("random")


class SnapshotPool:
    def __init__(self, settings: Snapshots) -> None:
        self.players: deque[Player] = deque(maxlen=settings.keep)
        self.freeze: Callable[[], dict[str, Any] | None] = lambda: None
        """A framework sets it. It gives a copy of each group's policy and statistics, once there is one."""
        self.moves, self._every, self._due = 0, settings.every, 0

    def draw(self, rng: np.random.Generator) -> Player:
        if self.moves >= self._due and (policies := self.freeze()):
            self.players.append(Player("snapshots", policies))
            self._due = self.moves + self._every
        return self.players[rng.integers(len(self.players))] if self.players else RANDOM


Choice = Player | Snapshots | None
"""None is the learner."""


class Lineup:
    """Draws the players of each new game, as the keyword `opponents` says."""

    def __init__(self, opponents: Any, rules: Rules, groups: Groups) -> None:
        self._groups, self._seats = list(groups.values()), range(len(rules.seats))
        self._players: list[Player] = []
        self.pools: dict[Snapshots, SnapshotPool] = {}
        self._fixed: list[tuple[list[int], list[Choice]]] = []
        self._choices: list[Choice] = [None]
        if isinstance(opponents, Mapping):
            for key, own in opponents.items():
                seats = seats_named(rules, groups, key, "opponents")
                self._fixed.append((seats, self._checked(own)))
        elif opponents is not None:
            self._choices = self._checked(opponents)
            if len(self._seats) == 1:
                raise ValueError("opponents: this game has one seat, which leaves none for an opponent.")
        taken = {seat for seats, choices in self._fixed if None not in choices for seat in seats}
        self.learning_seats = [seat for seat in self._seats if seat not in taken]
        self.is_self_play = not self._fixed and self._choices == [None]
        if not self.learning_seats:
            raise ValueError("opponents take every seat, so nothing would learn. For that, use play_match.")
        for name, seats in groups.items():
            is_copied = any(seats[0] in own and Snapshots in map(type, c) for own, c in self._fixed)
            if is_copied and taken.issuperset(seats):
                raise ValueError(f"opponents: no seat of the group {name!r} learns, so it has no snapshots.")

    def draw(self, rng: np.random.Generator, number: int) -> list[Player | None]:
        """Gives each seat's player in the game of this number."""
        players = [self._one_of(self._choices, rng)] * len(self._seats)
        sides = self._groups if len(self._groups) > 1 else [[seat] for seat in self._seats]
        for seat in sides[rng.integers(len(sides))]:
            players[seat] = None
        for seats, choices in self._fixed:
            player = self._one_of(choices, rng)
            for seat in seats:
                players[seat] = player
        return players

    def _one_of(self, choices: list[Choice], rng: np.random.Generator) -> Player | None:
        choice = choices[rng.integers(len(choices))]
        return self.pools[choice].draw(rng) if isinstance(choice, Snapshots) else choice

    def _checked(self, given: Any) -> list[Choice]:
        return [
            self._choice(one) for one in (given if given and isinstance(given, list | tuple) else [given])
        ]

    def _choice(self, given: Any) -> Choice:
        if isinstance(given, str) and given in ("self", "snapshots"):
            return None if given == "self" else self._choice(Snapshots())
        if isinstance(given, Snapshots):
            self.pools.setdefault(given, SnapshotPool(given))
            return given
        return player_for(given, self._players, 'opponents: expected "self", "snapshots", ')


def player_for(given: Any, known: list[Player], expected: str) -> Player:
    """Gives the same player for the same policy, and adds a new one to `known` under a name of its own."""
    if isinstance(given, str) and given == "random":
        return RANDOM
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            f'{expected}"random" or a policy(obs, info), such as ExportedPolicy(folder), found {brief(given)}'
        )
    if (player := next((one for one in known if one.policy is given), None)) is None:
        name = getattr(given, "__name__", type(given).__name__).strip("<>")
        is_taken = name in ("random", "snapshots", *(one.name for one in known))
        known.append(player := Player(f"{name}_{len(known) + 1}" if is_taken else name, given))
    return player
