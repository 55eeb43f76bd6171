"""RLlib's PPO learns to dispatch the jobs of job-shop-lib: `python -m examples.rllib_job_shop`."""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

import ray
import torch
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from examples.job_shop import SPACES, compare, make_env
from rllib_ext import load_policy, use_batching, use_spaces

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=80)
parser.add_argument("--instances", type=int, default=100, help="how many of each size are scored")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/rllib_job_shop.png"))
args = parser.parse_args()

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray.init(address="local", include_dashboard=False)
torch.set_num_threads(1)

ENVS, BATCH = 32, 32 * 36
seeds = itertools.count(ENVS * args.seed)
tune.register_env("job-shop", lambda env_config: make_env(next(seeds)))
config = (
    PPOConfig()
    .environment("job-shop", disable_env_checking=True)
    .env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS)
    .training(train_batch_size_per_learner=BATCH, minibatch_size=128, num_epochs=2)
    .training(lr=[[0, 1e-3], [(args.iterations + 1) * BATCH, 0.0]], grad_clip=0.5, entropy_coeff=0.01)
    .training(gamma=1.0, lambda_=0.9, clip_param=0.2, use_kl_loss=False, vf_clip_param=1e4)
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
    .debugging(seed=args.seed)
)
use_batching(use_spaces(config, **SPACES, encoder_kwargs={"graph_rounds": 2}))

algorithm = config.build_algo()
for iteration in range(1, args.iterations + 1):
    metrics = algorithm.train()["env_runners"]
    if iteration % 10 == 0:
        steps, makespan = (
            int(metrics["num_env_steps_sampled_lifetime"]),
            -100 * metrics["episode_return_mean"],
        )
        print(f"{steps:>7} steps: makespan {makespan:.0f} while exploring", flush=True)
with tempfile.TemporaryDirectory() as folder:
    policy = load_policy(algorithm.save_to_path(folder))
algorithm.stop()

compare(policy.batch, args.out, args.instances)
