"""The scripts behind files whose masks release 0.2 read in another way than later ones. They never change."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete

import rllib_ext
from tests.rllib_ext.spaces.support import small
from tests.stored.choosing import SIZES


class Grid(gym.Env):
    """Its mask is joint, and has the shape that rows would have."""

    observation_space = Dict(action_mask=MultiBinary((2, 5)), noise=Box(0, 1, (2,)))
    action_space = MultiDiscrete([2, 5])

    def __init__(self, config=None):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.mask[tuple(action)]
        self.steps += 1
        return self.observe(), 1.0, self.steps == 4, False, {}

    def observe(self):
        self.mask = (self.np_random.permutation(10) < 3).reshape(2, 5).astype(np.int8)
        return {"action_mask": self.mask, "noise": self.np_random.random(2, np.float32)}


# The env, and the keywords beside the sizes.
RUNS = {"ignored": ("Taxi-v3", {}), "joint": (Grid, {"action_mask": True})}


def rllib_config(name):
    env, keywords = RUNS[name]
    return rllib_ext.use_spaces(small(env=env), encoder_kwargs=SIZES, **keywords)


def starts(name):
    env = RUNS[name][0]
    env = gym.make(env) if isinstance(env, str) else env()
    return tuple(map(list, zip(*(env.reset(seed=seed) for seed in range(16)), strict=True)))
