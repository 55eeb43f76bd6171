"""Envs for each way in which an action follows items, at any size. They refuse what their rules forbid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence

from rl_bridges import BoundedSequence
from rl_bridges.roles import Adjacency, Ignore, IndexOf, PerItem, Rows
from tests.spaces.catalogue import sample, stack

JOB = Dict(kind=Discrete(3, start=1), open=Discrete(2), size=Box(20, 40, (2,)))
ME = Box(-1, 1, (2,))


class Case(NamedTuple):
    observations: Any
    actions: Any
    keywords: dict
    draw: Callable
    """Gives an observation and its info."""
    is_legal: Callable


def flags(rng, *shape):
    """The first of each row is set, so that something is legal."""
    bits = (rng.random(shape) < 0.6).astype(np.int8)
    bits[..., :1] = 1
    return bits


def listed(n, actions, keywords, is_legal, fields=None, extras=None, info=None, least=1, space=None):
    def draw(rng):
        count = int(rng.integers(least, n + 1))
        jobs = [sample(JOB, rng) | {"open": bit} for bit in flags(rng, count)]
        obs = {"jobs": jobs, "me": sample(ME, rng)} | (extras(rng, count) if extras else {})
        return obs, {"action_mask": info(rng, count)} if info else {}

    return Case(Dict(jobs=space or Sequence(JOB), me=ME, **fields or {}), actions, keywords, draw, is_legal)


def pointer(n):
    return listed(
        n, Discrete(n), {"action_roles": IndexOf("jobs")}, lambda o, i, a: a < max(len(o["jobs"]), 1), least=0
    )


def wait_first(n):
    return listed(
        n,
        Discrete(n + 1, start=-1),
        {"action_roles": IndexOf("jobs")},
        lambda o, i, a: i["action_mask"][a + 1],
        info=lambda rng, count: flags(rng, count + 1),
        least=0,
    )


def flag_in_items(n):
    keywords = {"action_roles": IndexOf("jobs"), "action_mask": "obs.jobs.*.open"}
    return listed(n, Discrete(n), keywords, lambda o, i, a: o["jobs"][a]["open"])


def full_mask(n):
    return listed(
        n,
        Discrete(n),
        {"action_roles": IndexOf("jobs")},
        lambda o, i, a: a < len(o["jobs"]) and o["action_mask"][a],
        {"action_mask": MultiBinary(n)},
        lambda rng, count: {"action_mask": flags(rng, n)},
    )


def listed_mask(n):
    return listed(
        n,
        Discrete(n),
        {"action_roles": IndexOf("jobs")},
        lambda o, i, a: o["action_mask"][a],
        {"action_mask": Sequence(Discrete(2))},
        lambda rng, count: {"action_mask": list(flags(rng, count))},
    )


def own_bound(n):
    keywords = {"action_roles": IndexOf("jobs"), "action_mask": "obs.jobs.*.open"}
    return listed(
        n, Discrete(n), keywords, lambda o, i, a: o["jobs"][a]["open"], space=BoundedSequence(JOB, n)
    )


def wait_behind(n):
    return listed(
        n,
        Discrete(n + 1),
        {"action_roles": IndexOf("jobs")},
        lambda o, i, a: a == n or a < len(o["jobs"]),
        space=BoundedSequence(JOB, n),
    )


def dict_action(n):
    return listed(
        n,
        Dict(job=Discrete(n), speed=Box(2, 3, (1,)), verb=Discrete(3)),
        {
            "action_roles": {"job": IndexOf("jobs")},
            "action_mask": {"job": "obs.jobs.*.open", "verb": "obs.verbs"},
        },
        lambda o, i, a: o["jobs"][a["job"]]["open"] and o["verbs"][a["verb"]] and 2 <= a["speed"][0] <= 3,
        {"verbs": MultiBinary(3)},
        lambda rng, count: {"verbs": flags(rng, 3)},
    )


def components(n):
    return listed(
        n,
        MultiDiscrete([3, n]),
        {"action_roles": {1: IndexOf("jobs")}},
        lambda o, i, a: i["action_mask"][0][a[0]] and i["action_mask"][1][a[1]],
        info=lambda rng, count: (flags(rng, 3), flags(rng, count)),
    )


def joint(n):
    return listed(
        n,
        MultiDiscrete([n, 3]),
        {"action_roles": {0: IndexOf("jobs")}},
        lambda o, i, a: a[0] < len(o["jobs"]) and o["action_mask"][a[0], a[1]],
        {"action_mask": MultiBinary([n, 3])},
        lambda rng, count: {"action_mask": flags(rng, n, 3)},
    )


def per_item(n):
    def is_legal(obs, info, action):
        pairs = zip(action["each"], info["action_mask"], strict=True)
        return action["mode"] in (0, 1) and all(
            row[one["move"] - 5] and 2 <= one["speed"] <= 3 for one, row in pairs
        )

    return listed(
        n,
        Dict(each=Sequence(Dict(move=Discrete(3, start=5), speed=Box(2, 3, ()))), mode=Discrete(2)),
        {"action_roles": {"each": PerItem("jobs")}, "action_mask": {"each.move": "info.action_mask"}},
        is_legal,
        info=lambda rng, count: flags(rng, count, 3),
        least=0,
    )


def lone_per_item(n):
    keywords = {"action_roles": PerItem("jobs")}
    return listed(n, Sequence(Discrete(3), stack=True), keywords, lambda o, i, a: len(a) == len(o["jobs"]))


def no_roles(n):
    return listed(
        n,
        Discrete(3),
        {"action_roles": {}},
        lambda o, i, a: i["action_mask"][a],
        info=lambda rng, _: flags(rng, 3),
    )


def graph(n):
    space = Graph(Box(0, 1, (2,)), Discrete(3))

    def draw(rng):
        count, edges = rng.integers(1, n + 1), rng.integers(1, n + 1)
        nodes = stack(space.node_space, [sample(space.node_space, rng) for _ in range(count)])
        links = rng.integers(count, size=(edges, 2))
        return {
            "at": rng.integers(count),
            "map": gym.spaces.GraphInstance(nodes, rng.integers(3, size=edges), links),
        }, {}

    keywords = {"roles": {"at": IndexOf("map")}, "action_roles": IndexOf("map")}
    return Case(
        Dict(at=Discrete(n), map=space), Discrete(n), keywords, draw, lambda o, i, a: a < len(o["map"].nodes)
    )


def tabled(n, actions, keywords, is_legal, mask_shape):
    space = Dict(
        action_mask=MultiBinary(mask_shape),
        at=Discrete(n),
        history=MultiDiscrete([n] * n),
        kinds=MultiDiscrete([3] * n),
        links=Box(0, 1, (n, n), np.int8),
        places=Box(0, 50, (n, 2)),
        real=MultiBinary(n),
    )
    roles = {
        "sites": Rows("places", "kinds", used="real"),
        "at": IndexOf("sites"),
        "links": Adjacency("sites"),
        "history": Ignore(),
    }

    def draw(rng):
        return sample(space, rng) | {"real": flags(rng, n), "action_mask": flags(rng, *mask_shape)}, {}

    return Case(space, actions, keywords | {"roles": roles}, draw, is_legal)


def rows(n):
    def is_legal(obs, info, action):
        return obs["action_mask"][action] and (action == n or obs["real"][action])

    return tabled(n, Discrete(n + 1), {"action_roles": IndexOf("sites")}, is_legal, (n + 1,))


def rows_per_item(n):
    def is_legal(obs, info, action):
        return action.shape == (n,) and obs["action_mask"][np.arange(n), action][obs["real"] == 1].all()

    return tabled(n, MultiDiscrete([3] * n), {"action_roles": PerItem("sites")}, is_legal, (n, 3))


ONE_CHOICE = [pointer, wait_first, flag_in_items, full_mask, listed_mask, own_bound, no_roles, graph, rows]
ANY_SIZE = [*ONE_CHOICE, dict_action, components, per_item, lone_per_item, rows_per_item]
ALL = [*ANY_SIZE, wait_behind, joint]


def name_of(case):
    return getattr(case, "__name__", str(case))


def drawn(case, count, seed=0):
    """Gives observations, and their infos."""
    rng = np.random.default_rng(seed)
    return tuple(map(list, zip(*(case.draw(rng) for _ in range(count)), strict=True)))


def padded_keywords(make, n):
    has_no_list = make in (rows, rows_per_item, own_bound, wait_behind)
    return make(n).keywords | {"layout": "padded"} | ({} if has_no_list else {"max_len": n})


class Shop(gym.Env):
    """Its observations do not depend on the actions. The reward does, so that updates have a signal."""

    def __init__(self, config):
        self.case = config["make"](config.get("n", 6))
        self.observation_space, self.action_space = self.case[:2]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.latest = 0, self.case.draw(self.np_random)
        return self.latest

    def step(self, action):
        assert self.case.is_legal(*self.latest, action), action
        self.steps, self.latest = self.steps + 1, self.case.draw(self.np_random)
        reward = self.steps / 7 + (action % 3 if np.isscalar(action) else 0)
        return self.latest[0], float(reward), self.steps == 5, False, self.latest[1]


def much_ignored(n):
    links = MultiDiscrete(np.full((2, 222), 39), start=np.full((2, 222), -1))
    keywords = {"action_roles": IndexOf("jobs"), "roles": {"links": Ignore()}}
    return listed(
        n,
        Discrete(n),
        keywords,
        lambda o, i, a: a < len(o["jobs"]),
        {"links": links},
        lambda rng, count: {"links": rng.integers(-1, 38, (2, 222))},
        space=BoundedSequence(JOB, n),
    )
