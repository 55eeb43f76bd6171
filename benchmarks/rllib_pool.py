"""RLlib on EnvPool, beside stock RLlib and the bare loop."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from benchmarks.harness import Table, rates, thousands, two_at_a_time
from benchmarks.rllib_pool_bare import BareLoop
from benchmarks.rllib_training import Training, ours, ppo
from rllib_ext import BatchedEnvRunner, use_envpool

# RLlib gives images a CNN. This one is small, so that it does not hide the runner's own cost.
MODEL = {"fcnet_hiddens": [64, 64], "conv_filters": [[8, [8, 8], 4], [16, [4, 4], 2]]}


def stock_config(num_envs: int, seed: int = 0, **runner_settings: Any) -> PPOConfig:
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=num_envs, **runner_settings)
        .rl_module(model_config=MODEL)
        .debugging(seed=seed)
    )


def pool_config(task: str, num_envs: int, seed: int = 0, **runner_settings: Any) -> PPOConfig:
    return use_envpool(stock_config(num_envs, seed, **runner_settings), task, num_envs=num_envs)


def sampler(runner: Any, steps: int) -> Callable[[], float]:
    def sample() -> float:
        episodes = runner.sample(num_timesteps=steps)
        runner.get_metrics()
        return sum(map(len, episodes))

    return sample


def sampling_rates(
    task: str, num_envs: int, rows: int, others: dict[str, Any], repeats: int
) -> dict[str, float]:
    """Steps per second of `others`, of the stock runner and of ours on a pool, and of the bare loop."""
    batched = BatchedEnvRunner(config=pool_config(task, num_envs))
    runners = {**others, "pool": SingleAgentEnvRunner(config=pool_config(task, num_envs)), "ours": batched}
    batched.sample(num_timesteps=1)
    module = SingleAgentEnvRunner(config=pool_config(task, num_envs)).module
    module.set_state(batched.module.get_state())
    bare = BareLoop(module, task, num_envs, batched.env.unwrapped.num_threads, rows)
    contestants = {name: sampler(runner, rows * num_envs) for name, runner in runners.items()}
    result = rates({**contestants, "bare": bare}, repeats)
    for runner in runners.values():
        assert getattr(runner, "stock_loop_reason", None) is None
        runner.stop()
    return result


def cartpole(quick: bool) -> Table:
    columns = {
        "sync": "Stock, sync",
        "vector": "Stock, Gymnasium's vector CartPole",
        "pool": "Stock, pool",
        "batched": "BatchedEnvRunner, sync",
        "ours": "use_envpool",
        "normalised": "use_envpool, MeanStdFilter",
        "bare": "Bare loop",
    }
    table = Table("RLlib sampling, CartPole (steps/s)", ["Envs", *columns.values(), "use_envpool to stock"])
    for num_envs, rows in [(8, 8)] if quick else [(8, 256), (64, 128), (256, 64)]:
        vector = stock_config(num_envs, gym_env_vectorize_mode="vector_entry_point")
        normalised = pool_config("CartPole-v1", num_envs, env_to_module_connector=lambda *_: MeanStdFilter())
        others = {
            "sync": SingleAgentEnvRunner(config=stock_config(num_envs)),
            "vector": SingleAgentEnvRunner(config=vector),
            "batched": BatchedEnvRunner(config=stock_config(num_envs)),
            "normalised": BatchedEnvRunner(config=normalised),
        }
        rate = sampling_rates("CartPole-v1", num_envs, rows, others, 1 if quick else 5)
        speeds = [thousands(rate[name]) for name in columns]
        fastest_stock = max(rate[name] for name in ("sync", "vector", "pool"))
        table.rows.append([str(num_envs), *speeds, f"{rate['ours'] / fastest_stock:.1f}x"])
    return table


def simulators(quick: bool) -> Table:
    header = ["Task", "Envs", "Stock, pool", "use_envpool", "Bare loop", "use_envpool / bare loop"]
    table = Table("RLlib sampling, MuJoCo and Atari (steps/s; Pong with a two-layer CNN)", header)
    for task, num_envs, rows in (("HalfCheetah-v4", 64, 128), ("Pong-v5", 16, 64)):
        if quick:
            num_envs, rows = 2, 4
        rate = sampling_rates(task, num_envs, rows, {}, 1 if quick else 15)
        speeds = [thousands(rate[name]) for name in ("pool", "ours", "bare")]
        table.rows.append([task, str(num_envs), *speeds, f"{rate['ours'] / rate['bare']:.2f}"])
    return table


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    ray.shutdown()
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


def memory(quick: bool) -> Table:
    """In a new process, since the cases before this one would count too."""
    with two_at_a_time() as workers:
        return workers.submit(_memory, quick).result()


def _memory(quick: bool) -> Table:
    marks = [1, 2] if quick else [10, 50, 100, 150, 200]
    sizes = []
    with local_ray():
        train = Training(ours(ppo((256, 128, 1) if quick else (8192, 1024, 4), [64, 64]), "CartPole-v1", 64))
        for iteration in range(1, marks[-1] + 1):
            train()
            if iteration in marks:
                gc.collect()
                sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.0f}")
        train.algorithm.stop()
    title = "Memory of a process that samples with use_envpool and trains PPO"
    return Table(title, ["Iteration", *map(str, marks)], [["Resident MiB", *sizes]])


CASES: dict[str, Callable[[bool], Table]] = {
    "cartpole": cartpole,
    "simulators": simulators,
    "memory": memory,
}
