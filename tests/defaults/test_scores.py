"""A reported score is the true one. Half of these episodes take 1 step and half 19, so the mean is 10."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ext import BatchedEnvRunner, use_batching, use_envpool, use_spaces
from rllib_ext.quota import Quota
from tests.defaults.support import Scripted
from tests.rllib_ext.spaces.support import built, small

pytestmark = pytest.mark.usefixtures("local_ray")


class ShortOrLong(gym.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice([1, 19])
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), 1.0, self.left == 0, False, {}


class OwnRunner(SingleAgentEnvRunner):
    pass


def alone(config):
    config.environment(make_multi_agent(ShortOrLong))
    return config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")


RUNNERS = {
    "batched": use_batching,
    "batched, on the stock loop": lambda config: use_batching(
        config.callbacks(on_episode_step=lambda **_: None)
    ),
    "use_spaces": use_spaces,
    "a runner of one's own": lambda config: use_spaces(config.env_runners(env_runner_cls=OwnRunner)),
    "multi-agent": lambda config: use_spaces(alone(config)),
    "multi-agent, batched": lambda config: use_batching(alone(config)),
}


def config_for(name, **evaluation):
    config = small(env=ShortOrLong).env_runners(num_envs_per_env_runner=32, rollout_fragment_length="auto")
    config.training(train_batch_size_per_learner=64).reporting(metrics_num_episodes_for_smoothing=1000)
    return RUNNERS[name](config.evaluation(**evaluation))


def own_runner_of(algorithm):
    return algorithm.eval_env_runner or algorithm.env_runner


@pytest.mark.parametrize("name", RUNNERS)
def test_an_evaluation_of_few_episodes_on_many_envs_is_unbiased(name):
    ended = []
    config = config_for(name).callbacks(on_episode_end=lambda episode, **_: ended.append(len(episode)))
    with built(config) as algorithm:
        results = [algorithm.evaluate()["env_runners"] for _ in range(12)]
    assert [one["num_episodes"] for one in results] == [10] * 12
    assert np.mean([one["episode_return_mean"] for one in results]) == pytest.approx(10, abs=2.5)
    assert len(ended) == 120
    assert sum(ended) == sum(one["num_env_steps_sampled"] for one in results)
    assert np.mean(ended[-10:]) == pytest.approx(results[-1]["episode_return_mean"])


@pytest.mark.parametrize("name", ["batched", "use_spaces", "multi-agent"])
@pytest.mark.parametrize("interval", [None, 1])
def test_an_evaluation_by_timesteps_waits_for_the_episodes_that_it_began(name, interval):
    evaluation = {"evaluation_duration": 160, "evaluation_duration_unit": "timesteps"}
    with built(config_for(name, evaluation_interval=interval, **evaluation)) as algorithm:
        result = algorithm.evaluate()["env_runners"]
        assert sum(map(len, algorithm.env_runner.sample(num_timesteps=64))) < 96
    assert result["episode_return_mean"] == pytest.approx(10, abs=3.5)
    assert result["episode_return_mean"] * result["num_episodes"] == pytest.approx(
        result["num_env_steps_sampled"]
    )


@pytest.mark.parametrize("use", [use_batching, use_spaces])
def test_an_evaluation_by_timesteps_ends_where_no_episode_does(use):
    config = small(env=Scripted, length=None).env_runners(num_envs_per_env_runner=4)
    config.evaluation(evaluation_interval=1, evaluation_duration=40, evaluation_duration_unit="timesteps")
    with built(use(config)) as algorithm:
        assert algorithm.evaluate()["env_runners"]["num_env_steps_sampled"] == 40


def test_remote_evaluation_runners_are_unbiased_too():
    config = config_for(
        "batched", evaluation_num_env_runners=2, evaluation_duration=64, evaluation_interval=1
    )
    with built(config) as algorithm:
        result = algorithm.evaluate()["env_runners"]
    assert (result["num_episodes"], result["episode_return_mean"]) == (64, pytest.approx(10, abs=3.5))


@pytest.mark.parametrize("name", ["batched", "use_spaces"])
def test_training_on_whole_episodes_sees_long_ones_and_new_starts(name):
    with built(config_for(name).env_runners(batch_mode="complete_episodes")) as algorithm:
        episodes = [episode for _ in range(8) for episode in algorithm.env_runner.sample()]
    assert np.mean(list(map(len, episodes))) == pytest.approx(10, abs=1.7)
    assert len({episode.get_observations(0).item() for episode in episodes}) == len(episodes) == 256


def test_a_pool_of_64_scores_a_policy_as_one_env_does():
    """An untrained policy keeps the pole up for about 22 steps, and the first ten of 64 to fall for 11."""
    with built(use_envpool(small(), "CartPole-v1", num_envs=64)) as algorithm:
        scores = [algorithm.evaluate()["env_runners"]["episode_return_mean"] for _ in range(30)]
    alone = BatchedEnvRunner(config=use_envpool(small(), "CartPole-v1", num_envs=1))
    assert np.mean(scores) == pytest.approx(np.mean(list(map(len, alone.sample(num_episodes=300)))), abs=3)


def test_only_the_games_that_count_are_scored():
    config = PPOConfig().env_runners(num_env_runners=0).debugging(seed=0)
    runner = BatchedEnvRunner(config=use_envpool(config, "Breakout-v5", num_envs=4, max_episode_steps=5))
    assert (
        len(runner.sample(num_episodes=2, random_actions=True))
        == runner.get_metrics()["num_games"].peek()
        == 2
    )


def test_a_quota_ranks_episodes_by_their_beginning():
    quota = Quota(2, episodes=3)
    assert [quota.finish(1), quota.finish(1)] == [1, 2]
    assert (quota.counts.tolist(), quota.is_met) == ([True, False], False)
    assert (quota.finish(0), quota.is_met) == (0, True)


@pytest.mark.parametrize("use", [use_batching, use_spaces])
def test_lengths_and_returns_span_chunks_whatever_the_learner_does_to_them(use):
    with built(use(small(env=Scripted, length=100))) as algorithm:
        result = [algorithm.train() for _ in range(3)][-1]["env_runners"]
    assert (result["episode_len_mean"], result["episode_return_mean"]) == (100, 100)


@pytest.mark.parametrize("use", [use_batching, use_spaces])
def test_a_runner_keeps_little_of_a_long_episode(use):
    with built(use(small(env=Scripted, length=700))) as algorithm:
        runner = algorithm.env_runner
        for _ in range(699):
            runner.sample(num_timesteps=1)
        assert not runner._ongoing_episodes_for_metrics and sum(map(len, runner._earlier.values())) < 300
        runner.sample(num_timesteps=1)
        assert runner.get_metrics()["episode_return_mean"].peek() == 700
