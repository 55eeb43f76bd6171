"""One shop of jobs and machines, in each form in which envs ship its edges and its tables."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

from rl_bridges.roles import Adjacency, Edges, IndexOf, Rows
from tests.packed.cases import Case

TABLES = {"job": Rows("jobs"), "machine": Rows("machines")}


def drawn_shop(rng, n):
    """Each of n jobs needs one of n - 2 machines. The best job is the one whose machine has most left."""
    jobs, machines = (rng.uniform(0, 1, (count, 2)).astype(np.float32) for count in (n, n - 2))
    pairs = np.stack([np.arange(n), rng.integers(n - 2, size=n)], 1)
    return {"jobs": jobs, "machines": machines}, pairs[rng.permutation(n)]


def padded(pairs, count, blank=-1):
    return np.concatenate([pairs, np.full((count - len(pairs), *pairs.shape[1:]), blank, pairs.dtype)])


def shop(n, fields, roles, edges, tables=TABLES):
    def draw(rng):
        obs, pairs = drawn_shop(rng, n)
        return obs | edges(pairs, obs), {"worth": obs["machines"][pairs[pairs[:, 0].argsort(), 1], 0]}

    space = Dict({"jobs": Box(0, 1, (n, 2)), "machines": Box(0, 1, (n - 2, 2)), **fields})
    keywords = {"roles": tables | roles, "action_roles": IndexOf("job" if "job" in tables else "jobs")}
    return Case(space, Discrete(n), keywords, draw, lambda obs, info, action: 0 <= action < n)


def edge_index(n):
    space = MultiDiscrete(np.full((2, n + 3), n + 1), start=np.full((2, n + 3), -1))
    return shop(
        n, {"needs": space}, {"needs": Edges("job", to="machine")}, lambda p, _: {"needs": padded(p, n + 3).T}
    )


def rows_of_pairs(n):
    """Its padding is a number behind the last item."""
    roles = {"needs": Edges("job", to="machine")}
    return shop(
        n, {"needs": Box(0, n, (n + 3, 2), np.int64)}, roles, lambda p, _: {"needs": padded(p, n + 3, n)}
    )


def list_of_pairs(n):
    fields = {"needs": Sequence(MultiDiscrete([n, n - 2]))}
    return shop(n, fields, {"needs": Edges("job", to="machine")}, lambda pairs, _: {"needs": tuple(pairs)})


def one_numbering(n):
    fields, roles = {"needs": Box(-1, 2 * n, (2, n + 3), np.int32)}, {"needs": Edges(("job", "machine"))}
    return shop(n, fields, roles, lambda p, _: {"needs": np.int32(padded(np.add(p, [0, n]), n + 3).T)})


def as_matrix(pairs, n):
    matrix = np.zeros((n, n - 2), np.int8)
    matrix[tuple(pairs.T)] = 1
    return matrix


def matrix(n):
    roles = {"needs": Adjacency("job", to="machine")}
    return shop(n, {"needs": MultiBinary((n, n - 2))}, roles, lambda p, _: {"needs": as_matrix(p, n)})


def with_features(n):
    fields = {"needs": Box(-1, n, (2, n + 3), np.int64), "hours": Box(0, 1, (n + 3,))}
    roles = {"order": Rows("needs", "hours"), "needs": Edges("job", to="machine")}
    hours = padded(np.ones(n, np.float32), n + 3, np.nan)
    return shop(n, fields, roles, lambda p, _: {"needs": padded(p, n + 3).T, "hours": hours})


def items_with_features(n):
    fields = {"needs": Sequence(Dict(ends=Box(0, n, (2,), np.int64), hours=Box(0, 1, ())))}
    roles = {"needs.*.ends": Edges("job", to="machine")}
    return shop(
        n, fields, roles, lambda p, _: {"needs": [{"ends": one, "hours": np.float32(1)} for one in p]}
    )


def several_kinds(n):
    """The jobs are a list, and also follow each other."""
    fields = {
        "jobs": Sequence(Box(0, 1, (2,)), stack=True),
        "needs": MultiBinary((n, n - 2)),
        "follows": Box(-1, n, (2, n), np.int64),
    }
    roles = {"needs": Adjacency("jobs", to="machine"), "follows": Edges("jobs")}
    chain = padded(np.stack([np.arange(n - 1), np.arange(1, n)], 1), n).T
    return shop(
        n,
        fields,
        roles,
        lambda p, _: {"needs": as_matrix(p, n), "follows": chain},
        {"machine": Rows("machines")},
    )


def table(n, space, rows, arrange):
    """Has n slots, of which some hold a job. The others hold NaN."""

    def draw(rng):
        used = rng.permutation(np.arange(n) < rng.integers(1, n + 1))
        jobs = np.where(used[:, None], rng.uniform(0, 1, (n, 2)), np.nan).astype(np.float32)
        return arrange(jobs, used), {"used": used, "worth": jobs[:, 0]}

    keywords = {"roles": {"job": rows}, "action_roles": IndexOf("job")}
    return Case(space, Discrete(n), keywords, draw, lambda obs, info, action: info["used"][action])


def plain_flags(n):
    space = Dict(jobs=Box(0, 1, (n, 2)), flags=MultiBinary(n))
    return table(n, space, Rows("jobs", used="flags"), lambda jobs, used: {"jobs": jobs, "flags": used})


def removed_flags(n):
    """Two more flags are for nodes that have no row."""
    space, rows = Dict(jobs=Box(0, 1, (n, 2)), flags=MultiBinary(n + 2)), Rows("jobs", removed="flags[:-2]")
    return table(n, space, rows, lambda jobs, used: {"jobs": jobs, "flags": np.append(~used, [False, True])})


def presence_column(n):
    return table(n, Box(0, 1, (n, 3)), Rows("", used="[:, 0]"), lambda jobs, used: np.c_[used, jobs])


def other_columns(n):
    return table(n, Box(0, 1, (n, 3)), Rows("[:, 1:]", used="[:, 0]"), lambda jobs, used: np.c_[used, jobs])


def flat_vector(n):
    rows = Rows("[4:]", used="[4::3]", columns=3)
    return table(
        n, Box(0, 1, (4 + 3 * n,)), rows, lambda jobs, used: np.append(np.ones(4), np.c_[used, jobs])
    )


WITHOUT_FEATURES = [edge_index, rows_of_pairs, list_of_pairs, one_numbering]
WITH_ONE_FEATURE = [with_features, items_with_features, matrix]
GRAPHS = [*WITHOUT_FEATURES, *WITH_ONE_FEATURE, several_kinds]
CUT_TABLES = [removed_flags, presence_column, other_columns, flat_vector]
