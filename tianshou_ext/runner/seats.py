"""Holds each seat's last move until its next turn completes the step, and writes the steps to a buffer."""

from typing import Any

import numpy as np
import torch

from rl_bridges.players.table import Turn
from tianshou_ext._columns import Columns, can_hold, from_batch, take, to_batch, widened
from tianshou_ext.runner.acting import ChosenActions, cleared
from tianshou_ext.runner.writer import Writer


class Seats:
    """Serves the lanes of one group. Lane i writes to sub-buffer i."""

    def __init__(self, count: int, seats: list[int]) -> None:
        self.movers = np.zeros(0, int)
        self._count, self._seats = count, np.resize(seats, count)
        self._pending: dict[str, Columns] = {}
        self._steps: list[tuple[np.ndarray, dict[str, Columns]]] = []
        self._so_far = np.zeros((2, count))
        """It has each running episode's return and length."""
        self._episodes: list[np.ndarray] = []
        self._is_new = np.ones(count, bool)

    @property
    def must_move(self) -> bool:
        return bool(len(self.movers))

    def observations(self) -> Columns:
        return take(self._pending["obs"], self.movers)

    def infos(self, lanes: np.ndarray) -> Columns:
        return {"env_id": lanes, "seat": self._seats[lanes]}

    def hidden(self) -> Any:
        if (state := self._pending.get("policy", {}).get("hidden_state")) is None:
            return None
        return cleared(to_batch(take(state, self.movers)), np.flatnonzero(self._is_new[self.movers]))

    def note_moves(self, decision: ChosenActions) -> None:
        self._put("act", self.movers, from_batch(decision.act))
        self._put("policy", self.movers, decision.policy_entry)

    def note_turn(self, turn: Turn, observations: Columns, counts: np.ndarray) -> int:
        """Completes the steps of the rows that `counts` marks, and returns their number."""
        has_ended = turn.has_ended
        if len(rows := np.flatnonzero(counts > turn.is_first)):
            lanes = turn.lanes[rows]
            results = {"obs_next": observations, "rew": turn.rewards, "done": has_ended}
            results |= {"terminated": turn.terminated, "truncated": turn.truncated}
            step = take(self._pending, lanes) | take(results, rows) | {"info": self.infos(lanes)}
            self._steps.append((lanes, step))
            self._so_far[:, lanes] += step["rew"], np.ones(len(lanes))
            self._episodes.append(self._so_far[:, lanes[step["done"]]])
        self._so_far[:, turn.lanes[has_ended]] = 0
        self._is_new[turn.lanes] = turn.is_first
        self._put("obs", turn.lanes, observations)
        self.movers = turn.lanes[~has_ended]
        return len(rows)

    def take_episodes(self) -> list[np.ndarray]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def flush(self, buffer: Any, makes_room: bool) -> None:
        """With `makes_room` the buffer must be empty, and grows until the busiest lane's steps fit."""
        steps, self._steps = self._steps, []
        if steps and makes_room:
            most = np.bincount(np.concatenate([lanes for lanes, _ in steps])).max()
            if most > buffer.maxsize // buffer.buffer_num:
                resized(buffer, int(most * 5 // 4), buffer.buffer_num)
        writer = Writer(buffer, env_layout_is_fixed=False)
        for lanes, step in steps:
            writer.write(step, lanes, lanes, np.flatnonzero(step["done"]))
        writer.flush()

    def _put(self, name: str, lanes: np.ndarray, values: Columns) -> None:
        self._pending[name] = _with_rows(self._pending.get(name), lanes, values, self._count)


def resized(buffer: Any, room: int, count: int) -> Any:
    """Empties the buffer, and gives it `count` sub-buffers with `room` for so many steps each."""
    options = dict(buffer.options)
    vars(buffer).clear()
    type(buffer).__init__(buffer, room * count, count, **options)
    buffer.reset()
    return buffer


def _with_rows(column: Columns, lanes: np.ndarray, values: Columns, count: int) -> Columns:
    if type(values) is dict:
        column = column or {}
        return column | {key: _with_rows(column.get(key), lanes, part, count) for key, part in values.items()}
    if column is None:
        shape = count, *values.shape[1:]
        column = (
            values.new_zeros(shape) if isinstance(values, torch.Tensor) else np.zeros(shape, values.dtype)
        )
    elif not can_hold(column, values):
        column = widened(column, values)
    column[lanes] = values.detach() if isinstance(values, torch.Tensor) else values
    return column
