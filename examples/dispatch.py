"""A machine with a queue of jobs, and a dispatcher's rule. It knows nothing of rl-bridges."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

MOST_JOBS, STEPS = 12, 30


class Dispatch(gym.Env):
    """Choose the next job. Each one that waits meanwhile costs its weight for each minute."""

    observation_space = Dict(jobs=Sequence(Dict(minutes=Box(1, 20, ()), weight=Box(1, 5, ()))))
    action_space = Discrete(MOST_JOBS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.jobs = 0, []
        self.arrive(self.np_random.integers(4, MOST_JOBS + 1))
        return {"jobs": tuple(self.jobs)}, {}

    def step(self, action):
        self.time, job = self.time + 1, self.jobs.pop(action)
        cost = job["minutes"] * sum(one["weight"] for one in self.jobs)
        self.arrive(self.np_random.integers(2) if self.time < STEPS else 0)
        return {"jobs": tuple(self.jobs)}, -float(cost) / 1000, not self.jobs, False, {}

    def arrive(self, count):
        for minutes, weight in self.np_random.uniform(1, [20, 5], (count, 2)).astype(np.float32):
            self.jobs.append({"minutes": np.array(minutes), "weight": np.array(weight)})


def most_weight_per_minute(obs, info=None):
    return int(np.argmax([job["weight"] / job["minutes"] for job in obs["jobs"]]))


def demonstrate(rule, steps):
    """Plays by the rule, and gives the observations and the actions."""
    env, observations, actions = Dispatch(), [], []
    obs, _ = env.reset(seed=10**6)
    for _ in range(steps):
        observations.append(obs)
        actions.append(rule(obs))
        obs, _, is_over, _, _ = env.step(actions[-1])
        obs = env.reset()[0] if is_over else obs
    return observations, actions
