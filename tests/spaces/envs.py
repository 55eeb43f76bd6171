import gymnasium as gym
import numpy as np

from tests.spaces.catalogue import sample


class SampledEnv(gym.Env):
    """Returns random values of any space. `observed(key)` rebuilds the one whose info held that key."""

    def __init__(self, observation_space, action_space=None, length=7):
        self.observation_space = observation_space
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.length, self.actions = length, []

    def observed(self, key):
        return sample(self.observation_space, np.random.default_rng(int(key)))

    def observe(self):
        key = int(self.np_random.integers(2**24))
        return self.observed(key), {"key": key}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        observation, info = self.observe()
        return observation, 1.0, self.t == self.length, False, info


class Sampled(gym.Env):
    """Takes its spaces from an env config, and ends its episodes at random."""

    def __init__(self, config):
        self.observation_space, self.action_space = config["observations"], config["actions"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return sample(self.observation_space, self.np_random), {}

    def step(self, action):
        return self.reset()[0], 1.0, self.np_random.random() < 0.3, False, {}
