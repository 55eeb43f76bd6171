"""An env with dependent choices, edges and cut tables. Stored checkpoints name it."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from rl_bridges import LegalList
from rl_bridges.roles import Edges, Given, IndexOf, Rows
from tests.graphs.forms import padded


def fitting_pairs(obs, info):
    return obs["fits"].T[obs["fits"][0] >= 0]


KEYWORDS = {
    "roles": {
        "job": Rows("jobs[:, 1:]", used="jobs[:, 0]"),
        "machine": Rows("machines", columns=2),
        "fits": Edges("job", to="machine"),
    },
    "action_roles": {
        "job": IndexOf("job"),
        "machine": IndexOf("machine", given="job"),
        "speed": Given("job"),
    },
    "action_mask": {"machine": LegalList(fitting_pairs)},
    "normalize": True,
}


class Dispatch(gym.Env):
    """Every episode is the same, so that any greedy player must earn the same."""

    observation_space = Dict(
        jobs=Box(0, 90, (4, 3)), machines=Box(40, 60, (6,)), fits=Box(-1, 3, (2, 12), int)
    )
    action_space = Dict(job=Discrete(4), machine=Discrete(3), speed=Box(0.5, 2, (1,)))

    def __init__(self, config=None):
        self.rng = None

    def reset(self, *, seed=None, options=None):
        self.rng, self.steps = np.random.default_rng(0), 0
        return self.observe(), {}

    def step(self, action):
        assert self.fits[action["job"], action["machine"]] and action in self.action_space
        self.steps, reward = (
            self.steps + 1,
            10 * action["job"] + action["machine"] + float(action["speed"][0]),
        )
        return self.observe(), reward, self.steps == 6, False, {}

    def observe(self):
        rng, used = self.rng, self.rng.permutation([1, 1, 1, 0])
        self.fits = rng.permutation(np.arange(12) < 7).reshape(4, 3) * used[:, None]
        jobs = np.float32(np.c_[used, rng.uniform(0, 90, (4, 2))])
        return {
            "jobs": jobs,
            "machines": np.float32(rng.uniform(40, 60, 6)),
            "fits": padded(np.argwhere(self.fits), 12).T,
        }
