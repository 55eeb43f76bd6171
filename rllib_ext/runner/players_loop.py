"""Defines the sampling loop for games, in which only the seats that are on turn move."""

import math
from operator import itemgetter
from typing import Any

import numpy as np
import tree
from ray.rllib.core import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from rl_bridges.nests import map_arrays
from rl_bridges.spaces.errors import SpaceError
from rllib_ext._upstream.episodes import EpisodeMaker
from rllib_ext._upstream.module import repeated_forward
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext.players.chunks import TurnLog
from rllib_ext.players.seats import EncodedTurn, RunnerSeats
from rllib_ext.quota import Quota
from rllib_ext.runner.league import log_outcomes, open_games
from rllib_ext.runner.policy import BatchedPolicy


class PlayersLoop:
    """Returns one episode for each seat. A request for episodes counts games."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._internals = runner, RunnerInternals(runner)
        self._mode: tuple[bool, bool] | None = None
        """It tells how the unfinished steps were chosen. Another way gives other outputs."""

    def sample(self, *, explore: bool, **request: Any) -> list[SingleAgentEpisode]:
        runner = self._runner
        with repeated_forward(runner.module, explore) as forward:
            policy = BatchedPolicy(runner, self._internals, forward, explore)
            try:
                return self._sample(policy, explore, **request)
            except Exception as error:
                if isinstance(error, SpaceError) or not runner.config.restart_failed_sub_environments:
                    raise
            runner.make_env()
            return self._sample(policy, explore, **request)

    def _sample(
        self,
        policy: BatchedPolicy,
        explore: bool,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> list[SingleAgentEpisode]:
        runner, internals, env = self._runner, self._internals, self._runner.env.unwrapped
        quota = runner.quota or (None if num_episodes is None else Quota(runner.num_envs, num_episodes))
        # Put back only at the end: after an exception, the log and the games may disagree.
        mode, self._mode = self._mode, None
        if (
            mode != (explore, random_actions)
            or force_reset
            or num_episodes is not None
            or internals.needs_reset
        ):
            self._begin(env, policy, quota)
        runners = runner.config.num_env_runners or 1
        steps, wanted = 0, math.inf if num_timesteps is None else num_timesteps
        while steps < wanted and not (quota and quota.is_met):
            timestep = runner.num_env_steps_sampled_lifetime + steps * runners
            for_env = self._act(env, policy, timestep, random_actions) if len(self._movers) else None
            taken = self._note(env, env.play(for_env, self._movers), policy, quota)
            steps += taken
            counted = [game for game in env.table.finished.tolist() if not quota or quota.counts[game]]
            if not env.table.seating.is_self_play:
                log_outcomes(map(env.table.outcome, counted), runner)
            if quota:
                quota.steps += taken
                for game in counted:
                    quota.finish(game)
        chunks = self._log.cut()
        done = [chunk for _, chunk in chunks if chunk.is_done]
        for lane, chunk in chunks if internals.has_callback("on_episode_end") else ():
            if chunk.is_done:
                internals.call_on_episode_end(lane // self._seat_count, chunk)
        runner.resting_episodes = [id_ for id_, *_ in self._log.running.values()]
        unfinished = [chunk for _, chunk in chunks if not chunk.is_done]
        internals.record_sample(steps, done, unfinished)
        self._mode = None if quota and quota.is_spent else (explore, random_actions)
        return done + unfinished

    def _begin(self, env: RunnerSeats, policy: BatchedPolicy, quota: Quota | None) -> None:
        open_games(env, self._runner)
        self._internals.note_reset()
        seats = list(env.table.groups_by_seat())
        maker = EpisodeMaker(policy.observation_space, env.single_action_space)
        self._log, self._seat_count = (
            TurnLog(maker, seats, self._runner.config.episode_lookback_horizon),
            len(seats),
        )
        lanes = len(seats) * env.num_envs
        self._states = policy.initial_state and tree.map_structure(
            lambda one: np.repeat(one[None], lanes, 0), policy.initial_state
        )
        self._note(env, env.begin(), policy, quota)

    def _note(
        self, env: RunnerSeats, encoded: EncodedTurn | None, policy: BatchedPolicy, quota: Quota | None
    ) -> int:
        """Returns how many of the steps that this turn completes count."""
        if encoded is None:
            self._movers = np.zeros(0, int)
            return 0
        turn, observations = encoded.turn, policy.observe(encoded.observations)
        counts = quota.counts[turn.lanes // self._seat_count] if quota else np.ones(len(turn.lanes), bool)
        self._log.add_turn(turn, observations, counts)
        goes_on = np.flatnonzero(~turn.has_ended)
        self._movers, self._observations = turn.lanes[goes_on], map_arrays(itemgetter(goes_on), observations)
        if self._states:
            _put(self._states, turn.lanes[turn.is_first], policy.initial_state)
        return int(np.count_nonzero(counts > turn.is_first))

    def _act(self, env: RunnerSeats, policy: BatchedPolicy, timestep: int, at_random: bool) -> Any:
        lanes, outputs = self._movers, dict[str, Any]()
        if at_random:
            actions = for_env = env.random_actions(lanes)
        else:
            states = tree.map_structure(itemgetter(lanes), self._states) if self._states else None
            actions, for_env, outputs = policy.act(self._observations, timestep, states)
            if self._states:
                _put(self._states, lanes, outputs[Columns.STATE_OUT])
        self._log.add_moves(
            actions, outputs | {WEIGHTS_SEQ_NO: np.full(len(lanes), self._internals.weights_seq_no)}
        )
        return for_env


def _put(states: Any, lanes: np.ndarray, values: Any) -> None:
    tree.map_structure(lambda rows, own: rows.__setitem__(lanes, own), states, values)
