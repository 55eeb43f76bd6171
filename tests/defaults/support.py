import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from tianshou.env import DummyVectorEnv

import tianshou_ext

SMALL = {"encoder_kwargs": {"hidden_sizes": [8], "width": 8}}


class Scripted(gym.Env):
    """Shows `observe(step)`, pays `pay(step)`, ends every `length` steps, and keeps its actions."""

    def __init__(self, config=None):
        self.config = config = config or {}
        self.observation_space = config.get("observations", Box(-np.inf, np.inf, (2,)))
        self.action_space = config.get("actions", Discrete(2))
        self.received, self.time = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        self.received.append(action)
        self.time += 1
        reward = self.config.get("pay", lambda step: 1.0)(len(self.received))
        observation, info = self.observe()
        return observation, reward, self.time == self.config.get("length", 4), False, info

    def observe(self):
        step = len(self.received)
        observation = self.config.get("observe", lambda step: np.zeros(2, np.float32))(step)
        return observation, self.config.get("info", lambda step: {})(step)


def scripted_envs(config, count=2, **keywords):
    return tianshou_ext.use_spaces(DummyVectorEnv([lambda: Scripted(config)] * count), **keywords)


def received_in(envs):
    return [action for actions in envs.get_env_attr("received") for action in actions]


def received_by(algorithm):
    return [action for env in algorithm.env_runner.env.unwrapped.envs for action in env.unwrapped.received]
