"""Tianshou's PPO learns Connect Four alone, and plays you: `python -m examples.tianshou_connect_four`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.trainer import OnPolicyTrainerParams

from examples.connect_four import NETWORK, TASK, play_against
from rl_bridges import ExportedPolicy
from tianshou_ext import (
    BatchedCollector,
    PlayersVectorEnv,
    VectorReplayBuffer,
    export_policy,
    make_algorithm,
    use_spaces,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=128)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/tianshou_connect_four"))
args = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(args.seed)
np.random.seed(args.seed)

BATCH = 8192
envs = use_spaces(PlayersVectorEnv.make(TASK, 256, seed=1000 * args.seed, openings=6))
steps = args.iterations * BATCH
ppo = make_algorithm(
    PPO,
    envs,
    encoder_kwargs=NETWORK,
    optim=AdamOptimizerFactory(lr=3e-3).with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, steps, BATCH)),
    gamma=0.95,
    gae_lambda=0.7,
    ent_coef=0.2,
)
ppo.run_training(
    OnPolicyTrainerParams(
        training_collector=BatchedCollector(ppo, envs, VectorReplayBuffer(BATCH, len(envs))),
        max_epochs=1,
        epoch_num_steps=steps,
        collection_step_num_env_steps=BATCH,
        update_step_num_repetitions=1,
        batch_size=512,
    )
)
envs.close()
export_policy(ppo, args.out)

play_against(ExportedPolicy(args.out))
