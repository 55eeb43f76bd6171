"""Runs one call of `BatchedCollector.collect`: the loop from the policy to the envs to the buffer."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch, Collector, CollectStats

from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.pool.scores import GameScores
from tianshou_ext._columns import Columns, from_batch, from_rows, replaced, take, to_batch
from tianshou_ext.runner.acting import ChosenActions, Decider, cleared
from tianshou_ext.runner.interrupts import InterruptGate
from tianshou_ext.runner.sources import Source
from tianshou_ext.runner.stats import Tally
from tianshou_ext.runner.writer import Writer, episode_rows


class Lane:
    """Holds envs that step together. While one lane simulates, the policy works on the next."""

    def __init__(self, ids: np.ndarray, obs: Any, info: Any, hidden: Any = None) -> None:
        self.ids = ids
        is_range = ids[-1] - ids[0] == len(ids) - 1
        self.envs = slice(int(ids[0]), int(ids[-1]) + 1) if is_range else ids
        self.obs, self.info, self.hidden = obs, info, hidden
        self.in_flight: tuple[Any, Columns, ChosenActions] | None = None

    def only(self, keep: np.ndarray) -> "Lane | None":
        if keep.all() or not keep.any():
            return self if keep.any() else None
        rows = np.flatnonzero(keep)
        hidden = None if self.hidden is None else self.hidden[rows]
        return Lane(self.ids[rows], take(self.obs, rows), take(self.info, rows), hidden)


@dataclass
class Progress:
    """Holds what a collector carries from one collect to the next."""

    lanes: list[Lane]
    games: GameScores | None
    needs_reset: bool = False
    """It is set while the envs are ahead of `lanes` or of the buffer."""
    finished_games: list[tuple[int, float, int]] = field(default_factory=list)


class Rollout:
    def __init__(
        self,
        collector: Collector,
        source: Source,
        progress: Progress,
        stats: CollectStats,
        gate: InterruptGate,
        random: bool,
        render: float | None,
        reset_options: dict[str, Any],
    ) -> None:
        self._collector, self._source, self._progress, self._stats = collector, source, progress, stats
        self._random, self._render, self._reset_options = random, render, reset_options
        self._writer = Writer(collector.buffer, source.layout_is_fixed)
        self._gate = gate
        self._receive: Callable[..., Any] = source.receive
        self._reset: Callable[..., Any] = source.reset
        if source.can_hang:
            self._receive, self._reset = (
                partial(self._waiting_for, f) for f in (source.receive, source.reset)
            )
        self._tally = Tally()
        self._lanes = list(progress.lanes)
        self._whole_episodes = False
        self.step_count = self.episode_count = 0
        # Hooks and custom statistics see Batches, and may look at the buffer at any step.
        self._shows_episodes = (
            collector.get_on_episode_done_hook() is not None
            or _overrides(collector, Collector, "run_on_episode_done")
            or _overrides(stats, CollectStats, "update_at_episode_done")
        )
        self._shows_steps = (
            self._shows_episodes
            or collector.get_on_step_hook() is not None
            or _overrides(collector, Collector, "run_on_step_hook")
            or _overrides(stats, CollectStats, "update_at_step_batch")
        )
        self._grad_was_enabled = torch.is_grad_enabled()
        self._decider = Decider(collector.policy, collector.exploration_noise)

    def run(self, n_step: int | None, n_episode: int | None) -> None:
        with self._decider, torch.no_grad():
            try:
                try:
                    if n_episode:
                        self._run_episodes(int(n_episode))
                    elif n_step:
                        self._run_rounds(math.ceil(n_step / self._collector.env_num))
                finally:
                    self._gate.close()
            finally:
                try:
                    self._land()
                finally:
                    self._gate.close()
                    self._writer.flush()
                    self._progress.needs_reset |= self._whole_episodes
        if not self._shows_steps:
            self._tally.fill(self._stats, self.step_count)

    def _run_rounds(self, count: int) -> None:
        for _ in range(count):
            for lane in self._lanes:
                if lane.in_flight is not None:
                    self._finish(lane)
                self._start(lane)

    def _run_episodes(self, count: int) -> None:
        """Never more envs run than episodes are missing, so that short episodes are not favoured."""
        self._whole_episodes = True
        lanes = self._lanes
        lanes[:] = filter(None, (lane.only(lane.ids < count) for lane in lanes))
        while lanes:
            for lane in list(lanes):
                if lane.in_flight is not None and len(ended := self._finish(lane)):
                    surplus = sum(len(one.ids) for one in lanes) - (count - self.episode_count)
                    if surplus > 0:
                        keep = np.ones(len(lane.ids), bool)
                        keep[ended[:surplus]] = False
                        index, narrowed = lanes.index(lane), lane.only(keep)
                        if narrowed is None:
                            del lanes[index]
                            continue
                        lane = lanes[index] = narrowed
                self._start(lane)

    def _land(self) -> None:
        """Stores what is in flight. After a failure in mid-step it is dropped, and a reset follows."""
        try:
            for lane in self._lanes:
                if lane.in_flight is not None and not self._progress.needs_reset:
                    self._finish(lane)
        finally:
            for lane in self._lanes:
                if lane.in_flight is not None:
                    self._source.discard(lane.in_flight[0])
                    lane.in_flight = None

    def _start(self, lane: Lane) -> None:
        """Nothing has changed until the actions are sent, so the policy may fail or be interrupted."""
        obs = self._source.columns(lane.obs)
        self._gate.open()
        if self._random:
            decision = self._decider.decide_randomly(self._collector.action_space, lane.ids)
        else:
            decision = self._decider.decide(obs, lane.info, lane.hidden)
        self._gate.close()
        require_finite(from_batch(decision.env_act), "action")
        lane.in_flight = self._source.send(decision.env_act, lane.ids), obs, decision

    def _waiting_for(self, call: Callable[..., Any], *args: Any) -> Any:
        """Lets an interrupt end the user's code, which may hang."""
        self._gate.leave_ajar()
        try:
            return call(*args)
        finally:
            self._gate.close()

    def _finish(self, lane: Lane) -> np.ndarray:
        """Stores the lane's step and resets its finished envs, whose rows it returns."""
        assert lane.in_flight is not None
        progress, ids = self._progress, lane.ids
        progress.needs_reset = True
        (ticket, obs, decision), lane.in_flight = lane.in_flight, None
        obs_next, reward, terminated, truncated, info = self._receive(ticket)
        done = np.logical_or(terminated, truncated)
        step = {
            "obs": obs,
            "act": from_batch(decision.act),
            "policy": decision.policy_entry,
            "obs_next": self._source.columns(obs_next),
            "rew": reward,
            "terminated": terminated,
            "truncated": truncated,
            "done": done,
            "info": from_rows(info),
        }
        require_finite(reward, "reward")
        require_finite(step["obs_next"], "obs")
        if progress.games is not None:
            progress.finished_games += progress.games.add(ids, terminated, truncated, info)
        if self._render:
            self._waiting_for(self._source.render)
            self._waiting_for(time.sleep, self._render)

        if self._shows_steps:
            added = self._show_and_add(step, decision, ids)
            ended = done.nonzero()[0]
        else:
            ended = done.nonzero()[0]
            if episodes := self._writer.write(step, ids, lane.envs, ended):
                self._tally.note_episodes(*episodes)
            if decision.dist is not None:
                self._tally.note_distribution(decision.dist)
        self.step_count += len(ids)

        hidden = decision.hidden
        if len(ended):
            self.episode_count += len(ended)
            first_obs, first_info = self._reset(ids[ended], self._reset_options)
            require_finite(self._source.columns(first_obs), "obs")
            obs_next, info = replaced(obs_next, ended, first_obs), replaced(info, ended, first_info)
            if hidden is not None:
                hidden = cleared(hidden, ended)
            if self._shows_steps:
                for last, episode_return, length, first in zip(*(part[ended] for part in added), strict=True):
                    self._show_episode(first, last, length, episode_return)
        lane.obs, lane.info, lane.hidden = obs_next, info, hidden
        progress.needs_reset = False
        return ended

    def _show_and_add(
        self, step: dict[str, Columns], decision: ChosenActions, ids: np.ndarray
    ) -> tuple[Any, ...]:
        batch = to_batch({**step, "dist": decision.dist})
        actions: Any = Batch(
            act=decision.act,
            act_normalized=decision.env_act,
            policy_entry=batch.policy,
            dist=decision.dist,
            hidden_state=decision.hidden,
        )
        with torch.set_grad_enabled(self._grad_was_enabled):
            self._waiting_for(self._collector.run_on_step_hook, actions, batch)
            self._stats.update_at_step_batch(batch)
        batch = copy.copy(batch)
        batch.pop("dist")
        return self._writer.add(batch, ids)

    def _show_episode(self, first: int, last: int, length: int, episode_return: Any) -> None:
        stats, buffer = self._stats, self._collector.buffer
        rows = episode_rows(buffer, first, last, length)
        # The stock statistics read only an episode's length.
        episode: Any = buffer[rows] if self._shows_episodes else rows
        with torch.set_grad_enabled(self._grad_was_enabled):
            run_hook = self._collector.run_on_episode_done
            additions = self._waiting_for(run_hook, episode) if self._shows_episodes else None
            if additions is not None and not self._whole_episodes:
                raise ValueError(
                    f"The episode hook returned {list(additions)}, which unfinished episodes would lack. "
                    "Collect with n_episode, not n_step."
                )
            for key, values in (additions or {}).items():
                buffer.set_array_at_key(values, key, index=rows)
                episode.set_array_at_key(values, key)
            recorded = len(stats.lens)
            stats.update_at_episode_done(episode_batch=episode, episode_return=episode_return)
        if len(stats.lens) > recorded and stats.lens[-1] == len(rows) < length:
            # The buffer no longer holds the episode's beginning.
            stats.lens[-1] = length


def _overrides(instance: object, base: type, method: str) -> bool:
    return method in vars(instance) or getattr(type(instance), method) is not getattr(base, method)
