"""The script behind files with masks that 0.2 read in another way than today. It never changes."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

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


class Lots(gym.Env):
    """Its mask lies within the items of a list, which 0.2 then did not read."""

    observation_space = Dict(
        lots=Sequence(Dict(open=Discrete(2), price=Box(0, 1, ()))), money=Box(0, 1, (2,))
    )
    action_space = Discrete(3)

    def __init__(self, config=None):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        lots = [
            {"open": flag, "price": np.float32(self.np_random.random())}
            for flag in self.np_random.permutation([1, 1, 0])
        ]
        return {"lots": lots, "money": self.np_random.random(2, np.float32)}, {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.3, False, {}


OF_LOTS = {"max_len": 3, "action_mask": "obs.lots.*.open", "action_roles": {}}


def starts(cls=Shop):
    return [cls().reset(seed=seed)[0] for seed in range(16)]
