"""Presents PettingZoo envs as games. They live in this process, or are shared out among subprocesses."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import cloudpickle
import numpy as np

from rl_bridges.players.games import Games, Moves, Position, Rules
from rl_bridges.players.zoo_env import Tick, View, zoo_env


class ProcessEnvs:
    """Holds the envs of one process."""

    def __init__(self, make_env: Callable[[], Any], count: int, with_state: bool) -> None:
        self._envs = [zoo_env(make_env(), with_state) for _ in range(count)]
        if len({id(one.env.unwrapped) for one in self._envs}) < count:
            raise ValueError("env gave the same object twice. It must make a new env at each call.")

    def rules(self) -> list[Rules]:
        return [self._envs[0].rules()]

    def reset(self, seeds: Sequence[int | None]) -> list[Tick]:
        return [env.reset(seed) for env, seed in zip(self._envs, seeds, strict=True)]

    def step(self, actions: Sequence[dict[int, Any]]) -> list[Tick]:
        return [env.step(own) for env, own in zip(self._envs, actions, strict=True)]

    def render(self) -> list[Any]:
        return [self._envs[0].env.render()]

    def close(self) -> list[Any]:
        return [one.env.close() for one in self._envs]


class ZooGames(Games):
    def __init__(self, make_env: Callable[[], Any], count: int, with_state: bool, processes: int) -> None:
        self.count = count
        shares = np.array_split(np.arange(count), min(processes, count)) if processes else []
        self._shares = [slice(share[0], share[-1] + 1) for share in shares]
        # A forked child must not collect its parent's garbage, whose destructors may need threads it lacks.
        self._workers = [ProcessPoolExecutor(1, initializer=gc.freeze) for _ in shares]
        self._local = None if processes else ProcessEnvs(make_env, count, with_state)
        self._is_closed = False
        try:
            for started in [
                worker.submit(_start, cloudpickle.dumps(make_env), len(share), with_state)
                for worker, share in zip(self._workers, shares, strict=True)
            ]:
                started.result()
            self.rules = self._call("rules")[0]
        except BaseException:
            self._end_workers()
            raise

    def reset(self, seeds: Sequence[int] | None) -> Position:
        return self._position(self._call("reset", [None] * self.count if seeds is None else seeds))

    def step(self, moves: Moves) -> Position:
        by_game: list[dict[int, Any]] = [{} for _ in range(self.count)]
        for slots, actions in moves:
            for slot, action in zip(slots.tolist(), actions, strict=True):
                game, seat = divmod(slot, len(self.rules.seats))
                by_game[game][seat] = action
        # An env may read the actions in the dict's order.
        return self._position(self._call("step", [dict(sorted(own.items())) for own in by_game]))

    def observations(self, slots: np.ndarray) -> list[Any]:
        return [self._views[slot].obs for slot in slots.tolist()]

    def infos(self, slots: np.ndarray) -> list[dict[str, Any]]:
        return [self._views[slot].info for slot in slots.tolist()]

    def states(self, slots: np.ndarray) -> list[Any]:
        games, seats = np.divmod(slots, len(self.rules.seats))
        return [seats, *map(list, zip(*(self._states[game] for game in games.tolist()), strict=True))]

    def render(self) -> Any:
        return self._call("render")[0]

    def close(self) -> None:
        try:
            if not self._is_closed:
                self._call("close")
        finally:
            self._is_closed = True
            self._end_workers()

    def _end_workers(self) -> None:
        for worker in self._workers:
            worker.shutdown(cancel_futures=True)

    def _call(self, method: str, *by_game: Sequence[Any]) -> list[Any]:
        if self._is_closed:
            raise RuntimeError("These games are closed. Make new ones.")
        if self._local:
            return getattr(self._local, method)(*by_game)
        answers = [
            worker.submit(_serve, method, *(values[share] for values in by_game))
            for worker, share in zip(self._workers, self._shares, strict=True)
        ]
        return [result for answer in answers for result in cloudpickle.loads(answer.result())]

    def _position(self, ticks: list[Tick]) -> Position:
        count = len(self.rules.seats)
        self._states: list[Any] = [tick.state for tick in ticks]
        self._views: dict[int, View] = {
            game * count + view.seat: view for game, tick in enumerate(ticks) for view in tick.views
        }
        slots, views = list(self._views), self._views.values()
        seen, terminated, truncated = np.zeros((3, self.count * count), bool)
        rewards = np.zeros(len(seen))
        seen[slots], rewards[slots] = True, [view.reward for view in views]
        terminated[slots], truncated[slots] = [v.terminated for v in views], [v.truncated for v in views]
        is_over = np.array([tick.is_over for tick in ticks])
        return Position(seen > (terminated | truncated), rewards, terminated, truncated, is_over)


_batch: list[ProcessEnvs] = []
"""In a subprocess, it holds that one's envs."""


def _start(pickled_factory: bytes, count: int, with_state: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    _batch[:] = [ProcessEnvs(cloudpickle.loads(pickled_factory), count, with_state)]


def _serve(method: str, *arguments: Any) -> bytes:
    return cloudpickle.dumps(getattr(_batch[0], method)(*arguments))


def _end_with_the_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
