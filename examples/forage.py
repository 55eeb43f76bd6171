"""A small game with a varying number of entities. It knows nothing of rl-bridges."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

MOST_THINGS = 8
STEPS = 40
MOVES = 0.2 * np.float32([[1, 0], [-1, 0], [0, 1], [0, -1]])
REACH = 0.2
BERRY, THORN = 0, 1


class Forage(gym.Env):
    """Walk to berries (+1) and around thorns (-1). Things vanish when touched, and new ones grow."""

    def __init__(self, config=None):
        thing = Dict(offset=Box(-2, 2, (2,)), kind=Discrete(2))
        self.observation_space = Dict(position=Box(-1, 1, (2,)), things=Sequence(thing))
        self.action_space = Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position = 0, np.zeros(2, np.float32)
        self.places, self.kinds = np.zeros((0, 2), np.float32), np.zeros(0, int)
        for _ in range(self.np_random.integers(1, 5)):
            self.grow()
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.position = np.clip(self.position + MOVES[action], -1, 1)
        touched = np.abs(self.places - self.position).max(1) < REACH
        reward = float(np.where(self.kinds[touched] == BERRY, 1, -1).sum())
        self.places, self.kinds = self.places[~touched], self.kinds[~touched]
        if len(self.kinds) < MOST_THINGS and self.np_random.random() < 0.25:
            self.grow()
        return self.observe(), reward, False, self.time == STEPS, {}

    def grow(self):
        self.places = np.concatenate([self.places, self.np_random.uniform(-1, 1, (1, 2))], dtype=np.float32)
        self.kinds = np.append(self.kinds, THORN if self.np_random.random() < 0.25 else BERRY)

    def observe(self):
        offsets = self.places - self.position
        things = tuple(
            {"offset": offset, "kind": kind} for offset, kind in zip(offsets, self.kinds, strict=True)
        )
        return {"position": self.position.copy(), "things": things}
