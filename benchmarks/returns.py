"""What the fast paths learn, beside the stock ones at equal steps."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import envpool
import numpy as np
import ray
import torch
from tianshou.data import Batch

import rllib_ext
from benchmarks import rllib_training as rllib
from benchmarks import tianshou_training as tianshou
from benchmarks.harness import Table, two_at_a_time
from benchmarks.tianshou_contestants import HIDDEN

CARTPOLE, SIZES = "CartPole-v1", (2048, 256, 4)
REPLAY = {"capacity": 100_000, "n_step": 3, "steps_per_update": 32}
# With these, DQN's thousand updates are enough to tell learning from none.
QUICK_TO_LEARN = {"lr": 1e-2, "epsilon": 0.3}
TESTS, SOLVED = 100, 475


def greedy_return(task: str, policy: Callable[[np.ndarray], Any]) -> float:
    pool = envpool.make_gymnasium(task, num_envs=TESTS, seed=10**6)
    obs, total, is_over = pool.reset()[0], 0.0, np.zeros(TESTS, bool)
    while not is_over.all():
        obs, rewards, terminated, truncated, _ = pool.step(np.asarray(policy(obs)))
        total += rewards[~is_over].sum()
        is_over |= terminated | truncated
    return total / TESTS


def rllib_return(task: str, training: rllib.Training) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return greedy_return(task, rllib_ext.load_policy(training.algorithm.save_to_path(folder)).batch)


def cartpole_dqn(buffer: str, steps: int) -> Any:
    return rllib.dqn(buffer, HIDDEN, steps=steps, **REPLAY).training(**QUICK_TO_LEARN)


def pendulum_sac(steps: int) -> Any:
    config = rllib.sac("prioritized", HIDDEN, capacity=100_000, n_step=1, steps_per_update=2, steps=steps)
    config.training(train_batch_size_per_learner=64, training_intensity=32)
    return config.training(actor_lr=2e-3, critic_lr=2e-3, alpha_lr=2e-3, tau=0.02)


# The task, its envs, the steps, and the config for iterations of so many steps.
RLLIB: dict[str, tuple[str, int, int, Callable[[int], Any]]] = {
    "PPO": (CARTPOLE, 64, 65_536, lambda steps: rllib.ppo(SIZES, HIDDEN)),
    "DQN, uniform": (CARTPOLE, 64, 32_768, partial(cartpole_dqn, "uniform")),
    "DQN, prioritized": (CARTPOLE, 64, 32_768, partial(cartpole_dqn, "prioritized")),
    "SAC": ("Pendulum-v1", 8, 10_240, pendulum_sac),
}


def rllib_run(name: str, is_ours: bool, seed: int, quick: bool) -> float:
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    task, envs, steps, make = RLLIB[name]
    choose = rllib.ours if is_ours else rllib.stock_on_a_pool
    training = rllib.Training(choose(make(64 if quick else 512), task, envs, seed))
    while training.steps < (1 if quick else steps):
        training()
    result = rllib_return(task, training)
    training.close()
    return result


def tianshou_run(name: str, is_ours: bool, seed: int, quick: bool) -> float:
    np.random.seed(seed)
    parts, steps = "make_algorithm" if is_ours else "stock", 1 if quick else RLLIB[name][2]
    if name == "PPO":
        training = tianshou.ppo(parts, SIZES, seed)
    else:
        training = tianshou.dqn(parts, 64, steps=512, seed=seed, **REPLAY, **QUICK_TO_LEARN)
    while training.collector.collect_step < steps:
        training()
    training.close()
    with torch.no_grad():
        return greedy_return(
            CARTPOLE, lambda obs: training.algorithm.policy(Batch(obs=obs, info={})).logits.argmax(1)
        )


def equal_steps(quick: bool) -> Table:
    header = ["Framework", "Algorithm", "Task", "Steps", "Stock", "Mean", "Ours", "Mean"]
    table = Table(f"Return of greedy play over {TESTS} episodes (one figure per seed)", header)
    rows = [("RLlib", name, rllib_run) for name in RLLIB]
    rows += [("Tianshou", name, tianshou_run) for name in ("PPO", "DQN, uniform")]
    with two_at_a_time() as workers:
        jobs = [
            [
                [workers.submit(run, name, is_ours, seed, quick) for seed in range(1 if quick else 3)]
                for is_ours in (0, 1)
            ]
            for _, name, run in rows
        ]
    for (framework, name, _), sides in zip(rows, jobs, strict=True):
        table.rows.append([framework, name, RLLIB[name][0], f"{RLLIB[name][2]:,}"])
        for returns in ([job.result() for job in side] for side in sides):
            table.rows[-1] += [", ".join(f"{one:.0f}" for one in returns), f"{np.mean(returns):.0f}"]
    return table


def steps_to_solve(buffer: str, quick: bool) -> tuple[int, float]:
    ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
    config = rllib.dqn(buffer, HIDDEN, steps=8192, **REPLAY)
    training = rllib.Training(rllib.ours(config, CARTPOLE, 64))
    result = 0.0
    while result < SOLVED and training.steps < (1 if quick else 500_000):
        training()
        result = rllib_return(CARTPOLE, training)
    training.close()
    return training.steps, result


def solved(quick: bool) -> Table:
    title = f"RLlib's DQN with our parts, until its greedy return on CartPole reaches {SOLVED} (one seed)"
    with two_at_a_time() as workers:
        results = workers.map(partial(steps_to_solve, quick=quick), rllib.BUFFERS)
        rows = [
            [name, f"{steps:,}", f"{one:.0f}"]
            for name, (steps, one) in zip(rllib.BUFFERS, results, strict=True)
        ]
    return Table(title, ["Buffer", "Steps", "Return"], rows)


CASES = {"equal_steps": equal_steps, "solved": solved}
