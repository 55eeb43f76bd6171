"""RLlib's PPO learns Connect Four by self-play, and plays you: `python -m examples.rllib_connect_four`."""

import argparse
import os
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

from examples.connect_four import NETWORK, TASK, play_against
from rllib_ext import load_policy, use_players, use_spaces

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=128)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/rllib_connect_four"))
args = parser.parse_args()

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray.init(address="local", include_dashboard=False)
torch.set_num_threads(1)

BATCH = 8192
config = (
    PPOConfig()
    .env_runners(num_env_runners=0)
    .training(train_batch_size_per_learner=BATCH, minibatch_size=512, num_epochs=1)
    .training(lr=[[0, 3e-3], [(args.iterations + 3) * BATCH, 0.0]], grad_clip=0.5, entropy_coeff=0.2)
    .training(gamma=0.95, lambda_=0.7, clip_param=0.2, use_kl_loss=False, vf_loss_coeff=0.5)
    .rl_module(model_config={"fcnet_activation": "relu"})
    .evaluation(evaluation_interval=16, evaluation_duration=256, evaluation_config={"explore": False})
    .debugging(seed=args.seed)
)
use_players(config, TASK, num_envs=256, openings=6, eval_opponents="random")
use_spaces(config, encoder_kwargs=NETWORK)

algorithm = config.build_algo()
for iteration in range(1, args.iterations + 1):
    result = algorithm.train()
    if iteration % 16 == 0:
        print(f"{iteration * BATCH:>8} moves: {result['evaluation']['env_runners']['versus']}", flush=True)
policy = load_policy(algorithm.save_to_path(args.out.absolute()))
algorithm.stop()

play_against(policy)
