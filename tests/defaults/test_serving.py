"""Every way of serving gives a legal, finite action or an error."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from tianshou.algorithm import PPO
from tianshou.data import Batch, Collector

from tests.defaults.support import SMALL, received_in, scripted_envs
from tianshou_ext import BatchedCollector, make_algorithm


@pytest.mark.parametrize("collector_class", [Collector, BatchedCollector])
def test_a_dict_of_a_box_and_a_choice_plays_greedily(collector_class):
    envs = scripted_envs({"actions": Dict(push=Box(3, 5, (2,)), gear=Discrete(3))})
    policy = make_algorithm(PPO, envs, policy_kwargs={"deterministic_eval": True}, **SMALL).policy
    collector_class(policy, envs).collect(n_step=8, reset_before_collect=True)
    result = policy(Batch(obs=envs.bridge.observe([[0, 0]]), info={}))
    (served,) = envs.bridge.act(policy.map_action(result.act))
    np.testing.assert_equal(received_in(envs), [served] * 8)
