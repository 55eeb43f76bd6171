"""The envs of the space and learning benchmarks."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence

ROUNDS = 16


def entity_space(entity: gym.Space | None = None) -> Dict:
    entity = entity or Dict(pos=Box(-1, 1, (2,)), hp=Box(0, 1, (1,)), kind=Discrete(4))
    return Dict(me=Box(-1, 1, (4,)), others=Sequence(entity))


def entity_observations(count: int, most: int, entity: gym.Space | None = None) -> list[dict]:
    """Observations with 1 to `most` entities."""
    space, rng = entity_space(entity), np.random.default_rng(0)
    space.seed(0)
    entity = space["others"].feature_space
    return [
        {
            "me": space["me"].sample(),
            "others": tuple(entity.sample() for _ in range(rng.integers(1, most + 1))),
        }
        for _ in range(count)
    ]


class Replay(gym.Env):
    """Returns prepared observations, so that the env itself costs next to nothing."""

    def __init__(self, config):
        self.observation_space, self.observations = config["space"], config["observations"]
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.first = 0, int(self.np_random.integers(len(self.observations)))
        return self.observations[self.first], {}

    def step(self, action):
        self.time += 1
        return (
            self.observations[(self.first + self.time) % len(self.observations)],
            1.0,
            self.time == 100,
            False,
            {},
        )


class Quiz(gym.Env):
    """Each step asks a new question with four answers. The right one earns 1."""

    action_space = Discrete(4)
    max_len: int

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.ask(), {}

    def step(self, action):
        self.time += 1
        reward = float(action == self.answer)
        return self.ask(), reward, self.time == ROUNDS, False, {}


class MarkedItem(Quiz):
    """Name the quadrant of the one marked item among 1 to 16."""

    observation_space = Sequence(Dict(pos=Box(-1, 1, (2,)), marked=Discrete(2)))
    max_len = 16

    def ask(self):
        places = self.np_random.uniform(-1, 1, (self.np_random.integers(1, 17), 2)).astype(np.float32)
        marked = self.np_random.integers(len(places))
        self.answer = 2 * int(places[marked, 0] > 0) + int(places[marked, 1] > 0)
        return tuple({"pos": place, "marked": int(i == marked)} for i, place in enumerate(places))


class MarkedNeighbour(Quiz):
    """In a ring of 5 to 8 nodes, name the colour of the one that the marked node points to.

    The other nodes show every colour, so without the edges a guess is right about a third of the time.
    """

    observation_space = Graph(Discrete(5), Discrete(1))
    max_len = 8

    def ask(self):
        rng = self.np_random
        nodes = rng.permutation(np.concatenate([np.arange(5), rng.integers(4, size=rng.integers(4))]))
        ring = rng.permutation(len(nodes))
        links = np.stack([ring, np.roll(ring, -1)], 1)
        self.answer = nodes[links[nodes[ring] == 4, 1]].item()
        return GraphInstance(nodes, np.zeros(len(nodes), int), links)


class NearestItem(Quiz):
    """Name the colour of the item that is nearest to `me`, among 2 to 12."""

    observation_space = Dict(
        me=Box(-1, 1, (2,)), items=Sequence(Dict(pos=Box(-1, 1, (2,)), colour=Discrete(4)))
    )
    max_len = 12

    def ask(self):
        rng = self.np_random
        me, *places = rng.uniform(-1, 1, (1 + rng.integers(2, 13), 2)).astype(np.float32)
        colours = rng.integers(4, size=len(places))
        self.answer = colours[np.square(places - me).sum(1).argmin()]
        return {
            "me": me,
            "items": tuple({"pos": p, "colour": c} for p, c in zip(places, colours, strict=True)),
        }


class GoalId(Quiz):
    """Name the colour of the item, among 2 to 12, whose id of 32 equals `goal`."""

    observation_space = Dict(goal=Discrete(32), items=Sequence(Dict(id=Discrete(32), colour=Discrete(4))))
    max_len = 12

    def ask(self):
        rng = self.np_random
        ids = rng.permutation(32)[: rng.integers(2, 13)]
        colours, wanted = rng.integers(4, size=len(ids)), rng.integers(len(ids))
        self.answer = colours[wanted]
        return {
            "goal": ids[wanted],
            "items": tuple({"id": i, "colour": c} for i, c in zip(ids, colours, strict=True)),
        }


class KeysAndDoors(Quiz):
    """Name the colour of the one door, among 2 to 8, whose lock of 16 fits one of 1 to 4 keys."""

    observation_space = Dict(
        keys=Sequence(Discrete(16)), doors=Sequence(Dict(lock=Discrete(16), colour=Discrete(4)))
    )
    max_len = 8

    def ask(self):
        rng = self.np_random
        shapes, count = rng.permutation(16), rng.integers(2, 9)
        locks, colours, wanted = shapes[:count], rng.integers(4, size=count), rng.integers(count)
        self.answer = colours[wanted]
        keys = rng.permutation([locks[wanted], *shapes[count : count + rng.integers(4)]])
        return {
            "keys": tuple(keys),
            "doors": tuple({"lock": s, "colour": c} for s, c in zip(locks, colours, strict=True)),
        }
