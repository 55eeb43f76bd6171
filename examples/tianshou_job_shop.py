"""Tianshou's PPO learns to dispatch the jobs of job-shop-lib: `python -m examples.tianshou_job_shop`."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Batch
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams

from examples.job_shop import SPACES, compare, make_env
from tianshou_ext import BatchedCollector, VectorReplayBuffer, make_algorithm, use_spaces

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=80)
parser.add_argument("--instances", type=int, default=100, help="how many of each size are scored")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/tianshou_job_shop.png"))
args = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(args.seed)
np.random.seed(args.seed)

ENVS, BATCH = 32, 32 * 36
envs = use_spaces(
    DummyVectorEnv([partial(make_env, ENVS * args.seed + env) for env in range(ENVS)]), **SPACES
)
steps = args.iterations * BATCH
ppo = make_algorithm(
    PPO,
    envs,
    encoder_kwargs={"hidden_sizes": [64, 64], "graph_rounds": 2},
    policy_kwargs={"deterministic_eval": True},
    optim=AdamOptimizerFactory(lr=1e-3).with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, steps, BATCH)),
    gamma=1.0,
    gae_lambda=0.9,
)
ppo.run_training(
    OnPolicyTrainerParams(
        training_collector=BatchedCollector(ppo, envs, VectorReplayBuffer(BATCH, ENVS)),
        max_epochs=1,
        epoch_num_steps=steps,
        collection_step_num_env_steps=BATCH,
        update_step_num_repetitions=2,
        batch_size=128,
    )
)


@torch.no_grad()
def policy(observations, infos):
    return envs.bridge.act(ppo.policy(Batch(obs=envs.bridge.observe(observations, infos=infos), info={})).act)


compare(policy, args.out, args.instances)
