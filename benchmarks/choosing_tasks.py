"""The tasks in which a policy acts on what it sees, each with the score of greedy play."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence

from benchmarks.tasks import ROUNDS, Quiz
from rl_bridges.pool import make_vec
from rl_bridges.roles import Ignore, IndexOf, PerItem, Rows

TEST_SEED = 10**6


class MarkedIndex(Quiz):
    """Name the one marked item among 1 to `most`."""

    observation_space = Sequence(Dict(pos=Box(-1, 1, (2,)), marked=Discrete(2)))

    def __init__(self, config=None):
        self.least, self.most = (config or {}).get("items", (1, 16))
        self.action_space = Discrete(self.most)

    def ask(self):
        count = self.np_random.integers(self.least, self.most + 1)
        places = self.np_random.uniform(-1, 1, (count, 2)).astype(np.float32)
        self.answer = self.np_random.integers(count)
        return tuple({"pos": place, "marked": int(i == self.answer)} for i, place in enumerate(places))

    def action_masks(self):
        return np.arange(self.most) < self.count

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.count = len(observation)
        return observation, info

    def step(self, action):
        observation, *rest = super().step(action)
        self.count = len(observation)
        return observation, *rest


class Recolouring(Quiz):
    """Give each of 1 to 50 items the colour that lies `shift` after its own. The reward is the share."""

    observation_space = Dict(shift=Discrete(4), items=Sequence(Discrete(4)))

    def __init__(self, config=None):
        self.least, self.most = (config or {}).get("items", (1, 50))
        is_array = (config or {}).get("as_array")
        self.action_space = MultiDiscrete([4] * self.most) if is_array else Sequence(Discrete(4))

    def ask(self):
        shift, colours = (
            self.np_random.integers(4),
            self.np_random.integers(4, size=self.np_random.integers(self.least, self.most + 1)),
        )
        self.answer = (colours + shift) % 4
        return {"shift": shift, "items": tuple(colours.tolist())}

    def step(self, action):
        self.time += 1
        if isinstance(self.action_space, MultiDiscrete):
            action = action[: len(self.answer)]
        reward = float(np.mean(np.array(action) == self.answer))
        return self.ask(), reward, self.time == ROUNDS, False, {}


class ShortestPath(gym.Env):
    """Walk to the goal in a random connected graph of 6 to 12 nodes, whose edges are 0.5 to 1.5 long."""

    observation_space = Graph(Box(0, 1, (2,)), Box(0.5, 1.5, (1,)))
    action_space = Discrete(12)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, count = self.np_random, self.np_random.integers(6, 13)
        order = rng.permutation(count)
        pairs = [(order[i], order[rng.integers(i)]) for i in range(1, count)]
        pairs += [rng.choice(count, 2, replace=False) for _ in range(count // 2)]
        self.lengths = np.full((count, count), np.inf)
        for one, other in pairs:
            self.lengths[one, other] = self.lengths[other, one] = rng.uniform(0.5, 1.5)
        self.here, self.goal = rng.choice(count, 2, replace=False)
        distances = self.lengths
        for via in range(count):
            distances = np.minimum(distances, distances[:, via, None] + distances[via])
        self.time, self.shortest = 0, distances[self.here, self.goal]
        return self.observe()

    def step(self, action):
        length, self.here, self.time = self.lengths[self.here, action], action, self.time + 1
        assert np.isfinite(length), "no such edge"
        observation, info = self.observe()
        return observation, -float(length), bool(action == self.goal), self.time == 12, info

    def observe(self):
        links = np.argwhere(np.isfinite(self.lengths))
        nodes = np.equal.outer(np.arange(len(self.lengths)), [self.here, self.goal]).astype(np.float32)
        graph = GraphInstance(nodes, self.lengths[tuple(links.T)][:, None].astype(np.float32), links)
        mask = np.zeros(12, bool)
        mask[: len(nodes)] = np.isfinite(self.lengths[self.here])
        return graph, {"action_mask": mask}


Policy = Callable[[list[Any], list[Any]], list[Any]]


def pool_returns(task: str, policy: Policy, count: int = 512) -> np.ndarray:
    """Of the first episode in each of the same `count` envs."""
    pool = make_vec(task, count, seed=TEST_SEED)
    (columns, _), returns, running = pool.reset(), np.zeros(count), np.ones(count, bool)
    while running.any():
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        columns, rewards, terminated, truncated, _ = pool.step(np.array(policy(rows, [{}] * count)))
        returns += rewards * running
        running &= ~(terminated | truncated)
    pool.close()
    return returns


def env_returns(envs: list[gym.Env], policy: Policy) -> np.ndarray:
    latest = {i: env.reset(seed=TEST_SEED + i) for i, env in enumerate(envs)}
    returns = np.zeros(len(envs))
    while latest:
        infos = [
            info | {"action_masks": getattr(envs[i], "action_masks", dict)()}
            for i, (_, info) in latest.items()
        ]
        actions = policy([observation for observation, _ in latest.values()], infos)
        for i, action in zip(list(latest), actions, strict=True):
            observation, reward, terminated, truncated, info = envs[i].step(action)
            returns[i] += reward
            latest[i] = observation, info
            if terminated or truncated:
                del latest[i]
    return returns


def best_value_per_weight(rows, infos):
    return [np.argmax(row["values"] / row["weights"] * row["action_mask"]) for row in rows]


def knapsack_score(policy: Policy, env_config: Any = None) -> float:
    returns = (pool_returns("Knapsack-v1", one).mean() for one in (policy, best_value_per_weight))
    return np.divide(*returns)


def tour_length(policy: Policy, env_config: Any = None) -> float:
    return -pool_returns("TSP-v1", policy).mean()


def quiz_score(cls: type, policy: Policy, env_config: Any = None) -> float:
    return env_returns([cls(env_config) for _ in range(64)], policy).mean() / ROUNDS


def detour(policy: Policy, env_config: Any = None) -> float:
    """The walked length over the shortest. A walk that never arrives counts with its 12 steps."""
    envs = [ShortestPath() for _ in range(256)]
    return -env_returns(envs, policy).sum() / sum(env.shortest for env in envs)


class Task(NamedTuple):
    env: Any
    """An EnvPool id, or a class."""
    score: Callable[..., float]
    unit: str
    steps: int
    gamma: float
    keywords: dict[str, Any]
    """For `use_spaces`. The masked MLP gets them without the roles."""
    env_config: Any = None
    mlp_changes: Any = None
    """To `keywords` and, under "env_config", to that."""
    gae_lambda: float = 0.8
    epochs: int = 2
    mlp_epochs: int = 10
    batch: int = 2048
    minibatch: int = 256
    learning_rate: float = 1e-3


TASKS = {
    "Knapsack": Task(
        "Knapsack-v1",
        knapsack_score,
        "of best value per weight",
        98_304,
        1.0,
        {
            "roles": {"goods": Rows("weights", "values", "packed_items")},
            "action_roles": IndexOf("goods"),
            "action_mask": True,
            "normalize": True,
        },
        gae_lambda=1.0,
        epochs=4,
    ),
    "TSP": Task(
        "TSP-v1",
        tour_length,
        "tour length",
        253_952,
        1.0,
        {
            "roles": {"cities": Rows("coordinates"), "position": IndexOf("cities"), "trajectory": Ignore()},
            "action_roles": IndexOf("cities"),
            "action_mask": True,
            "normalize": True,
        },
        gae_lambda=0.9,
        mlp_epochs=2,  # with 10, too, an MLP's tours stay random
    ),
    "MarkedIndex": Task(
        MarkedIndex,
        partial(quiz_score, MarkedIndex),
        "share right",
        28_672,
        0.0,
        {"max_len": 16, "action_roles": IndexOf("")},
        mlp_changes={"action_mask": "env.action_masks"},
    ),
    "ShortestPath": Task(
        ShortestPath,
        detour,
        "length over the shortest",
        24_576,
        1.0,
        {"max_len": {"nodes": 12, "edges": 34}, "action_roles": IndexOf("nodes"), "action_mask": True},
    ),
    "Recolouring": Task(
        Recolouring,
        partial(quiz_score, Recolouring),
        "share right",
        49_152,
        0.0,
        {"max_len": 50, "action_roles": PerItem("items")},
        mlp_changes={"env_config": {"as_array": True}},
    ),
}
