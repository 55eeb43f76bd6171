"""What the encoder learns with its default settings, beside a 256x256 MLP on the same padded vector."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ray
import torch
from matplotlib.figure import Figure
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from benchmarks.harness import Table, two_at_a_time
from benchmarks.tasks import ROUNDS, GoalId, KeysAndDoors, MarkedItem, MarkedNeighbour, NearestItem
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, SpaceNet, VectorReplayBuffer

MINIGRID = "MiniGrid-Empty-Random-6x6-v0"
TASKS = [MarkedItem, MarkedNeighbour, NearestItem, GoalId, KeysAndDoors, MINIGRID]
EPOCHS, LEARNING_RATE, MLP = 4, 1e-3, [256, 256]


class Schedule(NamedTuple):
    envs: int
    batch: int
    minibatch: int
    iterations: int
    gamma: float
    best_return: float


def schedule_of(task) -> Schedule:
    return (
        Schedule(16, 512, 128, 48, 0.95, 1) if task == MINIGRID else Schedule(32, 2048, 256, 24, 0.0, ROUNDS)
    )


def rllib_curve(task, encoder: bool, seed: int, iterations: int) -> list[float]:
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    plan, config = schedule_of(task), PPOConfig().debugging(seed=seed).env_runners(num_env_runners=0)
    if task == MINIGRID:
        rllib_ext.use_envpool(config, task, num_envs=plan.envs)
    else:
        config.environment(task)
        rllib_ext.use_batching(config.env_runners(num_envs_per_env_runner=plan.envs))
    config.training(train_batch_size_per_learner=plan.batch, minibatch_size=plan.minibatch, num_epochs=EPOCHS)
    config.training(lr=[[0, LEARNING_RATE], [(plan.iterations + 1) * plan.batch, 0.0]], gamma=plan.gamma)
    config.rl_module(model_config={"fcnet_hiddens": MLP})
    options = {} if encoder else {"encoder": None, "layout": "flat"}
    algorithm = rllib_ext.use_spaces(config, max_len=getattr(task, "max_len", None), **options).build_algo()
    returns = [algorithm.train()["env_runners"].get("episode_return_mean", np.nan) for _ in range(iterations)]
    algorithm.stop()
    return [one / plan.best_return for one in returns]


def tianshou_curve(task, encoder: bool, seed: int, iterations: int) -> list[float]:
    torch.manual_seed(seed)
    np.random.seed(seed)
    plan = schedule_of(task)
    if task == MINIGRID:
        envs = EnvPoolVectorEnv.make(task, plan.envs, seed=1000 * seed)
    else:
        envs = DummyVectorEnv([task] * plan.envs)
        envs.seed(1000 * seed)
    layout = "auto" if encoder else "flat"
    envs = tianshou_ext.use_spaces(envs, max_len=getattr(task, "max_len", None), layout=layout)
    actions = envs.action_space[0]
    net = SpaceNet(envs.codec) if encoder else Net(state_shape=envs.codec.flat_space.shape, hidden_sizes=MLP)
    actor = DiscreteActor(preprocess_net=net, action_shape=actions.n, softmax_output=False)
    algorithm = PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=actions),
        critic=DiscreteCritic(preprocess_net=net),
        optim=AdamOptimizerFactory(lr=LEARNING_RATE).with_lr_scheduler_factory(
            LRSchedulerFactoryLinear(1, plan.iterations * plan.batch, plan.batch)
        ),
        gamma=plan.gamma,
        max_grad_norm=0.5,
        # Once every answer of a quiz is right, it would blow up mere noise.
        advantage_normalization=task == MINIGRID,
    )
    collector = BatchedCollector(algorithm, envs, VectorReplayBuffer(plan.batch, plan.envs))
    collector.reset()
    curve, returns = [], []
    with policy_within_training_step(algorithm.policy):
        for _ in range(iterations):
            returns += list(collector.collect(n_step=plan.batch).returns)
            curve.append(np.mean(returns[-100:] or np.nan) / plan.best_return)  # as RLlib reports it
            algorithm.update(buffer=collector.buffer, batch_size=plan.minibatch, repeat=EPOCHS)
            collector.reset_buffer(keep_statistics=True)
    collector.close()
    return curve


def learning(quick: bool) -> Table:
    with two_at_a_time() as workers:
        jobs = {
            (task, encoder, train): [
                workers.submit(train, task, encoder, seed, 1 if quick else schedule_of(task).iterations)
                for seed in range(3 if encoder and not quick else 1)
            ]
            for task, encoder, train in product(TASKS, (True, False), (rllib_curve, tianshou_curve))
        }
    table = Table(
        "Score while exploring, at the end of training (one figure per seed)",
        ["Task", "Steps", "Encoder, RLlib", "Encoder, Tianshou", "MLP, RLlib", "MLP, Tianshou"],
    )
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, task in zip(figure.subplots(2, 3, sharey=True).flat, TASKS, strict=True):
        plan, name = schedule_of(task), getattr(task, "__name__", task)
        iterations = 1 if quick else plan.iterations
        steps = np.arange(1, iterations + 1) * plan.batch
        row = [name, f"{steps[-1]:,}"]
        for encoder, label, colour in [(True, "SpaceEncoder", "tab:blue"), (False, "MLP", "tab:orange")]:
            for train, framework, style in [(rllib_curve, "RLlib", "-"), (tianshou_curve, "Tianshou", "--")]:
                curves = [job.result() for job in jobs[task, encoder, train]]
                lines = axes.plot(steps / 1000, np.transpose(curves), style, color=colour, linewidth=1)
                lines[0].set_label(f"{label}, {framework}")
                row.append(", ".join(f"{curve[-1]:.2f}" for curve in curves))
        axes.set(title=name, ylim=(0, 1.02))
        table.rows.append(row)
    figure.supxlabel("thousand env steps")
    figure.supylabel("score")
    figure.axes[0].legend(loc="lower right", fontsize="small")
    if not quick:
        figure.savefig(Path(__file__).parents[1] / "docs" / "learning.png", dpi=100)
    return table


CASES = {"learning": learning}
