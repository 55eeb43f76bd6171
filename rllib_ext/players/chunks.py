"""Keeps the turns and the moves of all lanes in the order of time, and cuts them into episode chunks."""

import itertools
import time
import uuid
from operator import itemgetter
from typing import Any

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rl_bridges.nests import map_arrays, row_count
from rl_bridges.players.table import Turn
from rllib_ext._upstream.episodes import EpisodeMaker


class TurnLog:
    """Each row that has not ended gets one move, in the same order. Only the newest may still lack theirs."""

    def __init__(self, maker: EpisodeMaker, seats: list[Any], lookback: int) -> None:
        self._maker, self._seats, self._lookback = maker, seats, lookback
        self._rows: list[dict[str, Any]] = []
        self._moves: list[dict[str, Any]] = []
        prefix = uuid.uuid4().hex[:20]
        self._new_ids = (f"{prefix}{number:012x}" for number in itertools.count())
        self.running: dict[int, tuple[str, int, int]] = {}
        """It has by lane an unfinished episode's id, its steps so far, and how many of those are kept."""

    def add_turn(self, turn: Turn, observations: Any, counts: np.ndarray) -> None:
        """`counts` tells for each row whether its episode is wanted."""
        infos = np.empty(len(counts), object)
        infos[:] = turn.infos if isinstance(turn.infos, list) else [{}]
        names = "lanes", "rewards", "terminated", "truncated", "is_first"
        own = {
            "obs": observations,
            "infos": infos,
            "counts": counts,
            "time": np.full(len(counts), time.perf_counter()),
        }
        self._rows.append({name: getattr(turn, name) for name in names} | own)

    def add_moves(self, actions: Any, outputs: dict[str, Any]) -> None:
        self._moves.append({"actions": map_arrays(np.copy, actions), "outputs": outputs})

    def cut(self) -> list[tuple[int, SingleAgentEpisode]]:
        """Gives the lane and the chunk of each episode that has new steps, and keeps what later ones need."""
        if not self._moves:
            return []
        rows, moves = (
            map_arrays(lambda *parts: np.concatenate(parts), *log) for log in (self._rows, self._moves)
        )
        has_ended, order = rows["terminated"] | rows["truncated"], rows["lanes"].argsort(kind="stable")
        move_of_row, move_count = (~has_ended).cumsum() - 1, row_count(moves["actions"])
        own, own_moves = _taken(rows, order), _taken(moves, move_of_row[order].clip(0, move_count - 1))
        starts = np.flatnonzero(own["is_first"] | (np.diff(own["lanes"], prepend=-1) != 0))
        stops = np.append(starts[1:], len(order))
        runs = starts, stops, own["lanes"][starts], own["is_first"][starts], has_ended[order[stops - 1]]
        chunks, kept, earlier, self.running = [], np.zeros(len(order), bool), self.running, {}
        for start, stop, lane, is_new, is_done in zip(*(one.tolist() for one in runs), strict=True):
            id_, steps, lookback = (next(self._new_ids), 0, 0) if is_new else earlier[lane]
            length = stop - start - 1 - lookback
            if length and own["counts"][start]:
                chunks.append((lane, self._chunk(own, own_moves, start, stop, (id_, steps, lookback))))
            if not is_done:
                lookback = min(self._lookback, lookback + length)
                self.running[lane] = id_, steps + length, lookback
                kept[order[stop - 1 - lookback : stop]] = True
        kept_moves = move_of_row[kept]
        self._rows = [_taken(rows, kept) | {"is_first": np.zeros(len(kept_moves), bool)}]
        self._moves = [_taken(moves, kept_moves[kept_moves < move_count])]
        return chunks

    def _chunk(self, rows: Any, moves: Any, start: int, stop: int, place: tuple[str, int, int]) -> Any:
        id_, steps, lookback = place
        seen, moved = itemgetter(slice(start, stop)), itemgetter(slice(start, stop - 1))
        observations, actions = map_arrays(seen, rows["obs"]), map_arrays(moved, moves["actions"])
        data = observations, seen(rows["infos"]).tolist(), actions, rows["rewards"][start + 1 : stop]
        outputs = {key: (map_arrays(moved, values), lookback) for key, values in moves["outputs"].items()}
        times = rows["time"].item(start + lookback), rows["time"].item(stop - 1)
        chunk = self._maker.episode(id_, data, lookback, outputs, steps, stop - start - 1 - lookback, times)
        chunk.is_terminated, chunk.is_truncated = (
            rows["terminated"].item(stop - 1),
            rows["truncated"].item(stop - 1),
        )
        chunk.custom_data["seat"] = self._seats[rows["lanes"].item(start) % len(self._seats)]
        return chunk


def _taken(columns: Any, rows: np.ndarray) -> Any:
    return map_arrays(itemgetter(rows), columns)
