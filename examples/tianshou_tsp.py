"""Tianshou's PPO learns to choose the next city of a tour: `python -m examples.tianshou_tsp`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Batch
from tianshou.trainer import OnPolicyTrainerParams

from examples.tours import draw_tours
from rl_bridges.roles import Ignore, IndexOf, Rows
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorReplayBuffer, make_algorithm, use_spaces

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=175)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/tianshou_tsp.png"))
args = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(args.seed)
np.random.seed(args.seed)

BATCH = 2048
envs = use_spaces(
    EnvPoolVectorEnv.make("TSP-v1", 64, seed=1000 * args.seed),
    roles={"cities": Rows("coordinates"), "position": IndexOf("cities"), "trajectory": Ignore()},
    action_roles=IndexOf("cities"),
    action_mask=True,
    normalize=True,
)
steps = args.iterations * BATCH
ppo = make_algorithm(
    PPO,
    envs,
    encoder_kwargs={"hidden_sizes": [64, 64]},
    policy_kwargs={"deterministic_eval": True},
    optim=AdamOptimizerFactory(lr=1e-3).with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, steps, BATCH)),
    gamma=1.0,
    gae_lambda=0.95,
)
ppo.run_training(
    OnPolicyTrainerParams(
        training_collector=BatchedCollector(ppo, envs, VectorReplayBuffer(BATCH, len(envs))),
        max_epochs=1,
        epoch_num_steps=steps,
        collection_step_num_env_steps=BATCH,
        update_step_num_repetitions=2,
        batch_size=256,
    )
)
envs.close()


@torch.no_grad()
def policy(observations):
    return envs.bridge.act(ppo.policy(Batch(obs=envs.bridge.observe(observations), info={})).act)


draw_tours(policy, args.out)
