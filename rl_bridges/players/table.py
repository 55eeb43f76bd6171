"""Lets opponents and openings play their moves, and shows the learner its own seats alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl_bridges.bridge.masking.outside import OutsideMasks
from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.players.games import Games, Position
from rl_bridges.players.groups import Groups
from rl_bridges.players.opponents import RANDOM, Player, SnapshotPool
from rl_bridges.players.random_player import RandomPlayer
from rl_bridges.pool.seeds import spread_seed

OUTCOMES = {1: "wins", 0: "draws", -1: "losses"}


class Turn(NamedTuple):
    """Has a row for each of a group's learning seats that must now move, or whose episode has just ended.

    Unless it `is_first`, a row completes the step that began with that seat's last move.
    """

    lanes: np.ndarray
    """Lane `game * len(seats) + k` is the group's k-th learning seat in that game."""
    observations: Any
    infos: Any
    states: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_first: np.ndarray

    @property
    def has_ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    def masks(self, outside: OutsideMasks | None) -> Any:
        """Gives the masks that this spec takes from the infos, if any."""
        return outside and outside.read_rows(self.observations, self.infos, self.has_ended)


class Seating(Protocol):
    learning_seats: list[int]
    is_self_play: bool
    pools: dict[Any, SnapshotPool]

    def draw(self, rng: np.random.Generator, number: int) -> list[Player | None]: ...


class Table:
    """Each step moves every game on once. It may leave no learning seat to move."""

    def __init__(self, games: Games, groups: Groups, seating: Seating, openings: int) -> None:
        self.games, self.seating, self._openings = games, seating, openings
        rules = games.rules
        self._shape = games.count, len(rules.seats)
        learning = {name: [s for s in seats if s in seating.learning_seats] for name, seats in groups.items()}
        self.learning = {name: seats for name, seats in learning.items() if seats}
        self.random_players = {
            name: RandomPlayer(rules.observation_spaces[seats[0]], rules.action_spaces[seats[0]])
            for name, seats in groups.items()
        }
        slots = np.arange(games.count * len(rules.seats)).reshape(self._shape)
        self._slots = {name: slots[:, seats].ravel() for name, seats in groups.items()}
        self._lane_slots = {name: slots[:, seats].ravel() for name, seats in self.learning.items()}
        self._rng: Any = None

    def lane_count(self, group: str) -> int:
        return len(self._lane_slots[group])

    def groups_by_seat(self) -> dict[Any, str]:
        """Gives the group of each learning seat, by that seat's name."""
        return {self.games.rules.seats[seat]: name for name, seats in self.learning.items() for seat in seats}

    def reset(self, seeds: Sequence[int] | None = None) -> dict[str, Turn]:
        """Starts all games again. Without seeds, each goes on with its own random stream."""
        count, size = self.games.count, self._shape[0] * self._shape[1]
        if seeds is not None or self._rng is None:
            seeds = spread_seed(seeds, count)
            self._rng, self._lives = np.random.default_rng([*seeds, count]), np.zeros(size, int)
        self.numbers = np.arange(count)
        """It has each game's rank among those begun since the reset."""
        self.players = np.full(size, None)
        self.totals = np.zeros(size)
        """It has each slot's rewards in its present game."""
        self.finished = np.zeros(0, int)
        """It lists the games that the last step has ended."""
        self._begun, self._owed = count, np.zeros(size)
        self._learns, self._is_playing = np.ones(size, bool), np.zeros(size, bool)
        self._openings_left, self._has_opened = np.zeros(count, int), np.zeros(count, bool)
        self._begin(self.numbers)
        return self._turns(self.games.reset(seeds))

    def step(self, actions: Mapping[str, Any]) -> dict[str, Turn]:
        """Takes by group an action for each row of the last turn that has not ended."""
        moves = [(slots, actions[name]) for name, slots in self._asked.items()] + self._moves_of_others()
        position = self.games.step(moves)
        for pool in self.seating.pools.values():
            pool.moves += sum(map(len, self._asked.values()))
        self._openings_left -= 1
        if len(restarted := np.flatnonzero(self._is_over)):
            self.numbers[self.finished] = self._begun + np.arange(len(self.finished))
            self._begun += len(self.finished)
            self._begin(restarted)
        return self._turns(position)

    def random_actions(self) -> dict[str, Any]:
        return {name: self._actions(RANDOM, name, slots) for name, slots in self._asked.items()}

    def outcome(self, game: int) -> tuple[str, str] | None:
        """Gives the opponents' name in a finished game, and "wins", "draws" or "losses" for the learner."""
        players, totals = self.players.reshape(self._shape)[game], self.totals.reshape(self._shape)[game]
        is_own = self._learns.reshape(self._shape)[game]
        if is_own.all() or not is_own.any():
            return None
        return "+".join(sorted({one.name for one in players[~is_own]})), outcome_of(totals, is_own)

    def close(self) -> None:
        self.games.close()

    def _begin(self, games: np.ndarray) -> None:
        for by_slot in (self.totals, self._owed):
            by_slot.reshape(self._shape)[games] = 0
        self._has_opened[games] = False
        self._openings_left[games] = self._rng.integers(self._openings + 1, size=len(games))
        self._lives.reshape(self._shape)[games] += 1
        for game in () if self.seating.is_self_play else games.tolist():
            players = self.seating.draw(self._rng, int(self.numbers[game]))
            self.players.reshape(self._shape)[game] = players
            self._learns.reshape(self._shape)[game] = [player is None for player in players]

    def _turns(self, position: Position) -> dict[str, Turn]:
        must_move, rewards, terminated, truncated, self._is_over = position
        require_finite(rewards, "reward")
        self.totals += rewards
        self._owed += rewards
        is_opening, has_ended = self._openings_left > 0, terminated | truncated
        # A game that ends within its opening is played again, and counts for nothing.
        self.finished = np.flatnonzero(self._is_over & self._has_opened)
        self._has_opened |= ~is_opening
        self._opening = must_move & is_opening.repeat(self._shape[1])
        is_asked = (must_move & self._learns) > self._opening
        self._others = must_move > is_asked
        is_first, is_shown = is_asked > self._is_playing, is_asked | (has_ended & self._is_playing)
        # What a seat earns before its first move joins its first step.
        is_paid, turns = is_shown > is_first, {}
        self._asked: dict[str, np.ndarray] = {}
        for name, own in self._lane_slots.items():
            if len(lanes := np.flatnonzero(is_shown[own])):
                slots, games = own[lanes], self.games
                states = games.states(slots) if games.rules.state_spaces else None
                ends = (
                    self._owed[slots] * is_paid[slots],
                    terminated[slots],
                    truncated[slots],
                    is_first[slots],
                )
                turns[name] = Turn(lanes, games.observations(slots), games.infos(slots), states, *ends)
                if len(asked := slots[is_asked[slots]]):
                    self._asked[name] = asked
        self._owed[is_paid | has_ended | self._opening] = 0
        self._is_playing = (self._is_playing | is_asked) > has_ended
        self._lives += has_ended
        return turns

    def _moves_of_others(self) -> list[tuple[np.ndarray, Any]]:
        moves = []
        for name, own in self._slots.items() if self._others.any() else ():
            slots = own[self._others[own]]
            players = np.where(self._opening[slots], np.array(RANDOM), self.players[slots])
            for player in dict.fromkeys(players):
                moves.append((chosen := slots[players == player], self._actions(player, name, chosen)))
        return moves

    def _actions(self, player: Player, group: str, slots: np.ndarray) -> list[Any]:
        seen, random_player = (
            (self.games.observations(slots), self.games.infos(slots)),
            self.random_players[group],
        )
        if player.policy is None:
            return random_player.draw(*seen, self._rng)
        lives = [
            ((id(self), slot), life) for slot, life in zip(slots.tolist(), self._lives[slots], strict=True)
        ]
        actions = player.act(group, *seen, lives)
        random_player.check(actions, *seen, player.name)
        return actions


def outcome_of(totals: np.ndarray, is_own: np.ndarray) -> str:
    """A side wins if its seats' mean return is above that of every other seat."""
    own, best = totals[is_own].mean(), totals[~is_own].max()
    return OUTCOMES[0 if np.isclose(own, best) else 1 if own > best else -1]
