"""The script behind files whose pointers only sum their scores under a joint mask. It never changes."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete

from rl_bridges.roles import IndexOf, Rows

KEYWORDS = {
    "roles": {"job": Rows("jobs"), "machine": Rows("machines")},
    "action_roles": {0: IndexOf("job"), 1: IndexOf("machine")},
    "action_mask": "obs.fits",
}
SIZES = {"width": 4, "hidden_sizes": [4]}


class Shop(gym.Env):
    observation_space = Dict(fits=MultiBinary((4, 3)), jobs=Box(0, 1, (4, 2)), machines=Box(0, 1, (3, 2)))
    action_space = MultiDiscrete([4, 3])

    def __init__(self, config=None):
        self.obs = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {
            key: self.np_random.random(space.shape, np.float32)
            for key, space in self.observation_space.items()
        }
        self.obs["fits"] = np.int8(self.obs["fits"] >= np.median(self.obs["fits"]))
        return self.obs, {}

    def step(self, action):
        assert self.obs["fits"][tuple(action)]
        return self.reset()[0], float(action[0]), self.np_random.random() < 0.3, False, {}


def starts():
    return [Shop().reset(seed=seed)[0] for seed in range(16)]
