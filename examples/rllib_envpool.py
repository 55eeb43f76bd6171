"""Train RLlib's PPO on an EnvPool task.

python -m examples.rllib_envpool
python -m examples.rllib_envpool --task HalfCheetah-v4 --runners 2 --iterations 200
"""

import argparse
import time

import ray
from ray.rllib.algorithms.ppo import PPOConfig

from rllib_ext import use_envpool


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", default="CartPole-v1", help="a task whose observation is one array")
    parser.add_argument("--num-envs", type=int, default=64, help="envs per runner")
    parser.add_argument("--runners", type=int, default=0, help="remote runners; 0 samples in this process")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--address", default="local", help='"auto" joins the Ray cluster of this machine')
    parser.add_argument("--short", action="store_true", help="stop after five iterations")
    args = parser.parse_args(argv)

    config = (
        PPOConfig()
        .env_runners(num_env_runners=args.runners)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .training(train_batch_size_per_learner=8192, minibatch_size=1024, num_epochs=4, lr=1e-3, lambda_=0.95)
        .debugging(seed=args.seed)
    )
    use_envpool(config, args.task, num_envs=args.num_envs)

    if not ray.is_initialized():
        ray.init(address=args.address, include_dashboard=False)
    algorithm = config.build_algo()
    for iteration in range(1, (5 if args.short else args.iterations) + 1):
        started = time.perf_counter()
        sampled = algorithm.train()["env_runners"]
        speed = sampled["num_env_steps_sampled"] / (time.perf_counter() - started)
        mean_return = sampled.get("episode_return_mean", float("nan"))
        print(f"iteration {iteration:3}  return {mean_return:8.1f}  {speed:8,.0f} steps/s", flush=True)
    algorithm.stop()
    return mean_return


if __name__ == "__main__":
    main()
