"""Keeps the steps of all sub-envs, and cuts them into episode chunks."""

import itertools
import time
import uuid
from typing import Any

import numpy as np
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_ext._upstream.episodes import EpisodeMaker
from rllib_ext.runner.columns import Column, make_column


class Rollout:
    """Row r holds each sub-env's observation and info, and the action, reward and outputs that led there.

    The row after an episode's last one is the next episode's reset, whose action and reward mean nothing.
    """

    def __init__(self, maker: EpisodeMaker, observations: Any, infos: list[dict], lookback: int) -> None:
        self.num_envs = len(infos)
        self.lookback = lookback
        self._maker = maker
        self._row = 0
        self._capacity = 2
        self._observations = self._column("obs", observations)
        self._observations.write(0, observations)
        self._infos = [infos]
        self._times = [time.perf_counter()]
        self._actions: Any = None
        self._rewards: Any = None
        self._outputs: dict[str, Column] = {}
        self._newest_states: Any = None
        self._first_row_of: dict[str, int] = {}
        self._was_cut, self._row_of_last_cut = False, 0

        prefix = uuid.uuid4().hex[:20]
        self._new_ids = (f"{prefix}{number:012x}" for number in itertools.count())
        self._ids = [next(self._new_ids) for _ in infos]
        # For each sub-env: the row of its chunk's first observation, and its episode's step count there.
        self._starts = [0] * self.num_envs
        self._t_started = [0] * self.num_envs
        self._num_resetting = 0

    def newest_observations(self) -> Any:
        return self._observations.batch(self._row)

    def states(self, initial: Any) -> Any:
        """Gives a recurrent module's last outputs, and `initial` for the episodes that have yet to step."""
        if self._newest_states is None:
            return tree.map_structure(lambda one: np.repeat(one[None], self.num_envs, axis=0), initial)
        fresh = np.flatnonzero(np.greater_equal(self._starts, self._row) & np.equal(self._t_started, 0))

        def restarted(rows: np.ndarray, one: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[fresh] = one
            return rows

        return tree.map_structure(restarted, self._newest_states, initial)

    def reserve(self, steps: int) -> None:
        """Makes room for this many more steps of each sub-env."""
        if self._row + steps >= self._capacity:
            self._keep_rows_from(0, self._row + steps + 1)

    def add_actions(self, actions: Any, outputs: dict[str, Any]) -> None:
        """It is called before the env steps, since that may change the actions in place."""
        if self._row + 1 == self._capacity:
            first = max(0, min(min(self._starts), self._row) - self.lookback)
            self._keep_rows_from(first, max(self._capacity, (self._row - first) * 3 // 2 + 8))
        row = self._row + 1
        if self._actions is None:
            self._actions = self._column("action", actions)
        self._actions.write(row, actions)
        if self._row == self._row_of_last_cut:
            self._begin_outputs(outputs)
        elif outputs.keys() != self._outputs.keys():
            raise ValueError(
                f"The module's outputs changed within one sample: expected {list(self._outputs)}, "
                f"found {list(outputs)}. Return the same keys at every step."
            )
        for key, column in self._outputs.items():
            column.write(row, outputs[key])
        self._newest_states = outputs.get(Columns.STATE_OUT)

    def add_results(self, observations: Any, rewards: Any, infos: list[dict]) -> int:
        """Completes the row. Returns how many sub-envs took a step, as opposed to a reset."""
        row = self._row + 1
        self._observations.write(row, observations)
        if self._rewards is None:
            self._rewards = self._column("reward", rewards)
        self._rewards.write(row, rewards)
        self._infos.append(infos)
        self._times.append(time.perf_counter())
        self._row = row
        stepped, self._num_resetting = self.num_envs - self._num_resetting, 0
        return stepped

    def has_stepped(self, env: int) -> bool:
        return self._starts[env] < self._row

    def have_stepped(self) -> np.ndarray:
        return np.less(self._starts, self._row)

    def finish(self, env: int, as_arrays: bool) -> SingleAgentEpisode:
        """Gives the last chunk of the episode that has just ended."""
        chunk = self._chunk(env, as_arrays)
        self.begin_episode(env)
        return chunk

    def begin_episode(self, env: int) -> None:
        self._ids[env] = next(self._new_ids)
        self._starts[env] = self._row + 1
        self._t_started[env] = 0
        self._num_resetting += 1

    def cut(self, as_arrays: bool) -> list[SingleAgentEpisode]:
        """Gives a chunk of each episode under way. Only the rows that the next chunks look back on stay."""
        chunks = []
        for env in range(self.num_envs):
            if self.has_stepped(env):
                chunks.append(self._chunk(env, as_arrays))
                self._t_started[env] += self._row - self._starts[env]
                self._starts[env] = self._row
            elif self._t_started[env]:
                empty = self._chunk(env, as_arrays=False)
                chunks.append(empty.to_numpy() if as_arrays else empty)
        self._was_cut, self._row_of_last_cut = True, self._row
        self._keep_rows_from(max(0, self._row - self.lookback), self._capacity)
        return chunks

    def _chunk(self, env: int, as_arrays: bool) -> SingleAgentEpisode:
        start, t_started, stop = self._starts[env], self._t_started[env], self._row + 1
        lookback = min(self.lookback, t_started, start)
        states, steps = slice(start - lookback, stop), slice(start - lookback + 1, stop)
        infos = [row[env] for row in self._infos[states]]
        outputs = {}
        for key, column in self._outputs.items():
            rows, first = steps, self._first_row_of[key]
            if first > steps.start:
                rows = slice(first, stop)
            values = column.stacked(rows, env) if as_arrays else column.listed(rows, env)
            outputs[key] = values, start + 1 - rows.start
        if as_arrays:
            observations = self._observations.stacked(states, env)
            actions, rewards = self._actions.stacked(steps, env), self._rewards.stacked(steps, env)
        else:
            observations = self._observations.listed(states, env)
            actions, rewards = self._actions.listed(steps, env), self._rewards.listed(steps, env)
        length = self._row - start
        # As in the stock runner, the clock of a continued episode starts at its first new step.
        continued = self._was_cut and start == self._row_of_last_cut
        times = (self._times[start + continued], self._times[-1]) if length else (None, None)
        data = observations, infos, actions, rewards
        return self._maker.episode(self._ids[env], data, lookback, outputs, t_started, length, times)

    def _begin_outputs(self, outputs: dict[str, Any]) -> None:
        """Outputs may differ between samples: random actions have none, and `explore` changes shapes."""
        kept = {key for key, column in self._outputs.items() if key in outputs and column.fits(outputs[key])}
        self._outputs = {
            key: self._outputs[key] if key in kept else self._column(key, value)
            for key, value in outputs.items()
        }
        self._first_row_of = {
            key: self._first_row_of[key] if key in kept else self._row + 1 for key in outputs
        }

    def _column(self, name: str, example: Any) -> Column:
        return make_column(name, example, self._capacity, self.num_envs)

    def _keep_rows_from(self, first: int, capacity: int) -> None:
        for column in (self._observations, self._actions, self._rewards, *self._outputs.values()):
            if column is not None:
                column.keep(slice(first, self._row + 1), capacity)
        del self._infos[:first], self._times[:first]
        self._capacity = capacity
        self._row -= first
        self._row_of_last_cut -= first
        self._starts = [start - first for start in self._starts]
        self._first_row_of = {key: row - first for key, row in self._first_row_of.items()}
