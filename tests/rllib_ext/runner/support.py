"""Environments, and the comparison with RLlib's own runner."""

import gymnasium as gym
import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics.stats import StatsBase

from rllib_ext import BatchedEnvRunner
from rllib_ext._upstream.sampling import CheckedSingleAgentRunner

SMALL_MODEL = {"fcnet_hiddens": [16]}
MIXED_SAMPLES = [
    {"num_timesteps": 50},
    {"num_timesteps": 1},
    {"num_timesteps": 0},
    {"num_timesteps": 7, "explore": False},
    {"num_timesteps": 200},
    {"num_timesteps": 30, "force_reset": True},
    {"num_timesteps": 40},
    {"num_timesteps": 40},
]


class Wander(gym.Env):
    """Nested observations and actions, both kinds of ending, and infos that come and go."""

    observation_space = spaces.Dict(
        place=spaces.Box(-np.inf, np.inf, (2,), np.float64),
        pair=spaces.Tuple((spaces.Discrete(3), spaces.MultiDiscrete([2, 4]))),
    )
    action_space = spaces.Dict(
        move=spaces.Box(-2.0, 5.0, (2,)),
        pair=spaces.Tuple((spaces.Discrete(3), spaces.MultiDiscrete([2, 4]))),
    )

    def __init__(self, config=None):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.place = 0, self.np_random.normal(size=2)
        return {"place": self.place, "pair": (0, np.zeros(2, int))}, {"start": self.place}

    def step(self, action):
        self.steps += 1
        self.place = self.place + action["move"]
        info = {"steps": self.steps, "deep": {"word": "odd"}} if self.steps % 2 else {}
        observation = {"place": self.place, "pair": action["pair"]}
        return observation, self.place[0], self.np_random.random() < 0.15, self.steps == 8, info


def short_pendulum(_):
    return gym.make("Pendulum-v1", max_episode_steps=9)


def small_config(env="CartPole-v1", config_class=PPOConfig, **runner_settings):
    return (
        config_class()
        .environment(env)
        .env_runners(**{"num_env_runners": 0, "num_envs_per_env_runner": 4, **runner_settings})
        .rl_module(model_config=SMALL_MODEL)
        .debugging(seed=3)
    )


def transcript(runner_class, config, samples):
    """What a new runner returns and logs for these calls, with new weights before each."""
    runner = runner_class(config=config)
    runner.env.action_space.seed(0)
    results = []
    for number, arguments in enumerate(samples, start=1):
        with torch.no_grad():
            next(runner.module.parameters()).add_(0.01)
        weights = runner.module.get_state()
        runner.set_state(
            {"rl_module": weights, "weights_seq_no": number, "num_env_steps_sampled_lifetime": 100 * number}
        )
        results.append((runner.sample(**arguments), repeatable_metrics(runner.get_metrics())))
    runner.stop()
    return runner, results


def repeatable_metrics(metrics):
    about_time = ("time", "duration", "connector", "env_to_module")
    return {
        path: value.peek() if isinstance(value, StatsBase) else value
        for path, value in tree.flatten_with_path(metrics)
        if path[0] != "sample" and not any(word in path[0].replace("lifetime", "") for word in about_time)
    }


def assert_same_as_stock(config, samples=MIXED_SAMPLES, *, reason=None, dtypes=True, oracle=None):
    if config.env in (Wander, short_pendulum):
        # The stock runner fails on these: a deterministic Box action's log-probability has another shape.
        samples = [{**arguments, "explore": True} for arguments in samples]
    # Stock takes the first episodes to end, so for whole ones the oracle is its loop under a quota.
    is_whole = config.batch_mode == "complete_episodes" or any("num_episodes" in one for one in samples)
    oracle = oracle or (CheckedSingleAgentRunner if is_whole else SingleAgentEnvRunner)
    stock, expected = transcript(oracle, config, samples)
    batched, found = transcript(BatchedEnvRunner, config, samples)
    if reason is None:
        assert batched.stock_loop_reason is None
    else:
        assert reason in batched.stock_loop_reason
    our_ids = {}
    for (stock_episodes, stock_metrics), (episodes, metrics) in zip(expected, found, strict=True):
        for theirs, ours in zip(stock_episodes, episodes, strict=True):
            assert_same_episode(theirs, ours, dtypes)
            assert our_ids.setdefault(theirs.id_, ours.id_) == ours.id_
        np.testing.assert_equal(metrics, stock_metrics)
    assert len(set(our_ids.values())) == len(our_ids) > 0
    return stock, batched


def assert_same_episode(expected, found, dtypes=True):
    found.validate()
    for name in ("t_started", "t", "is_terminated", "is_truncated", "is_numpy", "custom_data"):
        assert getattr(found, name) == getattr(expected, name), name
    assert (found.observation_space, found.action_space) == (
        expected.observation_space,
        expected.action_space,
    )
    assert (found.get_duration_s() > 0) == (expected.get_duration_s() > 0)
    theirs, ours = buffers(expected), buffers(found)
    assert ours.keys() == theirs.keys()
    for name, buffer in ours.items():
        assert (buffer.lookback, buffer.finalized) == (theirs[name].lookback, theirs[name].finalized), name
        assert buffer.space == theirs[name].space, name
        tree.assert_same_structure(buffer.data, theirs[name].data, check_types=False)
        for value, wanted in zip(tree.flatten(buffer.data), tree.flatten(theirs[name].data), strict=True):
            np.testing.assert_array_equal(np.asarray(value), np.asarray(wanted), name, strict=dtypes)


def buffers(episode):
    names = ("observations", "infos", "actions", "rewards")
    return {name: getattr(episode, name) for name in names} | episode.extra_model_outputs
