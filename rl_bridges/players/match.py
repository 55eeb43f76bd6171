"""Lets served policies play each other, and reports the result with an interval."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges.bridge.spec import Spec
from rl_bridges.intervals import mean_interval, share_interval
from rl_bridges.players.games import Rules
from rl_bridges.players.groups import Groups, groups_of, seats_named
from rl_bridges.players.opponents import RANDOM, Player, player_for
from rl_bridges.players.setup import Setup
from rl_bridges.players.table import Table, outcome_of
from rl_bridges.pool.seeds import spread_seed
from rl_bridges.spaces.bounds import checked_length
from rl_bridges.spaces.errors import brief, brief_list
from rl_bridges.video import check_request, require_frames, write_video

_MOST_GAMES_AT_ONCE = 32


@dataclass(frozen=True)
class Match:
    """Tells how the first player did. Intervals are at 95%."""

    wins: int
    draws: int
    losses: int
    returns: np.ndarray
    """It has a row for each game, with each player's mean return over its seats."""

    @property
    def score(self) -> float:
        """Gives the share of the points, with a half for each draw."""
        return (self.wins + self.draws / 2) / len(self.returns)

    @property
    def interval(self) -> tuple[float, float]:
        return share_interval(self.score, len(self.returns))

    @property
    def mean_return(self) -> float:
        return float(self.returns[:, 0].mean())

    @property
    def return_interval(self) -> tuple[float, float]:
        return mean_interval(self.returns[:, 0])

    def __str__(self) -> str:
        if self.returns.shape[1] == 1:
            return "mean return {:.3g} ({:.3g} to {:.3g})".format(self.mean_return, *self.return_interval)
        counts = f"{self.wins} wins, {self.draws} draws, {self.losses} losses"
        return "{}: score {:.2f} ({:.2f} to {:.2f})".format(counts, self.score, *self.interval)


def play_match(
    env: Any,
    players: Sequence[Any] | Mapping[Any, Any],
    games: int = 100,
    *,
    seed: int | None = 0,
    openings: int = 0,
    video: str | os.PathLike[str] | None = None,
    fps: float | None = None,
) -> Match:
    """Plays games between served policies, and tells how the first one did.

    Args:
        env: An EnvPool task, or a function that makes a PettingZoo env.
        players: Each is "random" or a `policy(obs, info)`. Those of a list take the seats in turn, and move
            on by one with each game. A dict by seat or group keeps them in their seats.
        games: How many are played.
        seed: That of the envs, the openings and the random players.
        openings: Each game begins with up to so many random moves. Greedy players need that for variety.
        video: A file whose name ends in .mp4 or .gif, for all games. A PettingZoo env must be made with
            `render_mode="rgb_array"`.
        fps: The video's frames per second: by default the env's `render_fps`.

    >>> match = play_match("TicTacToe-v1", ["random", "random"], games=20)
    >>> match.wins + match.draws + match.losses
    20
    """
    games = checked_length(games, "games")
    path = None if video is None else check_request(video, games, 1, fps)
    return match_between(players, env, games, seed, {}, openings, path, fps)


def match_between(
    players: Any,
    env: Any,
    games: int,
    seed: int | None,
    specs: Mapping[str, Spec],
    openings: int = 0,
    path: Path | None = None,
    fps: float | None = None,
) -> Match:
    """The random players of each group in `specs` follow its masks and roles."""
    options = {"render_mode": "rgb_array"} if path and isinstance(env, str) else {}
    count = 1 if path else min(games, _MOST_GAMES_AT_ONCE)
    with closing(Setup(env, openings=openings, options=options).games(count)) as running:
        rules, groups = running.rules, groups_of(running.rules, None)
        seating = _Rotation(players, rules, groups, games)
        table, totals = Table(running, groups, seating, openings), dict[int, np.ndarray]()
        for group, spec in specs.items():
            table.random_players[group].follow(spec)

        def frames() -> Iterator[Any]:
            table.reset(spread_seed(seed, count))
            yield path and running.render()
            while len(totals) < games:
                table.step({})
                for game in table.finished[table.numbers[table.finished] < games]:
                    totals[table.numbers[game]] = table.totals.reshape(count, -1)[game].copy()
                yield path and running.render()

        if path:
            require_frames(rules.render_mode)
            write_video(path, frames(), fps, rules.metadata)
        for _ in () if path else frames():
            pass
    results = [(totals[number], seating.owners(number)) for number in range(games)]
    outcomes = Counter(outcome_of(own, seats == 0) if seats.any() else "draws" for own, seats in results)
    returns = [[own[seats == player].mean() for player in np.unique(seats)] for own, seats in results]
    return Match(outcomes["wins"], outcomes["draws"], outcomes["losses"], np.array(returns))


class _Rotation:
    """Seats the players of a match. Random ones fill the games that begin after the last that counts."""

    is_self_play = False

    def __init__(self, players: Any, rules: Rules, groups: Groups, games: int) -> None:
        self.learning_seats: list[int] = []
        self.pools: dict[Any, Any] = {}
        self._games, self._seats, self._fixed = games, np.arange(len(rules.seats)), None
        if not (isinstance(players, list | tuple | Mapping) and 0 < len(players) <= len(rules.seats)):
            raise ValueError(
                f"players: expected a list or dict of 1 to {len(rules.seats)}, found {brief(players)}"
            )
        known: list[Player] = []
        given = players.values() if isinstance(players, Mapping) else players
        self._players = [player_for(one, known, "players: expected ") for one in given]
        if isinstance(players, Mapping):
            self._fixed = np.full(len(rules.seats), -1)
            for number, key in enumerate(players):
                self._fixed[seats_named(rules, groups, key, "players")] = number
            if empty := [rules.seats[seat] for seat in self._seats[self._fixed < 0]]:
                raise ValueError(f"players: no one has the seats {brief_list(empty)}.")
            if len(set(self._fixed)) < len(players):
                raise ValueError(f"players: {brief_list(players)} name some seat twice.")

    def owners(self, number: int) -> np.ndarray:
        return (self._seats + number) % len(self._players) if self._fixed is None else self._fixed

    def draw(self, rng: np.random.Generator, number: int) -> list[Player | None]:
        return [self._players[owner] if number < self._games else RANDOM for owner in self.owners(number)]
