"""Train Tianshou's PPO on 64 CartPoles in EnvPool, and save the learning curve."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteCritic

from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorReplayBuffer

TASK = "CartPole-v1"
ENVS, TEST_ENVS = 64, 16
ROLLOUT = 4096


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the mean return of a random policy and of the trained one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12, help="each is four rollouts and a test")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/tianshou_ppo.png"))
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)

    envs = EnvPoolVectorEnv.make(TASK, ENVS, seed=args.seed)
    test_envs = EnvPoolVectorEnv.make(TASK, TEST_ENVS, seed=args.seed + ENVS)
    actions = envs.action_space[0]
    layers = {
        "state_shape": envs.observation_space[0].shape,
        "hidden_sizes": [64, 64],
        "activation": torch.nn.Tanh,
    }
    algorithm = PPO(
        policy=DiscreteActorPolicy(
            actor=Net(action_shape=actions.n, **layers), action_space=actions, deterministic_eval=True
        ),
        critic=DiscreteCritic(preprocess_net=Net(**layers)),
        optim=AdamOptimizerFactory(lr=1e-3),
        max_grad_norm=0.5,
        return_scaling=True,
        max_batchsize=ROLLOUT,
    )
    collector = BatchedCollector(algorithm, envs, VectorReplayBuffer(ROLLOUT, ENVS))
    test_collector = BatchedCollector(algorithm, test_envs)

    random_return = test_collector.collect(
        n_episode=100, random=True, reset_before_collect=True
    ).returns.mean()
    print(f"Tianshou PPO on {ENVS} x {TASK}. A random policy scores {random_return:.0f}.")
    trainer = algorithm.create_trainer(
        OnPolicyTrainerParams(
            training_collector=collector,
            test_collector=test_collector,
            epoch_num_steps=4 * ROLLOUT,
            collection_step_num_env_steps=ROLLOUT,
            batch_size=512,
            update_step_num_repetitions=4,
            test_step_num_episodes=TEST_ENVS,
            verbose=False,
            show_progress=False,
        )
    )
    trainer.reset()
    steps, returns = [0], [random_return]
    for epoch in range(1, args.epochs + 1):
        returns.append(trainer.execute_epoch().test_collect_stat.returns.mean())
        steps.append(collector.collect_step)
        print(
            f"epoch {epoch:2}/{args.epochs}  steps {steps[-1]:7,}  test return {returns[-1]:5.0f}", flush=True
        )
    collector.close()
    test_collector.close()

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, returns, marker="o", label="PPO")
    axes.axhline(random_return, color="gray", linestyle="--", label="random policy")
    axes.set(title=f"Tianshou PPO on {TASK}", xlabel="environment steps", ylabel="test return")
    axes.legend()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)
    print(f"Trained: {returns[-1]:.0f}. Random: {random_return:.0f}. Learning curve: {args.out}")
    return random_return, returns[-1]


if __name__ == "__main__":
    main()
