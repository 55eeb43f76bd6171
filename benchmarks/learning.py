"""What the encoder learns in 50k steps, beside a 256x256 MLP on the same padded vector."""

from pathlib import Path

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

from benchmarks.harness import Table
from benchmarks.tasks import ROUNDS, MarkedItem, MarkedNeighbour
from rl_bridges import Codec
from rl_bridges.wrappers import FlattenObservation
from rllib_ext import BatchedEnvRunner, use_spaces
from tianshou_ext import BatchedCollector, SpaceNet, VectorReplayBuffer

ENVS, BATCH, MINIBATCH, EPOCHS, LEARNING_RATE, ITERATIONS = 32, 2048, 256, 4, 1e-3, 24
MLP = [256, 256]


def rllib_curve(task, encoder: bool, seed: int, iterations: int) -> list[float]:
    config = PPOConfig().environment(task).debugging(seed=seed)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS, env_runner_cls=BatchedEnvRunner)
    config.training(train_batch_size_per_learner=BATCH, minibatch_size=MINIBATCH, num_epochs=EPOCHS)
    config.training(lr=[[0, LEARNING_RATE], [(ITERATIONS + 1) * BATCH, 0.0]], gamma=0.0)
    config.rl_module(model_config={"fcnet_hiddens": MLP})
    algorithm = use_spaces(config, max_len=task.max_len, encoder="set" if encoder else None).build_algo()
    curve = [algorithm.train()["env_runners"]["episode_return_mean"] / ROUNDS for _ in range(iterations)]
    algorithm.stop()
    return curve


def tianshou_curve(task, encoder: bool, seed: int, iterations: int) -> list[float]:
    torch.manual_seed(seed)
    np.random.seed(seed)
    envs = DummyVectorEnv([lambda: FlattenObservation(task(), task.max_len)] * ENVS)
    envs.seed(1000 * seed)
    codec = Codec(task.observation_space, task.max_len)
    net = SpaceNet(codec) if encoder else Net(state_shape=codec.flat_space.shape, hidden_sizes=MLP)
    actor = DiscreteActor(preprocess_net=net, action_shape=4, softmax_output=False)
    algorithm = PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=task.action_space),
        critic=DiscreteCritic(preprocess_net=net),
        optim=AdamOptimizerFactory(lr=LEARNING_RATE).with_lr_scheduler_factory(
            LRSchedulerFactoryLinear(1, ITERATIONS * BATCH, BATCH)
        ),
        gamma=0.0,
        max_grad_norm=0.5,
        advantage_normalization=False,  # once every answer is right, it would blow up mere noise
    )
    collector = BatchedCollector(algorithm, envs, VectorReplayBuffer(BATCH, ENVS))
    collector.reset()
    curve = []
    with policy_within_training_step(algorithm.policy):
        for _ in range(iterations):
            curve.append(collector.collect(n_step=BATCH).returns.mean() / ROUNDS)
            algorithm.update(buffer=collector.buffer, batch_size=MINIBATCH, repeat=EPOCHS)
            collector.reset_buffer()
    return curve


def learning(quick: bool) -> Table:
    ray.init(address="local", include_dashboard=False, ignore_reinit_error=True)
    iterations, seeds = (1, 1) if quick else (ITERATIONS, 3)
    table = Table(
        f"Share of right answers while exploring, after {iterations * BATCH:,} steps (one figure per seed)",
        ["Task", "Framework", "Encoder", "Padded MLP"],
    )
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    cases = [(MarkedItem, "RLlib"), (MarkedItem, "Tianshou"), (MarkedNeighbour, "Tianshou")]
    for axes, (task, framework) in zip(figure.subplots(1, 3, sharey=True), cases, strict=True):
        train, row = rllib_curve if framework == "RLlib" else tianshou_curve, [task.__name__, framework]
        for encoder, label, colour in [
            (True, "SpaceEncoder", "tab:blue"),
            (False, "padded MLP", "tab:orange"),
        ]:
            curves = [train(task, encoder, seed, iterations) for seed in range(seeds)]
            lines = axes.plot(np.arange(1, iterations + 1) * BATCH / 1000, np.transpose(curves), color=colour)
            lines[0].set_label(label)
            row.append(", ".join(f"{curve[-1]:.2f}" for curve in curves))
        axes.set(title=f"{task.__name__}, {framework} PPO", xlabel="thousand env steps", ylim=(0, 1.02))
        table.rows.append(row)
    figure.axes[0].set_ylabel("share of right answers")
    figure.axes[0].legend(loc="lower right")
    if not quick:
        figure.savefig(Path(__file__).parents[1] / "docs" / "learning.png", dpi=100)
    ray.shutdown()
    return table


CASES = {"learning": learning}
