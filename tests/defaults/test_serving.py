"""Every way of serving gives a legal, finite action or an error."""

import pickle

import numpy as np
import pytest
import tianshou.env
from gymnasium.spaces import Box, Dict, Discrete
from tianshou.algorithm import PPO
from tianshou.data import Batch, Collector

import tianshou_ext
from tests.defaults.support import SMALL, received_in, scripted_envs
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, make_algorithm


@pytest.mark.parametrize("collector_class", [Collector, BatchedCollector])
def test_a_dict_of_a_box_and_a_choice_plays_greedily(collector_class):
    envs = scripted_envs({"actions": Dict(push=Box(3, 5, (2,)), gear=Discrete(3))})
    policy = make_algorithm(PPO, envs, policy_kwargs={"deterministic_eval": True}, **SMALL).policy
    collector_class(policy, envs).collect(n_step=8, reset_before_collect=True)
    result = policy(Batch(obs=envs.bridge.observe([[0, 0]]), info={}))
    (served,) = envs.bridge.act(policy.map_action(result.act))
    np.testing.assert_equal(received_in(envs), [served] * 8)


@pytest.mark.parametrize("wrapper", [tianshou.env.VectorEnvNormObs, tianshou_ext.VectorEnvNormObs])
def test_statistics_beneath_use_spaces_are_never_left_behind(wrapper, tmp_path):
    def pool(**options):
        return EnvPoolVectorEnv.make("CartPole-v1", 1, seed=0, **options)

    envs = tianshou_ext.use_spaces(wrapper(pool()))
    policy, bridge = pickle.loads(pickle.dumps((make_algorithm(PPO, envs, **SMALL).policy, envs.bridge)))
    BatchedCollector(policy, tianshou_ext.use_spaces(wrapper(pool()), like=bridge)).collect(
        n_step=4, reset_before_collect=True
    )
    for serve in (
        lambda: tianshou_ext.export_policy(policy, tmp_path / "policy"),
        lambda: tianshou_ext.export_policy(policy, tmp_path / "policy", envs=bridge),
        lambda: tianshou_ext.record_video(policy, tmp_path / "play.gif", pool(render_mode="rgb_array")),
        lambda: bridge.observe([[0, 0, 0, 0]]),
    ):
        with pytest.raises(ValueError, match="VectorEnvNormObs"):
            serve()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seen_by", ["make_algorithm", "the collector"])
def test_nor_are_those_around_it(seen_by, tmp_path):
    outer = tianshou.env.VectorEnvNormObs(envs := scripted_envs({}))
    ppo = make_algorithm(PPO, outer if seen_by == "make_algorithm" else envs, **SMALL)
    (BatchedCollector if seen_by == "the collector" else Collector)(ppo, outer)
    with pytest.raises(ValueError, match="VectorEnvNormObs"):
        tianshou_ext.export_policy(ppo, tmp_path)
