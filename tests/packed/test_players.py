"""Games train on packed observations as on flat ones, with a critic's state and with a pointer."""

from functools import partial

import pytest
import torch
from tianshou.algorithm import DQN, PPO
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges.roles import IndexOf
from tests.auction import Auction
from tests.packed.support import assert_same_update
from tests.players.games import AtOnce, InTurns
from tests.players.test_tianshou import built


class SameLots(Auction):
    def reset(self, seed=None, options=None):
        super().reset(0)


def update_of(env, cls, spaces, **players):
    _, algorithm, collector = built(env, cls, spaces=spaces | {"normalize": True}, **players)
    before = torch.nn.utils.parameters_to_vector(algorithm.parameters()).detach()
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=60)
        algorithm.update(collector.buffer, *((30, 1) if cls is PPO else (30,)))
    return torch.nn.utils.parameters_to_vector(algorithm.parameters()).detach() - before


@pytest.mark.parametrize("env", [InTurns, partial(AtOnce, mixed=True)], ids=["turns", "groups"])
def test_a_critic_reads_a_packed_state(env):
    packed, flat = (update_of(env, PPO, {"max_len": bound}, critic_state=True) for bound in (None, 3))
    assert_same_update(packed, flat)


@pytest.mark.parametrize(("cls", "in_info"), [(PPO, True), (DQN, False)])
def test_a_pointer_plays_against_random_moves(cls, in_info):
    roles = {"action_roles": IndexOf("lots" if in_info else "observation.lots")}
    env, players = partial(SameLots, in_info), {"opponents": ["self", "random"], "openings": 1}
    assert_same_update(*(update_of(env, cls, roles | {"max_len": bound}, **players) for bound in (None, 6)))
