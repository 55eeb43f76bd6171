"""What the stored files hold. They name things in this module, so none may be renamed or removed."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, OneOf, Sequence, Text

from rl_bridges import BoundedSequence
from rl_bridges.wrappers import FlattenObservation, PadObservation
from tests.spaces.catalogue import sample

MAX_LEN = 4
SIZES = {"width": 4, "image_channels": 2, "image_features": 4}


class Lamp(gym.Space):
    def contains(self, x):
        return x in ("off", "on")


def lamp_space(space):
    return Discrete(2)


def encode_lamp(space, value):
    return int(value == "on")


def decode_lamp(space, index):
    return ("off", "on")[index]


KNOWN = Dict(
    others=Sequence(Dict(kind=Discrete(3, start=1), pos=Box(1, 9, (2,)))),
    view=Box(0, 255, (4, 6, 3), np.uint8),
    say=Text(3, charset="ab"),
    map=Graph(Discrete(2), Discrete(2)),
    either=OneOf([Discrete(2), BoundedSequence(Box(1, 2, ()), 2)]),
)


class World(gym.Env):
    def __init__(self, config=None):
        self.observation_space = Dict(KNOWN.spaces, lamp=Lamp())
        self.action_space = Sequence(Box(10, 20, ()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return sample(KNOWN, self.np_random) | {"lamp": decode_lamp(None, self.np_random.integers(2))}, {}

    def step(self, action):
        return self.reset()[0], float(len(action)), self.np_random.random() < 0.2, False, {}


class Yard(gym.Env):
    """Numbers far from zero, so that statistics matter. With `lists`, some are in a Sequence."""

    action_space = Discrete(3)

    def __init__(self, config=None):
        crates = {"crates": Sequence(Dict(kind=Discrete(2), mass=Box(40, 60, (2,))))}
        lists = (config or {}).get("lists", True)
        self.observation_space = Dict(
            gate=Discrete(2), fuel=Box(900, 1100, (1,)), **(crates if lists else {})
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return sample(self.observation_space, self.np_random), {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}


def flat_yard():
    return FlattenObservation(Yard(), MAX_LEN)


def padded_yard():
    return PadObservation(Yard(), MAX_LEN)


def check_and_flatten(env=None, spaces=None, device=None):
    from rllib_ext import FlattenObservations, ValidateObservations

    return [ValidateObservations(), FlattenObservations(max_len=MAX_LEN)]
