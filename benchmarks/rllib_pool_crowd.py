"""A variable-length env that costs almost nothing itself."""

import copy
from typing import Any

import gymnasium as gym
from gymnasium import spaces

MAX_OTHERS = 32
ENTITY = spaces.Dict(kind=spaces.Discrete(4), position=spaces.Box(-1, 1, (2,)), speed=spaces.Box(0, 1, (1,)))


class Crowd(gym.Env):
    observation_space = spaces.Dict(own=spaces.Box(-1, 1, (4,)), others=spaces.Sequence(ENTITY))
    action_space = spaces.Discrete(4)

    def __init__(self, config: Any = None) -> None:
        entity, own = copy.deepcopy((ENTITY, self.observation_space["own"]))
        entity.seed(0)
        own.seed(0)
        self.own, self.others = own.sample(), tuple(entity.sample() for _ in range(MAX_OTHERS))
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.observe(), 0.0, False, self.steps == 100, {}

    def observe(self) -> dict[str, Any]:
        return {"own": self.own, "others": self.others[: self.np_random.integers(1, MAX_OTHERS + 1)]}
