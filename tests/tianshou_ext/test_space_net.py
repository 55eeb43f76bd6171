"""The wrappers with SpaceNet train Tianshou's algorithms, and its buffers hold exact observations."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TimeLimit
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

import tianshou_ext
from rl_bridges import Codec, SpaceError
from rl_bridges.wrappers import FlattenObservation, PadObservation
from tests.spaces.catalogue import MAX_LEN, SPACES
from tests.spaces.envs import SampledEnv
from tests.spaces.oracle import assert_same, reference_flatten
from tianshou_ext import BatchedCollector, SpaceNet

EVERYTHING = Dict(SPACES)
# Tianshou cannot store tuples.
WITHOUT_TUPLES = Dict({name: space for name, space in SPACES.items() if "Tuple(" not in repr(space)})
SIZES = {"width": 8, "hidden_sizes": [16], "image_features": 8}
OPTIMIZER = AdamOptimizerFactory(lr=1e-3)


def ppo(codec):
    net = SpaceNet(codec, **SIZES)
    actor = DiscreteActor(preprocess_net=net, action_shape=2, softmax_output=False)
    policy = DiscreteActorPolicy(actor=actor, action_space=Discrete(2))
    algorithm = PPO(policy=policy, critic=DiscreteCritic(preprocess_net=net), optim=OPTIMIZER)
    return algorithm, [net], {"batch_size": 16, "repeat": 1}


def dqn(codec):
    net = SpaceNet(codec, "attention", **SIZES)
    model = DiscreteActor(preprocess_net=net, action_shape=2, softmax_output=False)
    policy = DiscreteQLearningPolicy(model=model, action_space=Discrete(2), eps_training=0.5)
    algorithm = DQN(policy=policy, optim=OPTIMIZER, n_step_return_horizon=3, target_update_freq=5)
    return algorithm, [net], {"sample_size": 32}


def sac(codec):
    nets = [SpaceNet(codec, **SIZES), SpaceNet(codec, action_shape=(2,), **SIZES)]
    actor = ContinuousActorProbabilistic(preprocess_net=nets[0], action_shape=(2,), unbounded=True)
    algorithm = SAC(
        policy=SACPolicy(actor=actor, action_space=Box(-1, 1, (2,))),
        policy_optim=OPTIMIZER,
        critic=ContinuousCritic(preprocess_net=nets[1]),
        critic_optim=OPTIMIZER,
    )
    return algorithm, nets, {"sample_size": 32}


def as_dict(batch):
    return {key: as_dict(part) for key, part in vars(batch).items()} if isinstance(batch, Batch) else batch


def check_buffer(buffer, codec):
    raw = SampledEnv(codec.space)
    for index in buffer.sample_indices(0):
        step, expected = buffer[index], raw.observed(buffer.info.key[index])
        if isinstance(step.obs_next, Batch):
            assert_same(codec.unpad(as_dict(step.obs_next)), expected)
        else:
            assert step.obs_next.tolist() == reference_flatten(codec.space, expected)
        if (following := buffer.next(index)) != index:
            np.testing.assert_equal(as_dict(buffer.obs[following]), as_dict(step.obs_next))


# In Tianshou 2.0.1, Collector stores ShmemVectorEnv's Dict observations after they have been overwritten.
@pytest.mark.parametrize(
    ("vector_env", "collector_class"),
    [(DummyVectorEnv, Collector), (SubprocVectorEnv, Collector), (ShmemVectorEnv, BatchedCollector)],
)
@pytest.mark.parametrize(
    ("make", "wrapper"),
    [(make, FlattenObservation) for make in (ppo, dqn, sac)]
    + [(make, PadObservation) for make in (ppo, dqn)],
)
def test_training(make, wrapper, vector_env, collector_class, tmp_path):
    torch.manual_seed(0)
    space = EVERYTHING if wrapper is FlattenObservation else WITHOUT_TUPLES
    codec = Codec(space, MAX_LEN)
    algorithm, nets, update_options = make(codec)
    envs = vector_env([lambda: wrapper(SampledEnv(space, algorithm.policy.action_space), MAX_LEN)] * 2)
    envs.seed(0)
    collector = collector_class(algorithm, envs, VectorReplayBuffer(64, 2))
    before = [[p.detach().clone() for p in net.encoder.parts.parameters()] for net in nets]
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=16, reset_before_collect=True)
        algorithm.update(buffer=collector.buffer, **update_options)
    envs.close()
    for net, old in zip(nets, before, strict=True):
        changed = [not torch.equal(a, b) for a, b in zip(net.encoder.parts.parameters(), old, strict=True)]
        assert np.mean(changed) > 0.9
        assert all(p.isfinite().all() for p in net.parameters())
    collector.buffer.save_hdf5(str(tmp_path / "buffer.h5"))
    for buffer in (
        pickle.loads(pickle.dumps(collector.buffer)),
        VectorReplayBuffer.load_hdf5(str(tmp_path / "buffer.h5")),
    ):
        assert len(buffer) == 16
        check_buffer(buffer, codec)
    if wrapper is PadObservation:
        assert collector.buffer.obs["image"].dtype == np.uint8


def test_a_critic_without_action_shape_says_so():
    codec = Codec(SPACES["entities"])
    with pytest.raises(SpaceError, match="action_shape"):
        ContinuousCritic(preprocess_net=SpaceNet(codec))(np.zeros((1, 51)), np.zeros((1, 2)))


def test_the_mask_of_a_lone_list_gets_one_warning():
    codec = Codec(SPACES["sequence"], 2)
    batch, policy = Batch(obs=codec.pad_batch([[3]]), info=Batch()), dqn(codec)[0].policy
    with pytest.warns(UserWarning, match="mask of legal actions.*use_spaces") as caught:
        assert policy(batch).act.shape == policy(batch).act.shape == (1,)
    assert len(caught) == 1
    with pytest.raises(SpaceError, match=r"mask of legal actions.*use_spaces"):
        BatchedCollector(
            policy, DummyVectorEnv([lambda: PadObservation(SampledEnv(codec.space, Discrete(2)), 2)])
        )


def stacking(make, codec):
    """An algorithm of `make`, whose nets read stacks of three."""
    with mock.patch.dict(SIZES, stack_num=3):
        return make(codec)


@pytest.mark.parametrize("collector_class", [Collector, BatchedCollector])
@pytest.mark.parametrize("layout", ["flat", "padded"])
@pytest.mark.parametrize("make", [ppo, dqn])
def test_acting_sees_the_stacks_that_the_buffer_gives(make, layout, collector_class):
    envs = DummyVectorEnv([lambda: TimeLimit(SampledEnv(SPACES["entities"], Discrete(2)), 4)] * 2)
    envs = tianshou_ext.use_spaces(envs, layout=layout)
    algorithm, (net,), update_options = stacking(make, envs.codec)
    buffer, acted = VectorReplayBuffer(20, 2, stack_num=3), []
    with policy_within_training_step(algorithm.policy):
        with net.register_forward_hook(lambda _, given, result: acted.append(result[0])):
            collector_class(algorithm, envs, buffer).collect(n_step=20, reset_before_collect=True)
        stacks = buffer.sample(0)[0].obs
        assert buffer.done.sum() >= 4
        torch.testing.assert_close(net(stacks)[0], torch.stack(acted, 1).flatten(0, 1))
        assert not torch.allclose(net(stacks)[0], net(stacks[:, -1])[0])
        before = net.join[0].weight.clone()
        algorithm.update(buffer=buffer, **update_options)
    assert not torch.equal(net.join[0].weight, before)


def test_an_actor_that_drops_the_earlier_observations_is_refused_and_critics_take_stacks():
    codec = Codec(SPACES["entities"])
    algorithm, (actor, critic), update_options = stacking(sac, codec)
    envs = DummyVectorEnv([lambda: FlattenObservation(SampledEnv(codec.space, Box(-1, 1, (2,))))])
    buffer = VectorReplayBuffer(128, 1, stack_num=3)
    with policy_within_training_step(algorithm.policy):
        for collector_class in (BatchedCollector, Collector):
            with pytest.raises(SpaceError, match="never gets its state back"):
                collector_class(algorithm, envs, buffer).collect(n_step=110, reset_before_collect=True)
        algorithm.update(buffer=buffer, **update_options)
    assert all(net.join[0].weight.grad[:, :16].any() for net in (actor, critic))


def test_stacks_that_the_net_does_not_expect_are_named():
    codec = Codec(SPACES["entities"])
    with pytest.warns(UserWarning, match="stack_num=4"):
        assert SpaceNet(codec)(np.zeros((2, 4, 51)))[0].shape == (2, 4, 128)
    with pytest.raises(SpaceError, match=r"stack_num=3.*found \(4,\)"):
        SpaceNet(codec, stack_num=3)(np.zeros((2, 4, 51)))


def test_only_our_buffer_can_look_for_nulls_in_padded_lists():
    padded = Codec(SPACES["entities"]).pad_batch([{"me": [0, 0, np.nan], "others": []}])
    step = Batch(obs=padded, obs_next=padded, act=[0], rew=[0], terminated=[False], truncated=[False])
    ours, stock = tianshou_ext.VectorReplayBuffer(4, 1), VectorReplayBuffer(4, 1)
    ours.add(step)
    assert ours.hasnull()
    step.obs.me[:] = step.obs_next.me[:] = 0
    stock.add(step)
    # The key "values" hides a method of Batch. The manual says so; drop that line once this stops failing.
    with pytest.raises(TypeError, match="not callable"):
        stock.hasnull()
