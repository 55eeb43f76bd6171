"""The script behind files whose masked components release 0.2 filled up to the widest. It never changes."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete

import rllib_ext
from tests.rllib_ext.spaces.support import small
from tests.stored.choosing import SIZES

WIDTHS = [2, 3, 200, 2]
FIRSTS = np.cumsum([0, *WIDTHS[:-1]])


class Dials(gym.Env):
    observation_space = Dict(action_mask=MultiBinary(sum(WIDTHS)), noise=Box(0, 1, (2,)))
    action_space = MultiDiscrete(WIDTHS)

    def __init__(self, config=None):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.mask[FIRSTS + action].all()
        self.steps += 1
        return self.observe(), float(action[1]), self.steps == 4, False, {}

    def observe(self):
        self.mask = np.int8(self.np_random.random(sum(WIDTHS)) < 0.6)
        self.mask[FIRSTS + self.np_random.integers(WIDTHS)] = 1
        return {"action_mask": self.mask, "noise": self.np_random.random(2, np.float32)}


def rllib_config():
    return rllib_ext.use_spaces(small(env=Dials), encoder_kwargs=SIZES, action_mask=True)


def starts():
    return [Dials().reset(seed=seed)[0] for seed in range(16)]
