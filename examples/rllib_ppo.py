"""RLlib's PPO on a game with a varying number of entities: `python -m examples.rllib_ppo`."""

import argparse
import os
from pathlib import Path

import numpy as np
import ray
import torch
from matplotlib.figure import Figure
from ray.rllib.algorithms.ppo import PPOConfig

from examples.forage import STEPS, Forage
from rllib_ext import BatchedEnvRunner, use_spaces

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("runs/rllib_ppo.png"))
args = parser.parse_args()

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray.init(address="local", include_dashboard=False)
torch.set_num_threads(1)

config = (
    PPOConfig()
    .environment(Forage)
    .env_runners(num_env_runners=0, num_envs_per_env_runner=32, env_runner_cls=BatchedEnvRunner)
    .training(train_batch_size_per_learner=4096, minibatch_size=256, num_epochs=4, lr=2e-3)
    .training(gamma=0.9, lambda_=0.8, entropy_coeff=0.01)
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
    .debugging(seed=0)
)
use_spaces(config)

env, rng = Forage(), np.random.default_rng(0)
random_return = 0.0
for episode in range(200):
    env.reset(seed=episode)
    random_return += sum(env.step(action)[1] for action in rng.integers(4, size=STEPS)) / 200

algorithm = config.build_algo()
steps, returns = [], []
for _ in range(args.iterations):
    metrics = algorithm.train()["env_runners"]
    steps.append(int(metrics["num_env_steps_sampled_lifetime"]))
    returns.append(metrics["episode_return_mean"])
    print(f"{steps[-1]:>7} steps: return {returns[-1]:5.2f}", flush=True)
algorithm.stop()

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots(subplot_kw={"title": "RLlib PPO on Forage", "xlabel": "env steps", "ylabel": "return"})
axes.plot(steps, returns, label="PPO")
axes.axhline(random_return, color="grey", linestyle="--", label="random policy")
axes.legend()
args.out.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out)
print(f"Return {returns[-1]:.2f}, against {random_return:.2f} for a random policy. Curve: {args.out}")
