"""Tianshou's and SB3's contestants in whole training."""

from collections.abc import Callable
from typing import Any

import envpool
import torch
from stable_baselines3 import PPO as SB3PPO
from tianshou import data as stock
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.trainer import OffPolicyTrainer, OffPolicyTrainerParams, OnPolicyTrainer, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteCritic

import tianshou_ext
from benchmarks.plain_loops import ENTROPY, GAMMA, LAMBDA, LEARNING_RATE, PPO_GRADIENT_CLIP
from benchmarks.tianshou_contestants import HIDDEN, PoolForSb3, make_policy, python_envs

TASK = "CartPole-v1"
PPO_OPTIONS = {"gamma": GAMMA, "gae_lambda": LAMBDA, "ent_coef": ENTROPY, "max_grad_norm": PPO_GRADIENT_CLIP}
_QUIET = {"max_epochs": 10**6, "verbose": False, "show_progress": False}


class Training:
    """Each call is one epoch of Tianshou's trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.algorithm = trainer, trainer.algorithm
        self.collector = trainer.params.training_collector
        trainer.reset()

    def __call__(self) -> int:
        before = self.collector.collect_step
        self.trainer.execute_epoch()
        return self.collector.collect_step - before

    def close(self) -> None:
        self.collector.close()


def on_policy(algorithm: Any, collector: Any, sizes: tuple[int, int, int]) -> Training:
    batch, minibatch, epochs = sizes
    params = OnPolicyTrainerParams(
        training_collector=collector,
        epoch_num_steps=batch,
        collection_step_num_env_steps=batch,
        batch_size=minibatch,
        update_step_num_repetitions=epochs,
        **_QUIET,
    )
    return Training(OnPolicyTrainer(algorithm, params))


def ppo(parts: str, sizes: tuple[int, int, int], seed: int = 0) -> Training:
    """`parts` is "stock", "drop-ins" for our collector and buffer, or "make_algorithm" for that too."""
    envs, options = _envs(parts, 64, seed), {"max_batchsize": 1024, **PPO_OPTIONS}
    if parts == "make_algorithm":
        sizes_of_net = {"hidden_sizes": HIDDEN, "activation": torch.nn.Tanh}
        algorithm = tianshou_ext.make_algorithm(
            PPO, envs, encoder=None, encoder_kwargs=sizes_of_net, **options
        )
    else:
        body = Net(state_shape=(4,), hidden_sizes=HIDDEN, activation=torch.nn.Tanh)
        critic, optim = DiscreteCritic(preprocess_net=body), AdamOptimizerFactory(lr=LEARNING_RATE)
        algorithm = PPO(policy=make_policy(TASK), critic=critic, optim=optim, **options)
    return on_policy(algorithm, _collector(parts, algorithm, envs, sizes[0]), sizes)


def dqn(
    parts: str,
    count: int,
    capacity: int,
    n_step: int,
    steps_per_update: int,
    steps: int,
    seed: int = 0,
    lr: float = LEARNING_RATE,
    epsilon: float = 0.1,
) -> Training:
    envs = _envs(parts, count, seed)
    options = {"n_step_return_horizon": n_step, "target_update_freq": 50, "huber_loss_delta": 1.0}
    optim = AdamOptimizerFactory(lr=lr)
    if parts == "make_algorithm":
        kwargs = {"encoder_kwargs": {"hidden_sizes": HIDDEN}, "policy_kwargs": {"eps_training": epsilon}}
        algorithm = tianshou_ext.make_algorithm(DQN, envs, encoder=None, optim=optim, **kwargs, **options)
    else:
        model = Net(state_shape=(4,), action_shape=2, hidden_sizes=HIDDEN)
        policy = DiscreteQLearningPolicy(model=model, action_space=envs.action_space[0], eps_training=epsilon)
        algorithm = DQN(policy=policy, optim=optim, **options)
    params = OffPolicyTrainerParams(
        training_collector=_collector(parts, algorithm, envs, capacity),
        epoch_num_steps=steps,
        collection_step_num_env_steps=count,
        batch_size=256,
        update_step_num_gradient_steps_per_sample=1 / steps_per_update,
        **_QUIET,
    )
    return Training(OffPolicyTrainer(algorithm, params))


def sb3_ppo(sizes: tuple[int, int, int], fused: bool) -> Callable[[], int]:
    """On a pool. SB3's default is torch's unfused Adam."""
    batch, minibatch, epochs = sizes
    model = SB3PPO(
        "MlpPolicy",
        PoolForSb3(envpool.make_gymnasium(TASK, num_envs=64, seed=0)),
        learning_rate=LEARNING_RATE,
        n_steps=batch // 64,
        batch_size=minibatch,
        n_epochs=epochs,
        policy_kwargs={"net_arch": HIDDEN, "optimizer_kwargs": {"fused": fused, "eps": 1e-5}},
        device="cpu",
        **PPO_OPTIONS,
    )

    def work() -> int:
        model.learn(batch, reset_num_timesteps=False)
        return batch

    return work


def _envs(parts: str, count: int, seed: int) -> Any:
    torch.manual_seed(seed)
    if parts == "stock":
        # Tianshou's Collector is quicker on these than on a pool.
        envs = python_envs(TASK, count, "Dummy")
        envs.seed(seed * count)
        return envs
    envs = tianshou_ext.EnvPoolVectorEnv.make(TASK, count, seed=seed * count)
    return tianshou_ext.use_spaces(envs) if parts == "make_algorithm" else envs


def _collector(parts: str, algorithm: Any, envs: Any, capacity: int) -> stock.Collector:
    if parts == "stock":
        buffer = stock.VectorReplayBuffer(capacity, len(envs))
        return stock.Collector(algorithm, envs, buffer, exploration_noise=True)
    buffer = tianshou_ext.VectorReplayBuffer(capacity, len(envs))
    return tianshou_ext.BatchedCollector(algorithm, envs, buffer, exploration_noise=True)
