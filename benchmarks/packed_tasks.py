"""Envs whose lists vary widely, and the training of each framework on them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import DQN, PPO
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from benchmarks.choosing_runs import BATCH, DQN_BATCH, ENVS, HIDDEN, MINIBATCH, STEPS_PER_UPDATE

EPOCHS = 4
EPISODE = 50
UNEVEN = (400, *[3, 4, 5, 6, 7] * 19, 6, 6, 6, 7)
"""A hundred steps have 900 jobs."""


@cache
def queues(lengths: tuple[int, ...], fields: int) -> list[dict]:
    rng = np.random.default_rng(0)
    return [
        {"clock": rng.random(2, np.float32), "jobs": tuple(rng.random((length, fields), np.float32))}
        for length in rng.permutation(lengths)
    ]


class Queue(gym.Env):
    """Hands out prepared queues in turn, which costs next to nothing. The reward is a job's first field."""

    def __init__(self, config):
        lengths, fields = config["lengths"], config.get("fields", 8)
        self.observation_space = Dict(clock=Box(0, 1, (2,)), jobs=Sequence(Box(0, 1, (fields,))))
        self.action_space, self.queues, self.at = Discrete(max(lengths)), queues(lengths, fields), None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.at = 0, self.np_random.integers(len(self.queues)) if self.at is None else self.at
        return self.following(), {}

    def step(self, action):
        self.steps, reward = self.steps + 1, float(self.queues[self.at]["jobs"][action][0])
        return self.following(), reward, self.steps == EPISODE, False, {}

    def following(self):
        self.at = (self.at + 1) % len(self.queues)
        return self.queues[self.at]


class Training(NamedTuple):
    iterate: Callable[[], int]
    """It samples and learns once, and gives the number of steps."""
    stored: Callable[[], tuple[Any, int]]
    """It gives what holds the steps, and their number."""
    close: Callable[[], None]


def in_rllib(name: str, env: type, env_config: dict, capacity: int = 100_000, **keywords) -> Training:
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    if name == "PPO":
        config = PPOConfig().training(
            train_batch_size_per_learner=BATCH, minibatch_size=MINIBATCH, num_epochs=EPOCHS
        )
    else:
        config = DQNConfig().training(train_batch_size_per_learner=DQN_BATCH)
        config.training(replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": capacity})
        config.env_runners(rollout_fragment_length=STEPS_PER_UPDATE // ENVS)
        config.reporting(min_sample_timesteps_per_iteration=BATCH, min_time_s_per_iteration=0)
    config.environment(env, env_config=env_config).debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS)
    config.rl_module(model_config={"fcnet_hiddens": HIDDEN, "fcnet_activation": "relu"})
    algorithm, steps = rllib_ext.use_spaces(rllib_ext.use_batching(config), **keywords).build_algo(), [0]

    def iterate() -> int:
        steps.append(int(algorithm.train()["num_env_steps_sampled_lifetime"]))
        return steps[-1] - steps[-2]

    def stored() -> tuple[Any, int]:
        if name == "DQN":
            return algorithm.local_replay_buffer._stored, len(algorithm.local_replay_buffer)
        learner, episodes = algorithm.learner_group._learner, algorithm.env_runner.sample(num_timesteps=BATCH)
        batch = learner.batch_of(episodes, learner._learner_connector.connectors)["default_policy"]
        return {
            key: np.asarray(column.detach() if torch.is_tensor(column) else column)
            for key, column in batch.items()
        }, sum(map(len, episodes))

    return Training(iterate, stored, algorithm.stop)


def in_tianshou(name: str, env: type, env_config: dict, capacity: int = 100_000, **keywords) -> Training:
    torch.manual_seed(0)
    (raw := DummyVectorEnv([partial(env, env_config)] * ENVS)).seed(0)
    envs = tianshou_ext.use_spaces(raw, **keywords)
    algorithm = tianshou_ext.make_algorithm(
        {"PPO": PPO, "DQN": DQN}[name], envs, encoder_kwargs={"hidden_sizes": HIDDEN}
    )
    buffer = tianshou_ext.VectorReplayBuffer(BATCH if name == "PPO" else capacity, ENVS)
    (collector := tianshou_ext.BatchedCollector(algorithm, envs, buffer)).reset()

    def iterate() -> int:
        with policy_within_training_step(algorithm.policy):
            if name == "PPO":
                collector.reset_buffer(keep_statistics=True)
                collector.collect(n_step=BATCH)
                algorithm.update(buffer=buffer, batch_size=MINIBATCH, repeat=EPOCHS)
            for _ in range(BATCH // STEPS_PER_UPDATE) if name == "DQN" else ():
                collector.collect(n_step=STEPS_PER_UPDATE)
                algorithm.update(buffer=buffer, sample_size=DQN_BATCH)
        return BATCH

    return Training(iterate, lambda: (buffer._meta, len(buffer)), collector.close)


FRAMEWORKS = {"RLlib": in_rllib, "Tianshou": in_tianshou}
