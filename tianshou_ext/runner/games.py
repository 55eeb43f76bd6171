"""Collects from games, in which only the seats that are on turn move."""

import copy
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tianshou.data as stock
import torch
from tianshou.data import CollectStats

from rl_bridges.players.table import OUTCOMES, Turn
from tianshou_ext._upstream.buffers import cut_running_episodes
from tianshou_ext.learner.groups import GroupBuffers, GroupPolicies
from tianshou_ext.runner.acting import Decider
from tianshou_ext.runner.interrupts import InterruptGate
from tianshou_ext.runner.seats import Seats, resized
from tianshou_ext.runner.snapshot import Snapshot
from tianshou_ext.spaces.seats import SeatsVectorEnv


@dataclass(kw_only=True)
class PlayersCollectStats(CollectStats):
    """`returns` has one for each seat. The counts are those of games against opponents."""

    wins: int = 0
    draws: int = 0
    losses: int = 0
    versus: dict[str, dict[str, int]] = field(default_factory=dict)
    """It has the same three counts for each opponent, by name."""


class GamesLoop:
    """Does for a BatchedCollector all that differs with games."""

    def __init__(self, collector: Any) -> None:
        self._collector, self._envs = collector, collector.env
        self._table = self._envs.venv.table
        self._seats: dict[str, Seats] | None = None
        self._rng = np.random.default_rng(self._envs.venv.seeds)
        self.was_reset = False
        self._policies()

    def reset(self, options: dict[str, Any]) -> None:
        if unknown := sorted(key for key, value in options.items() if key != "seed" and value):
            raise TypeError(f"The reset of a game takes a seed and nothing else, found {unknown}")
        self._seats, self.was_reset, self._has_stepped = None, True, False
        for pool in self._table.seating.pools.values():
            pool.freeze = self._snapshots
        for name, buffer in self._buffers().items():
            cut_running_episodes(buffer, self._table.lane_count(name))
        seats = {name: Seats(self._table.lane_count(name), own) for name, own in self._table.learning.items()}
        self._show(seats, self._envs.venv.begin(options.get("seed")), math.inf)
        self._seats = seats

    def collect(self, n_step: int | None, n_games: int | None, random: bool) -> PlayersCollectStats:
        """Collects at least `n_step` steps, or else the first `n_games` games to begin."""
        if self._seats is None or (n_games and self._has_stepped):
            self.reset({})
        seats, collector, table = self._seats or {}, self._collector, self._table
        buffers, outcomes, steps, games = self._buffers(), Counter[Any](), 0, 0
        # An on-policy buffer must keep every step, however unevenly the seats have moved.
        keeps_all = not len(collector.buffer) and (n_step or 0) <= sum(b.maxsize for b in buffers.values())
        deciders = {name: Decider(one, collector.exploration_noise) for name, one in self._policies().items()}
        with InterruptGate() as gate, ExitStack() as stack, torch.no_grad():
            for name, decider in deciders.items():
                stack.enter_context(decider)
                stack.callback(seats[name].flush, buffers[name], keeps_all)
            stack.callback(gate.close)
            while steps < (n_step or math.inf) and games < (n_games or math.inf):
                gate.open()
                actions = {
                    name: self._act(name, own, deciders[name], random)
                    for name, own in seats.items()
                    if own.must_move
                }
                gate.leave_ajar()
                # Put back once the step is whole: after an exception, the seats and the games may disagree.
                self._seats, self._has_stepped = None, True
                turns = table.step(actions)
                gate.close()
                steps += self._show(seats, turns, n_games or math.inf)
                counted = table.finished[table.numbers[table.finished] < (n_games or math.inf)]
                games += len(counted)
                outcomes.update(
                    () if table.seating.is_self_play else filter(None, map(table.outcome, counted))
                )
                for name, own in () if keeps_all else seats.items():
                    own.flush(buffers[name], False)
                self._seats = seats
        if n_games:
            self.reset({})
        return _stats(steps, [episode for own in seats.values() for episode in own.take_episodes()], outcomes)

    def _act(self, group: str, seats: Seats, decider: Decider, at_random: bool) -> Any:
        if at_random:
            decision = decider.given(self._envs.random_actions(group, seats.movers, self._rng))
        else:
            decision = decider.decide(seats.observations(), seats.infos(seats.movers), seats.hidden())
        actions = self._envs.env_actions(group, decision.env_act, seats.movers)
        seats.note_moves(decision)
        return actions

    def _show(self, seats: dict[str, Seats], turns: dict[str, Turn], games: float) -> int:
        steps = 0
        for name, own in seats.items():
            own.movers = own.movers[:0]
            if (turn := turns.get(name)) is not None:
                counts = self._table.numbers[turn.lanes // len(self._table.learning[name])] < games
                steps += own.note_turn(turn, self._envs.observed(name, turn), counts)
        return steps

    def _buffers(self) -> dict[str, Any]:
        buffer = self._collector.buffer
        return buffer if isinstance(buffer, GroupBuffers) else dict.fromkeys(self._table.learning, buffer)

    def _policies(self) -> dict[str, Any]:
        policy, names = self._collector.policy, self._table.learning.keys()
        known = policy.groups if isinstance(policy, GroupPolicies) else dict.fromkeys(list(names)[:1], policy)
        if not names <= known.keys():
            raise ValueError(
                f"These games need a policy for each of {list(names)}, as make_algorithm builds."
            )
        return {name: known[name] for name in names}

    def _snapshots(self) -> dict[str, Snapshot]:
        return {name: Snapshot(policy, self._envs.bridges[name]) for name, policy in self._policies().items()}


def check_buffer(buffer: Any, envs: SeatsVectorEnv) -> None:
    is_vector = isinstance(buffer, stock.VectorReplayBuffer | stock.PrioritizedVectorReplayBuffer)
    if not is_vector or buffer.buffer_num < len(envs):
        raise ValueError(
            f"Each seat of each game needs a sub-buffer, which makes {len(envs)}. Pass "
            "VectorReplayBuffer(size, len(envs))."
        )


def buffers_by_group(buffer: Any, envs: SeatsVectorEnv) -> Any:
    """Gives each of several groups a buffer like this one, with its share of the room."""
    if len(envs.bridges) == 1:
        return buffer
    if len(buffer):
        raise ValueError(
            "With several groups, pass an empty buffer, or the `buffer` of an earlier collector."
        )
    room, count = buffer.maxsize // len(envs), envs.venv.table.lane_count
    return GroupBuffers({name: resized(copy.copy(buffer), room, count(name)) for name in envs.bridges})


def _stats(steps: int, episodes: list[np.ndarray], outcomes: Counter[Any]) -> PlayersCollectStats:
    returns, lengths = np.concatenate([np.zeros((2, 0)), *episodes], 1)
    versus = {name: {kind: outcomes[name, kind] for kind in OUTCOMES.values()} for name, _ in outcomes}
    totals: Any = {kind: sum(own[kind] for own in versus.values()) for kind in OUTCOMES.values()}
    counts = {"n_collected_steps": steps, "n_collected_episodes": len(returns)}
    return PlayersCollectStats(returns=returns, lens=lengths.astype(int), versus=versus, **counts | totals)
