"""Presents one of EnvPool's multi-player tasks as games."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_bridges.players.games import Games, Moves, Position, Rules
from rl_bridges.pool.multi_player import MultiPlayerPool, Round


class PoolGames(Games):
    def __init__(self, task: str, count: int, with_state: bool, options: Mapping[str, Any]) -> None:
        pool = self._pool = MultiPlayerPool(task, count, options)
        self.count, self._seats = count, np.arange(pool.players)
        views = [pool.observation_space] * pool.players
        self.rules = Rules(
            [f"player_{seat}" for seat in self._seats],
            views,
            [pool.action_space] * pool.players,
            (spaces.Discrete(pool.players), *views) if with_state else (),
            options.get("render_mode"),
            {"render_fps": 2},
        )

    def reset(self, seeds: Sequence[int] | None) -> Position:
        return self._position(self._pool.reset(seeds))

    def step(self, moves: Moves) -> Position:
        per_row = len(self._seats) if self._pool.takes_turns else 1
        actions = np.zeros(self.count * len(self._seats) // per_row, np.int64)
        for slots, own in moves:
            actions[slots // per_row] = own
        return self._position(self._pool.step(actions))

    def observations(self, slots: np.ndarray) -> np.ndarray:
        return self._round.obs[slots]

    def infos(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        legal = self._round.legal
        return {} if legal is None else {"legal_action_mask": legal[slots // len(self._seats)]}

    def states(self, slots: np.ndarray) -> list[Any]:
        """Lists the views in turn, from the seat's own on."""
        count = len(self._seats)
        seats = slots % count
        return [seats, *(self._round.obs[slots - seats + (seats + step) % count] for step in self._seats)]

    def render(self) -> Any:
        return self._pool.render()

    def close(self) -> None:
        self._pool.close()

    def _position(self, round_: Round) -> Position:
        self._round, count = round_, len(self._seats)
        is_over = round_.terminated | round_.truncated
        must_move = ~is_over.repeat(count)
        if round_.mover is not None:
            must_move &= (round_.mover[:, None] == self._seats).ravel()
        ends = round_.terminated.repeat(count), round_.truncated.repeat(count)
        return Position(must_move, round_.reward, *ends, is_over)
