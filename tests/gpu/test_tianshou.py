"""An algorithm on a GPU plays legally, learns what it would on the CPU, and is served without one."""

import copy

import numpy as np
import pytest
import torch
from tianshou.algorithm import A2C, DQN, PPO, SAC, TD3
from tianshou.data import Collector
from tianshou.utils.torch_utils import policy_within_training_step

import tianshou_ext
from rl_bridges import ExportedPolicy
from tests.dependent import cases as dependent
from tests.export.support import served, tianshou_actions
from tests.packed import cases
from tests.packed.cases import drawn, name_of, padded_keywords
from tests.packed.support import algorithm_for, assert_same_actions, assert_same_update, envs_of
from tests.packed.test_tianshou import continuous
from tianshou_ext import BatchedCollector, VectorReplayBuffer


def weights_of(algorithm):
    return torch.nn.utils.parameters_to_vector(algorithm.parameters()).detach().cpu()


def played(algorithm, envs, collector_class=BatchedCollector):
    """The envs refuse an illegal action."""
    collector = collector_class(algorithm, envs, VectorReplayBuffer(64, 2), exploration_noise=True)
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=32, reset_before_collect=True)
    return collector.buffer


def update_of(algorithm, buffer):
    before = weights_of(algorithm)
    np.random.seed(0)
    torch.manual_seed(0)
    with policy_within_training_step(algorithm.policy):
        algorithm.update(copy.deepcopy(buffer), *((16, 1) if isinstance(algorithm, PPO | A2C) else (24,)))
    return weights_of(algorithm) - before


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize(
    ("make", "cls", "memory"),
    [
        *((make, PPO, None) for make in [*cases.ALL, dependent.within_items, continuous]),
        *((make, DQN, None) for make in (cases.wait_first, cases.no_roles, cases.graph)),
        (cases.wait_first, SAC, None),
        (cases.per_item, A2C, None),
        (cases.wait_first, PPO, 4),
    ],
    ids=name_of,
)
def test_an_update_and_the_greedy_actions_equal_those_on_the_cpu(make, cls, memory, layout):
    envs = envs_of(make, **make(6).keywords if layout == "packed" else padded_keywords(make, 6))
    on_cpu, on_gpu = (algorithm_for(envs, cls, memory=memory).to(device) for device in ("cpu", "cuda"))
    played(on_gpu, envs, Collector)
    buffer = played(on_gpu, envs)
    assert_same_update(update_of(on_gpu, buffer), update_of(on_cpu, buffer))
    observations, infos = drawn(make(6), 8)
    expected = tianshou_actions(on_gpu.policy, envs.bridge, observations, infos)
    assert_same_actions(served(on_gpu).batch(observations, infos), expected)


@pytest.mark.parametrize(
    ("make", "cls"),
    [(cases.dict_action, PPO), (cases.graph, DQN), (continuous, SAC), (continuous, TD3)],
    ids=name_of,
)
def test_it_is_exported_and_restored_and_stays_where_it_is(make, cls, tmp_path):
    envs = envs_of(make, **make(6).keywords, normalize=True)
    algorithm = algorithm_for(envs, cls).to("cuda")
    update_of(algorithm, buffer := played(algorithm, envs))
    tianshou_ext.export_policy(algorithm, tmp_path / "policy")
    tianshou_ext.save_checkpoint(algorithm, tmp_path)
    assert all(one.is_cuda for one in algorithm.parameters())
    observations, infos = drawn(make(6), 8)
    expected = tianshou_actions(algorithm.policy, envs.bridge, observations, infos)
    assert_same_actions(ExportedPolicy(tmp_path / "policy").batch(observations, infos), expected)

    tianshou_ext.load_checkpoint(restored := algorithm_for(envs, cls).to("cuda"), tmp_path)
    assert_same_update(update_of(restored, buffer), update_of(algorithm, buffer))


def test_demonstrations_are_learnt_by_heart():
    case = cases.components(6)
    envs, (observations, infos) = envs_of(cases.components, **case.keywords), drawn(case, 4, seed=3)
    actions = served(algorithm_for(envs), explore=True, seed=0).batch(observations, infos)
    ppo = tianshou_ext.make_algorithm(PPO, envs).to("cuda")
    tianshou_ext.pretrain(ppo, observations, actions, infos, updates=250)
    assert_same_actions(served(ppo).batch(observations, infos), actions)
