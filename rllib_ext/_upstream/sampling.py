"""Gives RLlib's two runners true episode metrics, and checks around their env."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ray.rllib.env.env_runner import ENV_STEP_FAILURE
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rl_bridges.bridge.observing.finite import is_finite, require_finite
from rllib_ext import step_checks
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext._versions import ray_advice
from rllib_ext.quota import Quota

_MOST_TOTALS_APART = 256


class CheckedSampling:
    """Goes right before one of RLlib's runners, so that a subclass of that one keeps its overrides."""

    config: Any
    env: Any
    num_envs: int
    quota: Quota | None = None
    """It is the quota of the sample under way, if that has one."""
    _is_evaluating = _has_evaluated = _was_reset = False
    _done_episodes_for_metrics: list[Any]

    def set_evaluating(self, is_evaluating: bool) -> None:
        """Tells a training runner that it evaluates, as it does where the algorithm has no other."""
        self._is_evaluating = is_evaluating
        self._has_evaluated |= is_evaluating

    def take_steps(self, **request: Any) -> list[Any]:
        """Runs the loop. With a `quota`, the request has no size."""
        if (quota := self.quota) is None:
            return super()._sample(**request)  # type: ignore[misc]
        if not hasattr(super(), "_make_on_episode_callback"):
            raise RuntimeError(f"This Ray has changed how its runners call back. {ray_advice()}")
        # RLlib's loop compares its count with this array, which the callback below sets to 0.
        self._limit = np.array(0 if quota.is_met else math.inf, float)
        self._ranks: dict[str, int] = {}
        self._left_out: set[str] = set()
        earlier = len(self._done_episodes_for_metrics)
        episodes = super()._sample(num_timesteps=self._limit, **request)  # type: ignore[misc]
        done = sorted((one for one in episodes if one.id_ in self._ranks), key=lambda e: self._ranks[e.id_])
        self._done_episodes_for_metrics[earlier:] = done
        return done if quota.is_spent else episodes

    def check_observations(self, observations: Any) -> None:
        raise NotImplementedError

    def check_actions(self, actions: Any) -> None:
        require_finite(actions, "action")

    def _sample(self, *, num_timesteps: Any = None, num_episodes: Any = None, **request: Any) -> list[Any]:
        reports_a_score = num_episodes is not None or self._is_evaluating or self.config.in_evaluation
        if self.num_envs == 1 or not reports_a_score:
            episodes = self.take_steps(num_timesteps=num_timesteps, num_episodes=num_episodes, **request)
        else:
            if num_episodes is None:
                self.quota = quota = Quota(self.num_envs, steps=num_timesteps)
            else:
                self.quota = quota = Quota(self.num_envs, episodes=num_episodes)
                request["force_reset"] = True
            try:
                episodes = self.take_steps(**request)
            finally:
                self.quota = None
                if quota.is_spent or not quota.is_met:
                    RunnerInternals(self).request_reset()
        for episode in episodes if self._has_foreign_connector else ():
            for one in getattr(episode, "agent_episodes", {None: episode}).values():
                require_finite(one.get_observations(), "obs")
        return episodes

    def _make_on_episode_callback(self, which: str, idx: int, episodes: Any) -> None:
        quota, episode = self.quota, episodes[idx]
        if quota is not None and not quota.counts[idx]:
            self._left_out.add(episode.id_)
            return
        super()._make_on_episode_callback(which, idx, episodes)  # type: ignore[misc]
        if quota is not None:
            quota.steps += which == "on_episode_step"
            if which == "on_episode_end":
                self._ranks[episode.id_] = quota.finish(idx)
            self._limit[...] = 0 if quota.is_met else math.inf

    def _try_env_reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # RLlib seeds again after whole episodes, and training would see the same first states for ever.
        resets_often = self._has_evaluated or self.config.batch_mode == "complete_episodes"
        if self._was_reset and resets_often and not self.config.in_evaluation:
            seed = None
        observations, infos = super()._try_env_reset(seed=seed, options=options)  # type: ignore[misc]
        self._was_reset = True
        self._check_from_env(observations)
        return observations, infos

    def _try_env_step(self, actions: Any) -> Any:
        self.check_actions(actions)
        results = super()._try_env_step(actions)  # type: ignore[misc]
        if results is not ENV_STEP_FAILURE:
            require_finite(results[1], "reward")
            self._check_from_env(results[0])
        return results

    def _check_from_env(self, observations: Any) -> None:
        if not (is_finite(observations) or self._has_foreign_connector):
            self.check_observations(observations)

    @property
    def _has_foreign_connector(self) -> bool:
        """A user's may replace a NaN, so there the episodes are checked, and not the env's values."""
        pieces = RunnerInternals(self).env_to_module
        return not all(type(piece).__module__.startswith(("ray.rllib.", "rllib_ext.")) for piece in pieces)


@dataclass
class _Totals:
    """Holds all that the episode metrics need of an earlier chunk."""

    steps: int
    reward: Any
    seconds: float

    @classmethod
    def of(cls, chunks: Iterable[Any]) -> "_Totals":
        return cls(
            *map(sum, zip(*((len(c), c.get_return(), c.get_duration_s()) for c in chunks), strict=True))
        )

    def __len__(self) -> int:
        return self.steps

    def get_return(self) -> Any:
        return self.reward

    def get_duration_s(self) -> float:
        return self.seconds


class CheckedSingleAgentRunner(CheckedSampling, SingleAgentEnvRunner):
    """Keeps an episode's earlier chunks as totals.

    RLlib keeps the chunks themselves until the episode ends, if it ever does, and PPO appends a step to each.
    """

    resting_episodes: Iterable[str] = ()
    """These are the ids of episodes that go on, whether or not the last sample had a chunk of theirs."""

    @cached_property
    def _earlier(self) -> dict[str, list[_Totals]]:
        return {}

    @cached_property
    def _has_a_start(self) -> bool:
        return step_checks.has_a_start(self.env.single_action_space)

    def check_observations(self, observations: Any) -> None:
        step_checks.check_observations(observations, self.env.single_observation_space)

    def check_actions(self, actions: Any) -> None:
        super().check_actions(actions)
        if self._has_a_start:
            step_checks.check_choices(actions, self.env.single_action_space)

    def get_metrics(self) -> Any:
        for episode in self._done_episodes_for_metrics:
            self._ongoing_episodes_for_metrics[episode.id_] = self._earlier.pop(episode.id_, [])
        return super().get_metrics()

    def _sample(self, **request: Any) -> list[Any]:
        episodes = super()._sample(**request)
        earlier = self._earlier
        ids = *self.resting_episodes, *(one.id_ for one in self._done_episodes_for_metrics)
        kept = {id_: earlier[id_] for id_ in ids if id_ in earlier}
        for chunk in (one for one in episodes if not one.is_done):
            totals = earlier.get(chunk.id_, [])
            kept[chunk.id_] = totals = [_Totals.of(totals)] if len(totals) > _MOST_TOTALS_APART else totals
            rewards = chunk.rewards.data[chunk.rewards.lookback :]
            totals.append(_Totals(len(chunk), sum(rewards), chunk.get_duration_s()))
        self._earlier = kept
        if not RunnerInternals(self).has_callback("on_episode_end"):  # which gets the chunks themselves
            self._ongoing_episodes_for_metrics.clear()
        return episodes

    def _increase_sampled_metrics(self, num_steps: int, num_episodes_completed: int) -> Any:
        if self.quota is not None:
            num_steps, num_episodes_completed = self.quota.steps, self.quota.finished
        return super()._increase_sampled_metrics(num_steps, num_episodes_completed)


class CheckedMultiAgentRunner(CheckedSampling, MultiAgentEnvRunner):
    """Gives each agent its own last flags. Once any has died, RLlib takes a time limit for a termination."""

    def _try_env_step(self, actions: Any) -> Any:
        self._last_results = super()._try_env_step(actions)
        return self._last_results

    def _make_on_episode_callback(self, which: str, idx: int, episodes: Any) -> None:
        for agent, own in episodes[idx].agent_episodes.items() if which == "on_episode_end" else ():
            if any(flags := [by_env[idx].get(agent, False) for by_env in self._last_results[2:4]]):
                own.is_terminated, own.is_truncated = flags
        super()._make_on_episode_callback(which, idx, episodes)

    def check_observations(self, observations: Any) -> None:
        step_checks.check_agents(observations, self.env.envs[0].unwrapped.get_observation_space)

    def _increase_sampled_metrics(self, num_steps: int, next_obs: Any, episode: Any) -> Any:
        if self.quota is not None and episode.id_ in self._left_out:
            return num_steps
        return super()._increase_sampled_metrics(num_steps, next_obs, episode)
