"""All that a Tianshou algorithm has learnt travels with its state_dict."""

import copy
import io

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Batch
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges.nn import SpaceEncoder
from rl_bridges.roles import IndexOf
from tests.defaults.support import SMALL, scripted_envs
from tianshou_ext import BatchedCollector, SpaceNet, make_algorithm


def far_from_zero(**config):
    return {"observe": lambda step: np.float32([1000 + step % 2, -50])} | config


def trained(algorithm, envs):
    collector = BatchedCollector(algorithm, envs)
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=40, reset_before_collect=True)
        sizes = {"batch_size": 20, "repeat": 1} if isinstance(algorithm, PPO) else {"sample_size": 8}
        algorithm.update(buffer=collector.buffer, **sizes)
    return algorithm


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def logits(algorithm, envs, observations):
    return algorithm.policy(Batch(obs=envs.bridge.observe(observations), info={})).logits.detach()


@pytest.mark.parametrize("cls", [PPO, DQN])
@pytest.mark.parametrize("encoder", ["ordered", None])
@pytest.mark.parametrize("part", [lambda algorithm: algorithm, lambda algorithm: algorithm.policy])
def test_the_statistics_travel_with_the_weights(cls, encoder, part):
    envs, fresh = (scripted_envs(far_from_zero(), normalize=True) for _ in range(2))
    saved, loaded = (
        trained(make_algorithm(cls, envs, encoder=encoder), envs),
        make_algorithm(cls, fresh, encoder=encoder),
    )
    part(loaded).load_state_dict(through_a_file(part(saved).state_dict()))
    observations = [[1000, -50], [1001, -50]]
    np.testing.assert_allclose(fresh.bridge.observe(observations), [[-1, 0], [1, 0]], atol=0.3)
    assert torch.equal(logits(loaded, fresh, observations), logits(saved, envs, observations))
    trained(saved, envs), trained(loaded, fresh)
    assert fresh.bridge.normalizer.get_state()["shared"][0][0].min() > 40


def test_they_travel_into_larger_envs():
    def envs_for(slots):
        config = {"observations": Dict(lots=Sequence(Box(0, 200, ()))), "actions": Discrete(slots)}
        config["observe"] = lambda _: {"lots": [100, 104]}
        return scripted_envs(config, max_len=slots, action_roles=IndexOf("lots"), normalize=True)

    few, many = envs_for(3), envs_for(9)
    saved, loaded = trained(make_algorithm(PPO, few, **SMALL), few), make_algorithm(PPO, many, **SMALL)
    loaded.policy.load_state_dict(saved.policy.state_dict())
    observations = [{"lots": [100, 102, 104]}]
    assert many.bridge.observe(observations)["obs"][0, 9:12] == pytest.approx([-1, 0, 1])
    torch.testing.assert_close(logits(loaded, many, observations)[:, :3], logits(saved, few, observations))


@pytest.mark.parametrize("cls", [SpaceNet, SpaceEncoder])
def test_a_net_of_ones_own_carries_them_too(cls):
    envs, fresh = (scripted_envs(far_from_zero(), normalize=True) for _ in range(2))
    net = cls(envs.codec)
    envs.reset()
    snapshot = copy.deepcopy(net)
    envs.step([0, 0])
    cls(fresh.codec).load_state_dict(snapshot.state_dict())
    assert fresh.bridge.observe([[1000, -50]]).tolist() == [[0, 0]]


def test_weights_without_statistics_load_only_beside_some():
    envs = scripted_envs(far_from_zero(), normalize=True)
    policy = make_algorithm(PPO, envs, **SMALL).policy
    weights = {name: value for name, value in policy.state_dict().items() if "statistics" not in name}
    with pytest.raises(RuntimeError, match="like=bridge"):
        policy.load_state_dict(weights)
    envs.reset()
    policy.load_state_dict(weights)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*statistics"):
        make_algorithm(PPO, scripted_envs({}), **SMALL).policy.load_state_dict(policy.state_dict())


def test_the_return_scaler_and_the_schedule_travel():
    def ppo():
        schedule = LRSchedulerFactoryLinear(
            max_epochs=1, epoch_num_steps=160, collection_step_num_env_steps=40
        )
        optim = AdamOptimizerFactory(lr=1.0).with_lr_scheduler_factory(schedule)
        return make_algorithm(PPO, envs, return_scaling=True, optim=optim, **SMALL)

    envs = scripted_envs({"pay": lambda _: 100.0})
    saved, loaded = trained(ppo(), envs), ppo()
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert loaded.ret_rms.var == pytest.approx(saved.ret_rms.var) and saved.ret_rms.var > 1000
    assert trained(loaded, envs).lr_schedulers[0].get_last_lr() == [0.5]


def test_the_optimiser_of_alpha_travels():
    def sac():
        return make_algorithm(SAC, envs, alpha=AutoAlpha(-1.0, 0.0, AdamOptimizerFactory()), **SMALL)

    envs = scripted_envs({"actions": Box(-1, 1, (1,))})
    saved, loaded = trained(sac(), envs), sac()
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert loaded.alpha.value == saved.alpha.value != 1
    assert loaded.alpha._optim.state_dict()["state"][0]["step"] == 1
