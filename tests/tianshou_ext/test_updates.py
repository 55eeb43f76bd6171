"""Sampling, n-step returns and the optimiser's step, against Tianshou's own."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tianshou import data as stock
from tianshou.algorithm import A2C, DDPG, DQN, PPO, SAC, TD3, Algorithm, DiscreteSAC
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear, RMSpropOptimizerFactory
from tianshou.data import Batch
from tianshou.utils.torch_utils import policy_within_training_step
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tianshou_ext as ours
from rl_bridges.nn import stepping
from tests.tianshou_ext.support import assert_same
from tests.tianshou_ext.test_buffers import OPTIONS, transitions
from tianshou_ext.learner import algorithms
from tianshou_ext.learner.n_step import compute_nstep_return


def uneven(name, **options):
    """One sub-buffer has wrapped, two are partly full, and one is empty."""
    buffers = [getattr(module, name)(48, 4, **OPTIONS[name], **options) for module in (ours, stock)]
    random = np.random.default_rng(0)
    for time in range(30):
        ids = np.flatnonzero([time % 3 == 0, False, True, time % 7 == 0])
        batch = transitions(random, len(ids))
        batch.truncated = random.random(len(ids)) < 0.1
        for buffer in buffers:
            buffer.add(copy.deepcopy(batch), ids)
    return buffers


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("options", [{}, {"ignore_obs_next": True}, {"stack_num": 3}])
def test_rows_neighbours_and_returns_equal_tianshous(name, options):
    mine, theirs = uneven(name, **options)
    for index in (np.arange(-3, 51), 5, [0, 47]):
        assert_same(mine.next(index), theirs.next(index))
        assert_same(mine.prev(index), theirs.prev(index))
    rows = theirs.sample_indices(0)
    assert_same(mine[rows], theirs[rows])

    def target(buffer, indices):
        return torch.from_numpy(buffer[indices].obs_next.position).flatten(1)

    for n_step in (1, 2, 5):
        found = compute_nstep_return(mine[rows], mine, rows, target, 0.9, n_step)
        expected = Algorithm.compute_nstep_return(theirs[rows], theirs, rows, target, 0.9, n_step)
        torch.testing.assert_close(found.returns, expected.returns)
        assert type(found.get("weight")) is type(expected.get("weight"))


def test_each_stored_row_is_as_likely_as_any_other():
    mine, theirs = uneven("VectorReplayBuffer")
    rows, counts = np.unique(mine.sample_indices(20_000), return_counts=True)
    assert rows.tolist() == sorted(theirs.sample_indices(0))
    assert chisquare(counts).pvalue > 0.01
    for size in (0, None, -1):
        assert_same(mine.sample_indices(size), theirs.sample_indices(size))


@pytest.mark.parametrize(
    ("name", "options"),
    [("PrioritizedVectorReplayBuffer", {}), ("VectorReplayBuffer", {"stack_num": 3, "sample_avail": True})],
)
def test_other_ways_to_sample_stay_tianshous(name, options):
    samples = []
    for buffer in uneven(name, **options):
        np.random.seed(0)
        samples.append(buffer.sample_indices(50))
    assert_same(*samples)


def trained(cls, task, **options):
    torch.manual_seed(0), np.random.seed(0)
    envs = ours.use_spaces(ours.EnvPoolVectorEnv.make(task, 4, seed=0, max_episode_steps=9))
    algorithm = ours.make_algorithm(cls, envs, encoder_kwargs={"hidden_sizes": [16]}, **options)
    collector = ours.BatchedCollector(algorithm, envs, ours.VectorReplayBuffer(64, 4))
    collector.collect(n_step=100, reset_before_collect=True)
    with policy_within_training_step(algorithm.policy):
        for number in range(4):
            # A policy that samples in an update moves the stream on.
            torch.manual_seed(number)
            sizes = {"batch_size": 16, "repeat": 2} if issubclass(cls, A2C) else {"sample_size": 32}
            algorithm.update(buffer=collector.buffer, **sizes)
    collector.close()
    return algorithm


def falling():
    return AdamOptimizerFactory(lr=1e-2).with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, 5, 1))


@pytest.mark.parametrize(
    ("cls", "task", "options"),
    [
        (PPO, "CartPole-v1", {"optim": falling(), "max_grad_norm": 0.05}),
        (PPO, "Pendulum-v1", {"max_grad_norm": None, "value_clip": True}),
        (PPO, "CartPole-v1", {"recompute_advantage": True}),
        (A2C, "CartPole-v1", {"optim": RMSpropOptimizerFactory(lr=1e-3)}),
        (DQN, "CartPole-v1", {"n_step_return_horizon": 3, "optim": AdamOptimizerFactory(weight_decay=0.1)}),
        (DiscreteSAC, "CartPole-v1", {"n_step_return_horizon": 2}),
        *((cls, "Pendulum-v1", {"n_step_return_horizon": 3}) for cls in (SAC, TD3, DDPG)),
    ],
)
def test_make_algorithm_learns_the_weights_of_tianshous_own_steps(cls, task, options, monkeypatch):
    found = trained(cls, task, **options)
    assert type(found) is cls and type(found._optimizers[0]) is not Algorithm.Optimizer
    monkeypatch.setattr(algorithms, "quicken_optimizers", lambda algorithm: None)
    monkeypatch.setattr(algorithms, "is_known_release", lambda: False)
    expected = trained(cls, task, **options)
    torch.testing.assert_close(list(found.parameters()), list(expected.parameters()), atol=2e-5, rtol=1e-4)
    expected.load_state_dict(found.state_dict())


@pytest.mark.parametrize("cls", [DQN, PPO])
def test_a_pickled_algorithm_acts_as_before(cls):
    algorithm = trained(cls, "CartPole-v1")
    batch = Batch(obs=np.eye(4, dtype=np.float32), info={})
    assert_same(pickle.loads(pickle.dumps(algorithm)).policy(batch).logits, algorithm.policy(batch).logits)


def test_an_update_allocates_nothing_as_long_as_a_column():
    envs = ours.use_spaces(ours.EnvPoolVectorEnv.make("CartPole-v1", 4, seed=0))
    algorithm = ours.make_algorithm(DQN, envs, n_step_return_horizon=3)
    collector = ours.BatchedCollector(algorithm, envs, ours.VectorReplayBuffer(10**6, 4))
    collector.collect(n_step=100, reset_before_collect=True)
    with policy_within_training_step(algorithm.policy):
        algorithm.update(collector.buffer, 32)
        tracemalloc.start()
        algorithm.update(collector.buffer, 32)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 100_000


def test_adam_is_right_for_weights_whose_moments_have_another_layout():
    results = []
    for step in (stepping.step, torch.optim.Adam.step):
        torch.manual_seed(0)
        layer = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(layer.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(torch.randn(2, 3, 4, 4)).square().sum().backward()
            step(optimizer)
            # As a restore from NumPy leaves them.
            for state in optimizer.state.values():
                state.update({name: moment.contiguous() for name, moment in state.items()})
        results.append(layer.weight)
    torch.testing.assert_close(*results)


def test_adam_steps_on_when_a_restore_has_made_tensors_of_its_options():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam([weight], 0.1)
    weight.sum().backward()
    stepping.step(optimizer)
    (group,) = optimizer.param_groups
    group.update({name: torch.tensor(group[name]) for name in ("eps", "weight_decay", "amsgrad", "maximize")})
    stepping.step(optimizer)
    assert weight.tolist() == pytest.approx([0.8, 0.8])


def test_hooks_on_the_step_still_run():
    weight, calls = torch.ones(2, requires_grad=True), []
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    stepping.step(optimizer)
    for register in (optimizer.register_step_post_hook, register_optimizer_step_pre_hook):
        with register(lambda *_: calls.append(1)):
            stepping.step(optimizer)
    assert calls == [1, 1]
