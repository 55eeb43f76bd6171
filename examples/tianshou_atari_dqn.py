"""Train Tianshou's DQN on an Atari game: on clipped rewards per life, reporting true game scores."""

import argparse

import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import InfoStats
from tianshou.trainer import OffPolicyTrainerParams
from torch import nn

from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorReplayBuffer

FRAMES = 4


class QNetwork(nn.Module):
    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(FRAMES, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, action_count)),
        )

    def forward(self, obs: np.ndarray, state: None = None, info: object = None) -> tuple[torch.Tensor, None]:
        # Frames travel to the device as bytes.
        return self.layers(torch.as_tensor(obs, device=self.layers[0].weight.device) / 255), state


def main(arguments: list[str] | None = None) -> InfoStats:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Breakout-v5")
    parser.add_argument("--epochs", type=int, default=100, help="each is 100,000 steps and a test")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--short", action="store_true", help="a few seconds that only show that it runs")
    args = parser.parse_args(arguments)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    env_count, test_count, buffer_size, warm_up = (2, 1, 200, 40) if args.short else (8, 8, 100_000, 5000)
    options = {"max_episode_steps": 30} if args.short else {}

    envs = EnvPoolVectorEnv.make(
        args.task, env_count, seed=args.seed, episodic_life=True, reward_clip=True, **options
    )
    test_envs = EnvPoolVectorEnv.make(args.task, test_count, seed=args.seed + env_count, **options)
    actions = envs.action_space[0]
    policy = DiscreteQLearningPolicy(
        model=QNetwork(actions.n).to(args.device), action_space=actions, eps_training=1.0, eps_inference=0.005
    )
    algorithm = DQN(
        policy=policy, optim=AdamOptimizerFactory(lr=1e-4), n_step_return_horizon=3, target_update_freq=500
    )
    # Each frame is stored once, and stacked again when it is sampled.
    buffer = VectorReplayBuffer(
        buffer_size, env_count, stack_num=FRAMES, save_only_last_obs=True, ignore_obs_next=True
    )
    collector = BatchedCollector(algorithm, envs, buffer, exploration_noise=True)
    test_buffer = VectorReplayBuffer(test_count, test_count, save_only_last_obs=True, ignore_obs_next=True)
    test_collector = BatchedCollector(algorithm, test_envs, test_buffer, exploration_noise=True)

    stats = collector.collect(n_step=warm_up, random=True, reset_before_collect=True)
    print(f"Random play. Clipped return per life: {stats.returns}. Game scores: {stats.game_returns}")
    result = algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            test_collector=test_collector,
            max_epochs=1 if args.short else args.epochs,
            epoch_num_steps=16 if args.short else 100_000,
            collection_step_num_env_steps=8,
            update_step_num_gradient_steps_per_sample=1 / 8,
            batch_size=32,
            test_step_num_episodes=test_count,
            training_fn=lambda epoch, step: policy.set_eps_training(max(0.05, 1 - step / 1e6)),
            compute_score_fn=lambda test: test.game_returns.mean(),
        )
    )
    collector.close()
    test_collector.close()
    print(f"Best game score after {result.train_step:,} steps: {result.best_score:.1f}")
    return result


if __name__ == "__main__":
    main()
