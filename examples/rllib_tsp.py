"""RLlib's PPO learns to choose the next city of a tour: `python -m examples.rllib_tsp`."""

import argparse
import os
import tempfile
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

from examples.tours import draw_tours
from rl_bridges.roles import Ignore, IndexOf, Rows
from rllib_ext import load_policy, use_envpool, use_spaces

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=175)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/rllib_tsp.png"))
args = parser.parse_args()

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray.init(address="local", include_dashboard=False)
torch.set_num_threads(1)

BATCH = 2048
config = (
    PPOConfig()
    .env_runners(num_env_runners=0)
    .training(train_batch_size_per_learner=BATCH, minibatch_size=256, num_epochs=2)
    .training(lr=[[0, 1e-3], [(args.iterations + 1) * BATCH, 0.0]], grad_clip=0.5, entropy_coeff=0.01)
    .training(gamma=1.0, lambda_=0.95, clip_param=0.2, use_kl_loss=False, vf_clip_param=1e4)
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
    .debugging(seed=args.seed)
)
use_envpool(config, "TSP-v1", num_envs=64)
use_spaces(
    config,
    roles={"cities": Rows("coordinates"), "position": IndexOf("cities"), "trajectory": Ignore()},
    action_roles=IndexOf("cities"),
    action_mask=True,
    normalize=True,
)

algorithm = config.build_algo()
for iteration in range(1, args.iterations + 1):
    metrics = algorithm.train()["env_runners"]
    if iteration % 10 == 0:
        steps, length = int(metrics["num_env_steps_sampled_lifetime"]), -metrics["episode_return_mean"]
        print(f"{steps:>7} steps: length {length:5.2f} while exploring", flush=True)
with tempfile.TemporaryDirectory() as folder:
    policy = load_policy(algorithm.save_to_path(folder))
algorithm.stop()

draw_tours(policy.batch, args.out)
