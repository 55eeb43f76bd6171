"""Defines the sampling loop."""

import math
from typing import Any

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from rllib_ext._upstream.episodes import EpisodeMaker
from rllib_ext._upstream.module import repeated_forward
from rllib_ext._upstream.runner import RunnerInternals
from rllib_ext.runner.policy import BatchedPolicy
from rllib_ext.runner.rollout import Rollout


class BatchedLoop:
    """Takes the steps that the stock loop would take, draws the same random numbers, and returns the same."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._internals = RunnerInternals(runner)
        self._rollout: Rollout | None = None

    def sample(self, *, explore: bool, **request: Any) -> list[SingleAgentEpisode]:
        with repeated_forward(self._runner.module, explore) as forward:
            return self._sample(BatchedPolicy(self._runner, self._internals, forward, explore), **request)

    def _sample(
        self,
        policy: BatchedPolicy,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> list[SingleAgentEpisode]:
        runner, internals, quota = self._runner, self._internals, self._runner.quota
        # Put back only at the end: after an exception, the rows and the env may disagree.
        rollout, self._rollout = self._rollout, None
        if rollout is None or force_reset or num_episodes is not None or internals.needs_reset:
            rollout = self._reset(policy)
        if num_episodes is not None:
            internals.request_reset()
        elif num_timesteps is not None:
            # Resets take rows too.
            rollout.reserve(math.ceil(1.1 * num_timesteps / runner.num_envs))

        wanted_steps = math.inf if num_timesteps is None else num_timesteps
        wanted_episodes = math.inf if num_episodes is None else num_episodes
        num_runners = runner.config.num_env_runners or 1
        earlier_steps = runner.num_env_steps_sampled_lifetime // num_runners
        weights_seq_no = np.full(runner.num_envs, internals.weights_seq_no)
        call_back = internals.has_callback("on_episode_end")
        steps = 0
        done: dict[int, SingleAgentEpisode] = {}

        while steps < wanted_steps and len(done) < wanted_episodes and not (quota and quota.is_met):
            outputs: dict[str, Any] = {}
            if random_actions:
                actions = for_env = runner.env.action_space.sample()
            else:
                timestep = (earlier_steps + steps) * num_runners
                states = None if policy.initial_state is None else rollout.states(policy.initial_state)
                actions, for_env, outputs = policy.act(rollout.newest_observations(), timestep, states)
            outputs[WEIGHTS_SEQ_NO] = weights_seq_no
            rollout.add_actions(actions, outputs)

            results = internals.step_env(for_env)
            if results is None:
                steps, rollout = 0, self._reset(policy)
                continue
            observations, rewards, terminated, truncated, infos = results
            steps += rollout.add_results(policy.observe(observations), rewards, infos)
            if quota:
                quota.steps += int(np.count_nonzero(quota.counts & rollout.have_stepped()))

            for env in np.logical_or(terminated, truncated).nonzero()[0].tolist():
                if rollout.has_stepped(env) and quota and not quota.counts[env]:
                    rollout.begin_episode(env)
                elif rollout.has_stepped(env):
                    # Callbacks get lists, as they do from the stock loop, and may edit them.
                    episode = rollout.finish(env, as_arrays=runner.episodes_to_numpy and not call_back)
                    episode.is_terminated, episode.is_truncated = terminated[env], truncated[env]
                    if call_back:
                        internals.call_on_episode_end(env, episode)
                        if runner.episodes_to_numpy:
                            episode.to_numpy()
                    done[quota.finish(env) if quota else len(done)] = episode

        finished, unfinished = [done[rank] for rank in sorted(done)], []
        if num_episodes is None and not (quota and quota.is_spent):
            unfinished = rollout.cut(runner.episodes_to_numpy)
            self._rollout = rollout
        internals.record_sample(steps, finished, unfinished)
        return finished + unfinished

    def _reset(self, policy: BatchedPolicy) -> Rollout:
        observations, infos = self._internals.reset_env()
        maker = EpisodeMaker(policy.observation_space, self._runner.env.single_action_space)
        lookback = self._runner.config.episode_lookback_horizon
        return Rollout(maker, policy.observe(observations), infos, lookback)
