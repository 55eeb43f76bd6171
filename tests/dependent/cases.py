"""Shops in which a machine must fit the chosen job, in each way that an env can say so."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

from rl_bridges import BoundedSequence, LegalList
from rl_bridges.roles import Given, IndexOf, Rows
from tests.packed.cases import Case

PLACE = Box(0, 1, (2,))
MACHINES = 3
SPEED = Box(0.5, 2, (1,))
ROLES = {"job": IndexOf("jobs"), "machine": IndexOf("machines", given="job"), "speed": Given("job")}


def drawn_shop(rng, jobs, machines):
    """Some jobs fit no machine."""
    fits = rng.random((jobs, machines)) < 0.4
    fits[rng.integers(jobs), rng.integers(machines)] = True
    return *(rng.random((count, 2), np.float32) for count in (jobs, machines)), fits.astype(np.int8)


def of_lists(n, job_space, job_of, mask, most=MACHINES, info=lambda fits: {}, roles=ROLES):
    def draw(rng):
        jobs, machines, fits = drawn_shop(rng, rng.integers(1, n + 1), rng.integers(most, MACHINES + 1))
        obs = {"jobs": list(map(job_of, jobs, fits)), "machines": tuple(machines)}
        return obs, {
            "truth": {
                f"{j} {m}": bool(j < len(fits) and m < fits.shape[1] and fits[j, m])
                for j in range(n)
                for m in range(MACHINES)
            }
        } | info(fits)

    def is_legal(obs, info, action):
        return info["truth"][f"{action['job']} {action['machine']}"] and SPEED.contains(action["speed"])

    actions = Dict(job=Discrete(n), machine=Discrete(MACHINES), speed=SPEED)
    keywords = {"action_roles": roles, "action_mask": {"machine": mask}}
    return Case(Dict(jobs=Sequence(job_space), machines=Sequence(PLACE)), actions, keywords, draw, is_legal)


def with_fits(place, fits):
    return {"at": place, "fits": fits}


def within_items(n):
    return of_lists(n, Dict(at=PLACE, fits=MultiBinary(MACHINES)), with_fits, "obs.jobs.*.fits")


def list_within_items(n):
    return of_lists(n, Dict(at=PLACE, fits=Sequence(Discrete(2))), with_fits, "obs.jobs.*.fits", most=1)


def in_the_info(n):
    return of_lists(n, PLACE, lambda place, _: place, "info.fits", most=1, info=lambda fits: {"fits": fits})


def listed_pairs(n):
    info = lambda fits: {"pairs": np.argwhere(fits).tolist()}  # noqa: E731
    return of_lists(n, PLACE, lambda place, _: place, LegalList("info.pairs"), most=1, info=info)


def plain_machine(n):
    roles = ROLES | {"machine": Given("job"), "speed": Given("machine", "job")}
    return of_lists(n, Dict(at=PLACE, fits=MultiBinary(MACHINES)), with_fits, "obs.jobs.*.fits", roles=roles)


def of_tables(n, actions, keywords, pair_in):
    def draw(rng):
        jobs, machines, fits = drawn_shop(rng, n, MACHINES)
        return {"jobs": jobs, "machines": machines, "fits": fits}, {}

    def is_legal(obs, info, action):
        return pair_in(action) is None or obs["fits"][pair_in(action)]

    space = Dict(jobs=Box(0, 1, (n, 2)), machines=Box(0, 1, (MACHINES, 2)), fits=MultiBinary((n, MACHINES)))
    return Case(
        space,
        actions,
        {"roles": {"job": Rows("jobs"), "machine": Rows("machines")}} | keywords,
        draw,
        is_legal,
    )


def components(n):
    """The machine comes first in the action, and job 0 means to wait, with any machine."""
    roles = {0: IndexOf("machine", start=-1, given=1), 1: IndexOf("job", start=1)}
    keywords = {"action_roles": roles, "action_mask": {0: "obs.fits"}}
    actions = MultiDiscrete([MACHINES, n + 1], start=[-1, 0])
    return of_tables(
        n, actions, keywords, lambda action: (action[1] - 1, action[0] + 1) if action[1] else None
    )


def no_items(n):
    """A list of tools and two switches depend on the machine."""
    actions = Tuple([Discrete(n), Discrete(MACHINES, start=5), Sequence(Discrete(2)), MultiBinary(2)])
    roles = {1: Given(0), 2: Given(1), 3: Given(1)}
    keywords = {"action_roles": roles, "action_mask": {1: "obs.fits"}, "action_max_len": 2}
    return of_tables(n, actions, keywords, lambda action: (action[0], action[1] - 5))


def joint(n):
    keywords = {"action_roles": {0: IndexOf("job"), 1: IndexOf("machine")}, "action_mask": "obs.fits"}
    return of_tables(n, MultiDiscrete([n, MACHINES]), keywords, tuple)


def beside_a_pointer(n):
    """The job is chosen on its own, so it may still follow any number of items."""
    actions = Dict(job=Discrete(n), machine=Discrete(MACHINES), tool=Discrete(2), speed=SPEED)

    def draw(rng):
        jobs, _, fits = drawn_shop(rng, MACHINES, 2)
        return {"jobs": tuple(jobs[: rng.integers(1, 4)]), "fits": fits}, {}

    roles = {"job": IndexOf("jobs"), "tool": Given("machine"), "speed": Given("tool")}
    return Case(
        Dict(jobs=Sequence(PLACE), fits=MultiBinary((MACHINES, 2))),
        actions,
        {"action_roles": roles, "action_mask": {"tool": "obs.fits"}},
        draw,
        lambda obs, _, act: act["job"] < len(obs["jobs"]) and obs["fits"][act["machine"], act["tool"]],
    )


def within_the_later_items(n):
    def draw(rng):
        jobs, machines, fits = drawn_shop(rng, n, rng.integers(1, MACHINES + 1))
        return {"jobs": jobs, "machines": list(map(with_fits, machines, fits.T))}, {}

    roles = {"job": IndexOf("job"), "machine": IndexOf("machines", given="job")}
    return Case(
        Dict(jobs=Box(0, 1, (n, 2)), machines=BoundedSequence(Dict(at=PLACE, fits=MultiBinary(n)), MACHINES)),
        Dict(job=Discrete(n), machine=Discrete(MACHINES)),
        {
            "roles": {"job": Rows("jobs")},
            "action_roles": roles,
            "action_mask": {"machine": "obs.machines.*.fits"},
        },
        draw,
        lambda obs, _, action: obs["machines"][action["machine"]]["fits"][action["job"]],
    )


WITH_A_SPEED = [within_items, list_within_items, in_the_info, listed_pairs, plain_machine]
ALL = [*WITH_A_SPEED, components, no_items, joint, beside_a_pointer, within_the_later_items]
