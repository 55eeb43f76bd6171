"""What is no mask for the action gets an error that says why."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

from rl_bridges import SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.masking.sources import Probe
from rl_bridges.bridge.settings import Settings
from rl_bridges.roles import IndexOf

LOTS = Sequence(Box(0, 1, ()))
PARTS = Dict(verb=Discrete(2), tools=MultiDiscrete([2, 3]))


def wired(fields, action_space, action_mask="obs.open", action_roles=None, info=None):
    settings = Settings(3, layout="flat", action_roles=action_roles, action_mask=action_mask, is_strict=False)
    agent = Agent(Dict(lots=LOTS, **fields), action_space, Probe(lambda: info or {}, lambda _: None))
    bridge = Bridge(spec_for(settings, agent))
    plan = bridge.spec.plan

    def legal(info=None, lots=(), **values):
        return plan.legal(bridge.observe([{"lots": lots, **values}], infos=[info]))[0].astype(int).tolist()

    return legal


@pytest.mark.parametrize(
    ("mask", "action_space", "message"),
    [
        (MultiBinary(4), Discrete(3), r"'open' does not fit the action: expected shape \(3,\).*found \(4,\)"),
        (
            MultiBinary((3, 2)),
            MultiDiscrete([2, 3]),
            r"expected shape \(2, 3\) .* or \(5,\) .*found \(3, 2\)",
        ),
        (MultiBinary(6), PARTS, r"expected shape \(7,\), with the masks of \['tools', 'verb'\] end to end"),
        (Dict(verb=MultiBinary(3)), PARTS, "'open.verb' does not fit action 'verb'"),
        (Dict(noun=MultiBinary(3)), PARTS, "its part 'noun' has no discrete choice"),
        (MultiBinary(2), Box(0, 1, (2,)), "it has no discrete choice"),
        (MultiDiscrete([3, 3]), Discrete(2), "no array of zeros and ones"),
    ],
)
def test_a_mask_of_the_wrong_shape_is_refused_at_the_start(mask, action_space, message):
    with pytest.raises(SpaceError, match=message):
        wired({"open": mask}, action_space)


@pytest.mark.parametrize(
    ("action_mask", "message"),
    [
        ("obs.shut", "no part 'shut'. It has .*'open'"),
        ("env.shut", "no method 'shut'"),
        ("info.shut", r"info.shut, but the info after a reset has only \['time'\]"),
        ("open", 'expected "obs.PATH"'),
    ],
)
def test_so_is_one_that_is_not_there(action_mask, message):
    with pytest.raises(ValueError, match=message):
        wired({"open": MultiBinary(5)}, MultiDiscrete([2, 3]), action_mask, info={"time": 0})


@pytest.mark.parametrize("value", [0.5, -np.inf, np.nan, 2])
def test_a_mask_holds_only_zeros_and_ones(value):
    legal = wired({}, Discrete(3), "info.open")
    with pytest.raises(SpaceError, match=f"found {value}"):
        legal({"open": [1, value, 0]})
    assert legal({"open": [True, False, True]}) == [1, 0, 1]


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"open": [1, 0]}, r"expected shape \(3,\), found \(2,\)"),
        ({"time": 0}, r"Found an info with \['time'\]"),
    ],
)
def test_each_steps_info_is_checked(info, message):
    with pytest.raises(SpaceError, match=message):
        wired({}, Discrete(3), "info.open")(info)


def test_a_list_of_flags_ends_with_the_last_item_or_the_last_slot():
    legal, lots = wired({}, Discrete(3), "info.open", IndexOf("lots")), np.float32([0.1, 0.2])
    assert (
        legal({"open": [0, 1]}, tuple(lots))[-3:] == legal({"open": [0, 1, 1]}, tuple(lots))[-3:] == [0, 1, 0]
    )
    with pytest.raises(SpaceError, match="expected 2 or 3 entries, found 1"):
        legal({"open": [1]}, tuple(lots))


def test_each_part_of_the_action_may_have_its_mask_in_another_place():
    legal = wired({"open": MultiBinary(2)}, PARTS, {"verb": "obs.open", "tools.1": "info.second"})
    tools, verb = [1, 1, 0, 0, 0, 1], [0, 1]
    assert legal({"second": [0, 0, 1]}, open=np.int8([0, 1])) == tools + verb


def test_a_reading_that_the_shape_does_not_have_is_an_error():
    with pytest.raises(
        SpaceError, match=r"expected shape \(2, 3\) \(one row for each component\), found \(5,\)"
    ):
        wired({"open": MultiBinary(5)}, MultiDiscrete([2, 3]), "obs.open:rows")
