"""Train Tianshou's PPO on a MuJoCo task, on an async pool with normalised observations."""

import argparse

import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import InfoStats
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from torch.distributions import Independent, Normal

from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorEnvNormObs, VectorReplayBuffer


def main(arguments: list[str] | None = None) -> InfoStats:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="HalfCheetah-v4")
    parser.add_argument("--epochs", type=int, default=30, help="each is 32,768 steps and a test")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--short", action="store_true", help="a few seconds that only show that it runs")
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    env_count, test_count, rollout = (4, 2, 128) if args.short else (32, 8, 2048)
    options = {"max_episode_steps": 40} if args.short else {}

    # Two halves: one simulates while the policy works on the other.
    envs = VectorEnvNormObs(
        EnvPoolVectorEnv.make(args.task, env_count, seed=args.seed, batch_size=env_count // 2, **options)
    )
    test_envs = VectorEnvNormObs(
        EnvPoolVectorEnv.make(args.task, test_count, seed=args.seed + env_count, **options),
        update_obs_rms=False,
    )
    test_envs.set_obs_rms(envs.get_obs_rms())

    actions = envs.action_space[0]
    layers = {
        "state_shape": envs.observation_space[0].shape,
        "hidden_sizes": [64, 64],
        "activation": torch.nn.Tanh,
    }
    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(**layers), action_shape=actions.shape, unbounded=True
    )
    # Start with small, centred actions.
    torch.nn.init.constant_(actor.sigma_param, -0.5)
    for parameter in actor.mu.parameters():
        parameter.data *= 0.01
    algorithm = PPO(
        policy=ProbabilisticActorPolicy(
            actor=actor.to(args.device),
            dist_fn=lambda mean_and_std: Independent(Normal(*mean_and_std), 1),
            action_space=actions,
            action_scaling=not (np.all(actions.low == -1) and np.all(actions.high == 1)),
            deterministic_eval=True,
        ),
        critic=ContinuousCritic(preprocess_net=Net(**layers)).to(args.device),
        optim=AdamOptimizerFactory(lr=3e-4),
        max_grad_norm=0.5,
        vf_coef=0.25,
        ent_coef=0.0,
        return_scaling=True,
        max_batchsize=rollout,
    )
    collector = BatchedCollector(algorithm, envs, VectorReplayBuffer(rollout, env_count))
    test_collector = BatchedCollector(algorithm, test_envs)
    result = algorithm.run_training(
        OnPolicyTrainerParams(
            training_collector=collector,
            test_collector=test_collector,
            max_epochs=1 if args.short else args.epochs,
            epoch_num_steps=rollout * (2 if args.short else 16),
            collection_step_num_env_steps=rollout,
            batch_size=128,
            update_step_num_repetitions=10,
            test_step_num_episodes=test_count,
        )
    )
    collector.close()
    test_collector.close()
    print(f"Best test return after {result.train_step:,} steps: {result.best_reward:.0f}")
    return result


if __name__ == "__main__":
    main()
