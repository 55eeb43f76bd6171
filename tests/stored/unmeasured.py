"""The script behind files whose statistics skip a part, or have an empty one. It never changes."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence

from rl_bridges.roles import IndexOf, Rows

KEYWORDS = {
    "roles": {"goods": Rows("packed", "prices")},
    "action_roles": IndexOf("goods"),
    "max_len": 3,
    "normalize": True,
    "encoder_kwargs": {"width": 4, "hidden_sizes": [4]},
}


class Market(gym.Env):
    """One column of its Rows holds flags, and its customers have no features."""

    observation_space = Dict(
        customers=Sequence(Box(0, 1, (0,))),
        money=Box(100, 200, (2,)),
        packed=MultiBinary(4),
        prices=Box(10, 20, (4,)),
    )
    action_space = Discrete(4)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        return {
            "customers": (np.zeros(0, np.float32),) * random.integers(4),
            "money": np.float32(random.uniform(100, 200, 2)),
            "packed": np.int8(random.random(4) < 0.3),
            "prices": np.float32(random.uniform(10, 20, 4)),
        }, {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.3, False, {}


def starts():
    return [Market().reset(seed=seed)[0] for seed in range(16)]
