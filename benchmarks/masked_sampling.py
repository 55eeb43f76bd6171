"""What a mask and a pointer cost the fast loops."""

from collections.abc import Callable
from typing import Any

from tianshou.algorithm import PPO

import rllib_ext
import tianshou_ext
from benchmarks.choosing_tasks import TASKS
from benchmarks.harness import Table, rates, thousands
from benchmarks.rllib_pool import MODEL, pool_config, sampler
from benchmarks.tianshou_contestants import batched

ENVS = 64
Work = Callable[[], float]


def rllib_work(task: str, rounds: int, encoder: str | None, keywords: dict[str, Any]) -> Work:
    config = pool_config(task, ENVS).rl_module(
        model_config={"fcnet_hiddens": MODEL["fcnet_hiddens"], "conv_filters": None}
    )
    runner = rllib_ext.BatchedEnvRunner(config=rllib_ext.use_spaces(config, encoder=encoder, **keywords))
    assert runner.stock_loop_reason is None
    return sampler(runner, rounds * ENVS)


def tianshou_work(task: str, rounds: int, encoder: str | None, keywords: dict[str, Any]) -> Work:
    envs = tianshou_ext.use_spaces(tianshou_ext.EnvPoolVectorEnv.make(task, ENVS, seed=0), **keywords)
    sizes = {"hidden_sizes": MODEL["fcnet_hiddens"]}
    return batched(
        tianshou_ext.make_algorithm(PPO, envs, encoder=encoder, encoder_kwargs=sizes), envs, rounds
    )


def sampling(quick: bool) -> Table:
    header = ["Task", "Framework", "MLP", "Masked MLP", "Ratio", "Pointer"]
    table = Table(f"Sampling {ENVS} envs of a pool (steps/s)", header)
    for task, pointer in [("Game2048-v1", None), ("Knapsack-v1", TASKS["Knapsack"].keywords)]:
        setups = {"MLP": (None, {"action_mask": False}), "masked": (None, {"action_mask": True})}
        setups |= {"pointer": ("ordered", pointer)} if pointer else {}
        for framework, work in {"RLlib": rllib_work, "Tianshou": tianshou_work}.items():
            contestants = {name: work(task, 2 if quick else 64, *setup) for name, setup in setups.items()}
            rate = rates(contestants, 1 if quick else 15)
            cells = [thousands(rate["MLP"]), thousands(rate["masked"]), f"{rate['masked'] / rate['MLP']:.2f}"]
            table.rows.append([task, framework, *cells, thousands(rate["pointer"]) if pointer else ""])
    return table
