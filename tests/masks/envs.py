"""An env that tells its legal actions as real ones do: as lists, or only through its observation."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence

from rl_bridges import LegalList
from rl_bridges.roles import IndexOf, Rows

STEPS = 5


class Counter(gym.Env):
    """A job may be served if its first number is positive. The desk must be the one on duty."""

    def __init__(self, config):
        self.n, self.is_list = config.get("n", 6), config.get("is_list", False)
        self.has_desks = config.get("has_desks", False)
        jobs = Sequence(Box(-1, 1, (2,))) if self.is_list else Box(-1, 1, (self.n, 2))
        self.observation_space = Dict(jobs=jobs, desk=Discrete(3, start=-1))
        self.action_space = (
            MultiDiscrete([self.n, 3], start=[1, -1]) if self.has_desks else Discrete(self.n, start=1)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        chosen = tuple(np.ravel(action).tolist())
        if (chosen if self.has_desks else chosen[0]) not in self.available():
            raise RuntimeError(f"{action} is illegal")
        self.steps, reward = self.steps + 1, float(self.obs["jobs"][chosen[0] - 1][1])
        obs, info = self.observe()
        return obs, reward, self.steps == STEPS, False, info

    def observe(self):
        count = self.np_random.integers(1, self.n + 1) if self.is_list else self.n
        jobs = self.np_random.uniform(-1, 1, (count, 2)).astype(np.float32)
        jobs[self.np_random.integers(count), 0] = 0.5
        self.obs = {"jobs": tuple(jobs) if self.is_list else jobs, "desk": self.np_random.integers(-1, 2)}
        return self.obs, {"legal": self.available()}

    def available(self):
        jobs = open_jobs(self.obs, None)
        return [(job, int(self.obs["desk"])) for job in jobs] if self.has_desks else jobs


def open_jobs(obs, info):
    return [1 + number for number, job in enumerate(obs["jobs"]) if job[0] > 0]


def flags_of_jobs(obs, info):
    return [job[0] > 0 for job in obs["jobs"]]


def flags_of_pairs(obs, info):
    return np.outer(flags_of_jobs(obs, info), np.arange(-1, 2) == obs["desk"])


POINTER = IndexOf("all", start=1)
ROWS = {"roles": {"all": Rows("jobs")}, "action_roles": POINTER}
BY_PART = {
    0: LegalList(lambda obs, info: {job for job, _ in info["legal"]}),
    1: LegalList(lambda o, i: [o["desk"]]),
}
CASES = {
    "a function": ({}, {"action_mask": flags_of_jobs}),
    "a function for pairs": ({"has_desks": True}, {"action_mask": flags_of_pairs}),
    "a function for Rows": ({}, ROWS | {"action_mask": lambda obs, info: obs["jobs"][:, 0] > 0}),
    "a list in the info": ({}, {"action_mask": LegalList("info.legal")}),
    "a list from a method": ({}, ROWS | {"action_mask": LegalList("env.available")}),
    "a list of pairs": ({"has_desks": True}, {"action_mask": LegalList("info.legal")}),
    "a list for each part": (
        {"has_desks": True},
        ROWS | {"action_roles": {0: POINTER}, "action_mask": BY_PART},
    ),
    "a list for a list": (
        {"is_list": True},
        {"action_roles": IndexOf("jobs", start=1), "action_mask": LegalList(open_jobs)},
    ),
}
BY_THE_PAIR = CASES["a list of pairs"][1]
MISNAMED = {"action_mask": LegalList("info.allowed")}


def with_desks():
    return Counter({"has_desks": True})


def played(config, count, seed=0):
    """Gives observations, infos with the method's result, and the legal actions."""
    env = Counter(config)
    steps = [env.reset(seed=seed + number) for number in range(count)]
    return [obs for obs, _ in steps], [info | {"available": info["legal"]} for _, info in steps]


def are_legal(actions, infos):
    plain = (tuple(one.tolist()) if np.ndim(one) else int(one) for one in actions)
    return all(action in info["legal"] for action, info in zip(plain, infos, strict=True))
