"""Whole training runs on 64 CartPoles, with Tianshou's parts or with ours."""

import time
from dataclasses import dataclass
from typing import Any

import envpool
import numpy as np
import torch
from tianshou import data as stock
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteCritic

import tianshou_ext
from benchmarks.tianshou_contestants import HIDDEN, make_policy, python_envs

TASK, ENVS = "CartPole-v1", 64


@dataclass
class Run:
    seconds: float
    test_return: float


def ppo(parts: str, seed: int, steps: int, rollout: int, minibatch: int, epochs: int) -> Run:
    _seed(seed)
    critic = DiscreteCritic(
        preprocess_net=Net(state_shape=(4,), hidden_sizes=HIDDEN, activation=torch.nn.Tanh)
    )
    algorithm = PPO(
        policy=make_policy(TASK), critic=critic, optim=AdamOptimizerFactory(lr=1e-3), max_batchsize=rollout
    )
    params = OnPolicyTrainerParams(
        training_collector=_collector(parts, algorithm, seed, rollout),
        collection_step_num_env_steps=rollout,
        batch_size=minibatch,
        update_step_num_repetitions=epochs,
        **_one_quiet_epoch(steps),
    )
    return _train(algorithm, params)


def dqn(parts: str, seed: int, steps: int, updates_per_step: float) -> Run:
    _seed(seed)
    policy = DiscreteQLearningPolicy(
        model=Net(state_shape=(4,), action_shape=2, hidden_sizes=HIDDEN),
        action_space=envpool.make_spec(TASK).action_space,
        eps_training=0.1,
    )
    algorithm = DQN(
        policy=policy, optim=AdamOptimizerFactory(lr=1e-3), n_step_return_horizon=3, target_update_freq=50
    )
    params = OffPolicyTrainerParams(
        training_collector=_collector(parts, algorithm, seed, 100_000),
        collection_step_num_env_steps=ENVS,
        batch_size=64,
        update_step_num_gradient_steps_per_sample=updates_per_step,
        **_one_quiet_epoch(steps),
    )
    return _train(algorithm, params)


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)


def _one_quiet_epoch(steps: int) -> dict[str, Any]:
    return {"max_epochs": 1, "epoch_num_steps": steps, "verbose": False, "show_progress": False}


def _collector(parts: str, algorithm: Any, seed: int, size: int) -> stock.Collector:
    if parts == "Dummy":
        envs = python_envs(TASK, ENVS, "Dummy")
        envs.seed(seed * ENVS)
    else:
        envs = envpool.make_gymnasium(TASK, num_envs=ENVS, seed=seed * ENVS)
    if parts == "ours":
        buffer = tianshou_ext.VectorReplayBuffer(size, ENVS)
        return tianshou_ext.BatchedCollector(algorithm, envs, buffer, exploration_noise=True)
    return stock.Collector(algorithm, envs, stock.VectorReplayBuffer(size, ENVS), exploration_noise=True)


def _train(algorithm: Any, params: Any) -> Run:
    started = time.perf_counter()
    algorithm.run_training(params)
    seconds = time.perf_counter() - started
    params.training_collector.close()

    tester = tianshou_ext.BatchedCollector(
        algorithm, tianshou_ext.EnvPoolVectorEnv.make(TASK, 32, seed=10_000)
    )
    test_return = tester.collect(n_episode=32, reset_before_collect=True).returns.mean()
    tester.close()
    return Run(seconds, float(test_return))
