"""make_algorithm's DQN, TD3 and DDPG explore while they train, and nowhere else."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tianshou.algorithm import DDPG, DQN, TD3
from tianshou.data import Batch, Collector
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.torch_utils import policy_within_training_step

from tests.defaults.support import SMALL, received_in, scripted_envs
from tianshou_ext import BatchedCollector, VectorReplayBuffer, make_algorithm

COLLECTORS = [Collector, BatchedCollector]


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0), torch.manual_seed(0)


def deviations(cls, collector_class, is_training=True, **options):
    """Of 2,000 actions from the greedy one. The observation never changes."""
    envs = scripted_envs({"actions": Discrete(100) if cls is DQN else Box(-1, 1, (1,))}, 20)
    algorithm = pickle.loads(pickle.dumps(make_algorithm(cls, envs, **SMALL)))
    greedy = algorithm.policy(Batch(obs=np.zeros((1, 2), np.float32), info={})).act.item()
    with policy_within_training_step(algorithm.policy, is_training):
        collector_class(algorithm, envs, **options).collect(n_step=2000, reset_before_collect=True)
    return np.ravel(received_in(envs)) - greedy


@pytest.mark.parametrize("collector_class", COLLECTORS)
@pytest.mark.parametrize("options", [{}, {"exploration_noise": True}])
def test_training_explores_once(collector_class, options):
    assert np.mean(deviations(DQN, collector_class, **options) != 0) == pytest.approx(0.1, abs=0.02)
    for cls in (TD3, DDPG):
        assert deviations(cls, collector_class, **options).std() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("cls", [DQN, TD3])
def test_testing_does_not_and_neither_does_a_collector_that_is_told_so(cls):
    for collector_class in COLLECTORS:
        assert np.abs(deviations(cls, collector_class, is_training=False)).max() < 1e-6
    assert np.abs(deviations(cls, BatchedCollector, exploration_noise=False)).max() < 1e-6


def test_targets_stay_greedy_in_eval_mode():
    envs = scripted_envs({"actions": Discrete(100), "length": None})
    dqn = make_algorithm(DQN, envs, policy_kwargs={"eps_training": 1.0}, **SMALL).eval()
    collector = BatchedCollector(dqn, envs)
    collector.collect(n_step=64, reset_before_collect=True)
    with policy_within_training_step(dqn.policy):
        batch, indices = collector.buffer.sample(0)
        returns = dqn._preprocess_batch(batch, collector.buffer, indices).returns
    assert returns.std() < 1e-6 and not dqn.policy.training


@pytest.mark.parametrize("collector_class", COLLECTORS)
def test_a_trainer_finds_the_one_action_that_pays(collector_class):
    envs = scripted_envs({"actions": Discrete(5), "length": 1}, 8)
    dqn = make_algorithm(DQN, envs, gamma=0.0, **SMALL)
    batch = Batch(obs=np.zeros((1, 2), np.float32), info={})
    best = dqn.policy(batch).logits.argmin().item()
    for worker in envs.venv.workers:
        worker.env.config = {"length": 1, "pay": lambda _, env=worker.env: float(env.received[-1] == best)}
    collector = collector_class(dqn, envs, VectorReplayBuffer(2000, 8))
    sizes = {
        "epoch_num_steps": 1600,
        "collection_step_num_env_steps": 8,
        "update_step_num_gradient_steps_per_sample": 0.25,
    }
    dqn.run_training(
        OffPolicyTrainerParams(training_collector=collector, max_epochs=1, show_progress=False, **sizes)
    )
    assert dqn.policy(batch).act.item() == best
