"""Tianshou trains on packed observations as on padded ones, and says where it cannot."""

import pickle

import cloudpickle
import numpy as np
import pytest
import tianshou.data
import torch
from gymnasium.spaces import Box
from tianshou.algorithm import A2C, DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.data import Collector
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges import SpaceError
from tests.packed import cases
from tests.packed.cases import ALL, ONE_CHOICE, name_of, padded_keywords
from tests.packed.support import algorithm_for, assert_same_update, envs_of
from tianshou_ext import BatchedCollector, SpaceNet, VectorReplayBuffer, make_algorithm


def continuous(n):
    return cases.listed(n, Box(2, 3, (2,)), {}, lambda obs, info, action: (action >= 2).all())


def trained(make, cls, keywords, is_stock=False):
    envs = envs_of(make, **keywords, normalize=True)
    explores = make in (*ONE_CHOICE, continuous)  # other actions take other random numbers in each layout
    algorithm = algorithm_for(envs, cls, policy_kwargs={} if explores else {"deterministic_eval": True})
    buffer = (tianshou.data.VectorReplayBuffer if is_stock else VectorReplayBuffer)(64, 2)
    collector = (Collector if is_stock else BatchedCollector)(algorithm, envs, buffer, exploration_noise=True)
    before = torch.nn.utils.parameters_to_vector(algorithm.parameters()).detach()
    np.random.seed(0)
    with policy_within_training_step(algorithm.policy, explores):
        collector.collect(n_step=32, reset_before_collect=True)
    buffer = pickle.loads(pickle.dumps(buffer))
    torch.manual_seed(0)
    with policy_within_training_step(algorithm.policy):
        algorithm.update(buffer, *((16, 1) if cls in (PPO, A2C) else (24,)))
    return torch.nn.utils.parameters_to_vector(algorithm.parameters()).detach() - before


PAIRS = [
    *((make, PPO) for make in ALL),
    *((make, DQN) for make in ONE_CHOICE),
    (cases.per_item, A2C),
    (cases.wait_first, A2C),
    (cases.wait_first, SAC),
    (continuous, PPO),
    (continuous, SAC),
]


@pytest.mark.parametrize(("make", "cls"), PAIRS, ids=name_of)
def test_an_update_equals_that_of_the_padded_layout(make, cls):
    padded = padded_keywords(make, 6)
    # PPO's loss is a mean over the slots, so only the same bound gives the same.
    has_slots = cls is PPO and make in (cases.per_item, cases.lone_per_item)
    packed = (padded if has_slots else make(6).keywords) | {"layout": "packed"}
    assert_same_update(trained(make, cls, packed), trained(make, cls, padded))


@pytest.mark.parametrize(
    ("make", "cls"),
    [(cases.wait_first, PPO), (cases.wait_first, DQN), (cases.no_roles, DQN), (cases.per_item, PPO)],
    ids=name_of,
)
def test_tianshous_own_collector_and_buffer_take_it(make, cls):
    found = trained(make, cls, make(6).keywords, is_stock=True)
    assert found.isfinite().all()
    if cls is PPO:  # the buffers draw other samples
        assert_same_update(found, trained(make, cls, make(6).keywords))


@pytest.mark.parametrize(
    "make", [cases.wait_first, cases.components, cases.per_item, cases.lone_per_item], ids=name_of
)
@pytest.mark.parametrize("collector", [Collector, BatchedCollector])
def test_random_and_sampled_actions_are_legal(make, collector):
    envs = pickle.loads(cloudpickle.dumps(envs_of(make, n=80, **make(80).keywords)))
    collector = collector(make_algorithm(PPO, envs), envs)
    for random in (True, False):
        assert (
            collector.collect(n_step=20, random=random, reset_before_collect=True).n_collected_episodes == 4
        )


def test_a_buffer_keeps_no_mask_of_the_actions_width():
    envs = envs_of(cases.wait_first, n=80, **cases.wait_first(80).keywords)
    BatchedCollector(make_algorithm(DQN, envs), envs, buffer := VectorReplayBuffer(8, 2)).collect(
        8, reset_before_collect=True
    )
    assert "action_mask" not in buffer.info
    assert buffer.obs_next[0, 0] is buffer.obs[1, 0]


def test_parts_that_need_rectangles_ask_for_max_len():
    envs, asks = (
        envs_of(cases.pointer, **cases.pointer(6).keywords),
        r"arrays of one shape.*\['jobs'\]. Pass max_len=32",
    )
    space = envs.action_space[0]
    mlp = DiscreteActorPolicy(
        actor=DiscreteActor(preprocess_net=Net(state_shape=1), action_shape=6), action_space=space
    )
    unmasked = DiscreteQLearningPolicy(
        model=DiscreteActor(preprocess_net=SpaceNet(envs.codec), action_shape=6), action_space=space
    )
    for call in (
        lambda: envs.observation_space[0].shape,
        lambda: BatchedCollector(mlp, envs),
        lambda: BatchedCollector(unmasked, envs),
        lambda: SpaceNet(envs.codec, action_shape=2),
        lambda: make_algorithm(PPO, envs_of(cases.no_roles), encoder=None),
    ):
        with pytest.raises(SpaceError, match=asks):
            call()


def test_a_large_ignored_part_is_not_stored_though_all_lists_have_a_bound():
    envs = envs_of(cases.much_ignored, **cases.much_ignored(6).keywords)
    collector = BatchedCollector(make_algorithm(PPO, envs), envs, buffer := VectorReplayBuffer(8, 2))
    collector.collect(8, reset_before_collect=True)
    assert max(len(row) for row in buffer.obs[:, 0]) <= 4 + 8 + 6 * (1 + 1 + 8)
