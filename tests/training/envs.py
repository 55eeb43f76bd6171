"""Envs for the command line. They need only Gymnasium."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Cue(gym.Env):
    """Naming the cue earns 1, and the best return is 2. A mask allows it and the next, so a guess earns 1."""

    observation_space, action_space = Box(0, 1000, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.allowed()[action]
        self.steps, reward = self.steps + 1, float(action == self.cue)
        return self.observe(), reward, self.steps == 2, False, {}

    def observe(self):
        self.cue = int(self.np_random.integers(3))
        self.other = (self.cue + self.np_random.integers(1, 3)) % 3
        return np.float32([900 + self.cue])

    def allowed(self):
        return np.isin(np.arange(3), [self.cue, self.other])


class UsualCue(Cue):
    def action_masks(self):
        return self.allowed()


def vector_of_cues():
    return gym.vector.SyncVectorEnv([UsualCue] * 2)


SPACES = {"action_mask": "env.allowed"}


class Aim(gym.Env):
    observation_space, action_space = Box(1, 2, (1,)), Box(0.5, 2.5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = np.float32(self.np_random.uniform(1, 2, 1))
        return self.goal, {}

    def step(self, action):
        return self.goal, -10 * float(abs(action - self.goal)[0]), True, False, {}


def broken():
    return int("a fault of the env's own")
