"""Envs that refuse an illegal action, with every shape of mask and role. They know nothing of the product.

The files in tests/stored use some of them, so none may be renamed or changed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import TaxiEnv
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Tuple,
)

from rl_bridges.roles import IndexOf, PerItem, Rows

SLOTS, STEPS = 4, 5


def ones(mask, start=0):
    return {start + int(i) for i in np.flatnonzero(mask)}


class Case(NamedTuple):
    actions: Any
    mask: Any
    """Its space. A Sequence has one entry for each item."""
    legal: Callable
    """From the mask and the used slots to the legal values of each independent choice."""
    values: Callable = lambda action: np.ravel(action).tolist()
    """Of those choices."""
    roles: Any = None
    items: str = "list"


def per_item(action):
    return [int(one) for one in action]


THINGS = IndexOf("things")
CASES = {
    "one choice": Case(Discrete(5, start=-2), MultiBinary(5), lambda m, _: [ones(m, -2)]),
    "floats": Case(Discrete(3), Box(0, 1, (3,)), lambda m, _: [ones(m)]),
    "end to end": Case(
        MultiDiscrete([2, 3, 2]), MultiBinary(7), lambda m, _: [ones(m[:2]), ones(m[2:5]), ones(m[5:])]
    ),
    "rows": Case(
        MultiDiscrete([3, 2, 3], start=[1, 0, -1]),
        MultiBinary((3, 3)),
        lambda m, _: [ones(m[0], 1), ones(m[1, :2]), ones(m[2], -1)],
    ),
    "a tuple of masks": Case(
        MultiDiscrete([2, 3]),
        Tuple([MultiBinary(2), MultiDiscrete([2] * 3)]),
        lambda m, _: list(map(ones, m)),
    ),
    "joint": Case(
        Box(1, np.array([3, 4]), dtype=np.int32),
        MultiBinary((3, 4)),
        lambda m, _: [{(i + 1, j + 1) for i, j in np.argwhere(m).tolist()}],
        lambda action: [tuple(action.tolist())],
    ),
    "bits": Case(MultiBinary(3), MultiBinary(3), lambda m, _: [{0, int(bit)} for bit in m]),
    "in a Dict": Case(
        Dict(values=Discrete(3), push=Box(3, 5, (2,)), tools=MultiDiscrete([2, 3])),
        Dict(values=MultiBinary(3), tools=MultiBinary(5)),
        lambda m, _: [ones(m["values"]), ones(m["tools"][:2]), ones(m["tools"][2:])],
        lambda action: [action["values"], *action["tools"]],
    ),
    "parts end to end": Case(
        Tuple([Discrete(2), Discrete(3, start=5)]), MultiBinary(5), lambda m, _: [ones(m[:2]), ones(m[2:], 5)]
    ),
    "pointer": Case(Discrete(SLOTS), None, lambda _, used: [ones(used)], roles=THINGS),
    "pointer among other choices": Case(
        Discrete(SLOTS + 2, start=-1),
        MultiBinary(SLOTS + 2),
        lambda m, used: [ones(m * [1, *used, 1], -1)],
        roles=THINGS,
    ),
    "pointer with a short mask": Case(
        Discrete(SLOTS), Sequence(Discrete(2)), lambda m, _: [ones(m)], roles=THINGS
    ),
    "pointer to Rows": Case(
        Discrete(SLOTS + 1),
        MultiBinary(SLOTS + 1),
        lambda m, used: [ones(m * [1, *used])],
        roles=IndexOf("things", start=1),
        items="rows",
    ),
    "pointer to a node": Case(
        Discrete(SLOTS), MultiBinary(SLOTS), lambda m, used: [ones(m * used)], roles=THINGS, items="graph"
    ),
    "two pointers": Case(
        MultiDiscrete([SLOTS, 2, SLOTS]),
        MultiBinary(2 * SLOTS + 2),
        lambda m, used: [ones(m[:SLOTS] * used), ones(m[SLOTS:-SLOTS]), ones(m[-SLOTS:] * used)],
        roles={0: THINGS, "2": THINGS},
    ),
    "pointers in a Dict": Case(
        Dict(a=Discrete(SLOTS), b=Discrete(SLOTS + 1), c=Discrete(2)),
        Dict(b=MultiBinary(SLOTS + 1)),
        lambda m, used: [ones(used), ones(m["b"] * [1, *used]), {0, 1}],
        lambda action: [int(action[key]) for key in "abc"],
        roles={"a": THINGS, "b": IndexOf("things", start=1)},
    ),
    "joint with a pointer": Case(
        MultiDiscrete([SLOTS, 3]),
        MultiBinary((SLOTS, 3)),
        lambda m, used: [set(map(tuple, np.argwhere(m * used[:, None]).tolist()))],
        lambda action: [tuple(action.tolist())],
        roles={"0": THINGS},
    ),
    "per item": Case(
        Sequence(Discrete(3, start=2)),
        Sequence(MultiBinary(3)),
        lambda m, _: [ones(row, 2) for row in m],
        per_item,
        PerItem("things"),
    ),
    "per row": Case(
        Sequence(Discrete(2)),
        MultiBinary((SLOTS, 2)),
        lambda m, used: [ones(row) for row in m[used]],
        per_item,
        PerItem("things"),
        "rows",
    ),
    "per item, as an array": Case(
        MultiDiscrete([3] * SLOTS),
        MultiBinary(3 * SLOTS),
        lambda m, used: [ones(row * real) for row, real in zip(m.reshape(SLOTS, 3), used, strict=True)],
        roles=PerItem("things"),
    ),
    "per item, continuous": Case(
        Dict(go=Discrete(2), orders=Sequence(Dict(push=Box(3, 5, (2,)), gear=Box(4, 5, (), np.int32)))),
        None,
        lambda _, used: [{0, 1}] + [{4, 5}] * used.sum(),
        lambda action: [action["go"], *(int(order["gear"]) for order in action["orders"])],
        {"orders": PerItem("things")},
    ),
    "per item, in a Box": Case(Box(3, 5, (SLOTS, 2)), None, lambda *_: [], lambda _: [], PerItem("things")),
}
LONE_CHOICES = [name for name, case in CASES.items() if isinstance(case.actions, Discrete)]
SOURCES = {"obs": "obs.action_mask", "info": "info.legal_action_mask", "env": "env.action_masks"}


def keywords_for(name, source="obs", is_found=False):
    case = CASES[name]
    return {
        "max_len": SLOTS,
        "roles": {"things": Rows("things", used="stocked")} if case.items == "rows" else None,
        "action_roles": case.roles or {},
        "action_mask": case.mask is not None and (is_found or SOURCES[source]),
    }


def random_mask(space, rng, count):
    if isinstance(space, Dict):
        return {key: random_mask(part, rng, count) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(random_mask(part, rng, count) for part in space)
    if isinstance(space, Sequence):
        return [random_mask(space.feature_space, rng, count) for _ in range(count)]
    return (rng.random(space.shape) < 0.5).astype(space.dtype)


class Strict(gym.Env):
    """Some steps have no legal action, and then take any."""

    def __init__(self, config):
        self.name, self.source = config["case"], config.get("source", "obs")
        thing = Box(40, 60, (2,))
        fields = {
            "list": {"things": Sequence(thing)},
            "rows": {"things": Box(40, 60, (SLOTS, 2)), "stocked": MultiBinary(SLOTS)},
            "graph": {"things": Graph(thing, Discrete(1))},
        }[self.case.items]
        if self.source == "obs" and self.case.mask is not None:
            fields["action_mask"] = self.case.mask
        self.observation_space, self.action_space = Dict(level=Box(100, 200, ()), **fields), self.case.actions
        self.steps_taken = 0

    @property
    def case(self):
        return CASES[self.name]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert is_allowed(self.case, action, self.legal), (action, self.legal)
        self.time, self.steps_taken = self.time + 1, self.steps_taken + 1
        observation, info = self.observe()
        ends = self.time == STEPS
        is_cut = ends and self.np_random.random() < 0.5
        return observation, float(self.np_random.random()), ends and not is_cut, is_cut, info

    def observe(self):
        rng, case = self.np_random, self.case
        things = rng.uniform(40, 60, (SLOTS, 2)).astype(np.float32)
        used = rng.random(SLOTS) < 0.6 if case.items == "rows" else np.arange(SLOTS) < rng.integers(SLOTS + 1)
        observation = {"level": np.array(rng.uniform(100, 200), np.float32), "things": tuple(things[used])}
        if case.items == "rows":
            observation |= {"things": things, "stocked": used.astype(np.int8)}
        elif case.items == "graph":
            links = np.zeros((int(used.any()), 2), int)
            observation["things"] = GraphInstance(things[used], links[:, 0], links)
        self.mask = None if case.mask is None else random_mask(case.mask, rng, used.sum())
        self.legal = case.legal(self.mask, used)
        if "action_mask" in self.observation_space.spaces:
            observation["action_mask"] = tuple(self.mask) if isinstance(self.mask, list) else self.mask
        return observation, {"legal_action_mask": self.mask} if self.source == "info" else {}


class StrictWithMethod(Strict):
    def action_masks(self):
        return self.mask


def strict_env(config):
    return (StrictWithMethod if config.get("source") == "env" else Strict)(config)


class StrictTaxi(gym.Wrapper):
    """Its mask is in the info, and its method of that name needs an argument."""

    def __init__(self, config=None):
        super().__init__(gym.wrappers.TimeLimit(TaxiEnv(), STEPS))

    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return self.env.step(action)


def is_allowed(case, action, legal):
    values = case.values(action)
    return len(values) == len(legal) and all(
        v in own or not own for v, own in zip(values, legal, strict=True)
    )


def situations(name, count, source="obs"):
    """Raw observations, the infos that serving needs, and each one's legal values."""
    env, found = strict_env({"case": name, "source": source}), []
    for seed in range(count):
        observation, info = env.reset(seed=seed)
        found.append((observation, {"action_masks": env.mask} if source == "env" else info, env.legal))
    return map(list, zip(*found, strict=True))
