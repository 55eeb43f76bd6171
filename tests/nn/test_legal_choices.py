"""A head's choices are legal and inside the space, whatever the numbers."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

from rl_bridges import SpaceError
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.pieces import pieces_without_rules
from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.nn.policy.action_distribution import ActionDistribution
from rl_bridges.roles import IndexOf
from tests.nn.test_heads import Network, plan_for

THINGS = Sequence(Box(0, 1, (2,)))


def battle():
    roles = {0: IndexOf("units"), 2: IndexOf("foes")}
    bounds = {"units": 8, "foes": 5}
    return plan_for(Dict(units=THINGS, foes=THINGS), MultiDiscrete([8, 3, 5]), bounds, action_roles=roles)


@pytest.mark.parametrize("greedy", [False, True])
def test_a_pointer_into_an_empty_list_stays_inside_the_space(greedy):
    drawn = Network(battle()).distribution([{"units": [[0, 1]], "foes": []}] * 400).draw(greedy)
    assert set(drawn[:, 0].tolist()) == {0}
    assert set(drawn[:, 2].tolist()) <= set(range(5))


def test_the_referee_refuses_a_value_outside_the_space_even_where_none_is_legal():
    plan = battle()
    referee = Referee(plan, 1, "")
    referee.note(plan.codec.flatten_batch([{"units": [[0, 1]], "foes": []}]))
    referee.check(np.array([[0, 0, 4]]))
    with pytest.raises(SpaceError, match=r"illegal: found \[0, 0, 6\]"):
        referee.check(np.array([[0, 0, 6]]))


@pytest.mark.parametrize("size", [1e11, 1e20, 1e36])
@pytest.mark.parametrize("greedy", [False, True])
def test_huge_observations_leave_the_mask_in_force(size, greedy):
    space = Dict(x=Box(-np.inf, np.inf, ()), open=MultiBinary(6))
    network = Network(plan_for(space, Discrete(6), action_mask="obs.open"))
    observations = [{"x": sign * size, "open": np.eye(6)[only]} for sign in (1, -1) for only in range(6)]
    assert network.distribution(observations).draw(greedy).tolist() == [*range(6)] * 2


def test_huge_logits_stay_inside_a_narrow_component():
    space = Tuple([MultiDiscrete([2, 5]), MultiBinary(1)])
    drawn = ActionDistribution(
        space, pieces_without_rules(ActionMap(space)), torch.full((200, 8), -1e33)
    ).draw()
    assert set(drawn[0][:, 0].tolist()) == {0, 1}
