"""BatchedCollector beside Tianshou's Collector and the bare loop."""

import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from typing import Any

import envpool

from benchmarks.harness import Table, rates, thousands
from benchmarks.tianshou_contestants import (
    JoinsFields,
    bare_loop,
    batched,
    make_policy,
    policy_for,
    python_envs,
    stock,
)
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, VectorReplayBuffer, use_spaces

# What EnvPool and Tianshou's Collector print in normal use would break up the tables.
warnings.filterwarnings("ignore", ".*precision lowered|Stacking arrays with different shapes")

CARTPOLE = "CartPole-v1"
# One process per env: beyond this they only measure the scheduler, and take gigabytes.
MOST_SUBPROCESSES = 64


def raw_pool(task: str, count: int) -> Any:
    return envpool.make_gymnasium(task, num_envs=count, seed=0)


def _cells(rate: dict[str, float], names: list[str]) -> list[str]:
    return [thousands(rate[name]) if name in rate else "not run" for name in names]


def _times(rate: dict[str, float], name: str, other: str) -> str:
    return f"{rate[name] / rate[other]:.2f}x"


def _beside_stock(count: int, rounds: int, calls: int, more: Callable[[Any], dict]) -> dict[str, float]:
    policy = make_policy(CARTPOLE)
    kinds = ["Dummy", "Subproc"] if count <= MOST_SUBPROCESSES else ["Dummy"]
    python = {kind: python_envs(CARTPOLE, count, kind) for kind in kinds}
    contestants = {f"Collector, {kind}": stock(policy, envs, rounds, calls) for kind, envs in python.items()}
    contestants["Collector, EnvPool"] = stock(policy, raw_pool(CARTPOLE, count), rounds, calls)
    contestants["BatchedCollector"] = batched(policy, raw_pool(CARTPOLE, count), rounds, calls)
    try:
        return rates(contestants | more(policy))
    finally:
        for envs in python.values():
            envs.close()


STOCK = ["Collector, EnvPool", "Collector, Dummy", "Collector, Subproc"]


def _fastest_stock(rate: dict[str, float]) -> str:
    return max(STOCK, key=lambda name: rate.get(name, 0))


def cartpole(quick: bool) -> Table:
    names = [*STOCK, "Bare loop", "BatchedCollector"]
    table = Table("Tianshou: collecting on CartPole (steps/s)", ["Envs", *names, "To bare", "To stock"])
    for count, rounds in [(2, 4)] if quick else [(8, 256), (64, 128), (512, 64)]:

        def reference(policy: Any, count: int = count, rounds: int = rounds) -> dict:
            return {"Bare loop": bare_loop(policy, raw_pool(CARTPOLE, count), rounds)}

        rate = _beside_stock(count, rounds, 1, reference)
        ratios = [_times(rate, "BatchedCollector", other) for other in ("Bare loop", _fastest_stock(rate))]
        table.rows.append([str(count), *_cells(rate, names), *ratios])
    return table


def single_steps(quick: bool) -> Table:
    names = [*STOCK, "BatchedCollector"]
    table = Table("Tianshou: one step per env and collect, CartPole (steps/s)", ["Envs", *names, "To stock"])
    for count, calls in [(2, 4)] if quick else [(8, 200), (64, 50)]:
        rate = _beside_stock(count, 1, calls, lambda policy: {})
        table.rows.append(
            [str(count), *_cells(rate, names), _times(rate, "BatchedCollector", _fastest_stock(rate))]
        )
    return table


def simulators(quick: bool) -> Table:
    names = [STOCK[0], "Bare loop", "BatchedCollector", "BatchedCollector, async"]
    header = ["Task", "Envs", *names, "Sync to bare", "Async to bare"]
    table = Table("Tianshou: collecting on MuJoCo and Atari (steps/s)", header)
    for task, count, rounds in [("HalfCheetah-v4", 64, 48), ("Ant-v4", 64, 16), ("Pong-v5", 16, 24)]:
        if quick:
            count, rounds = 2, 2
        policy = make_policy(task)
        halves = EnvPoolVectorEnv.make(task, count, seed=0, batch_size=count // 2)
        contestants = [
            stock(policy, raw_pool(task, count), rounds),
            bare_loop(policy, raw_pool(task, count), rounds),
            batched(policy, raw_pool(task, count), rounds),
            batched(policy, halves, rounds),
        ]
        rate = rates(dict(zip(names, contestants, strict=True)), repeats=1 if quick else 15)
        ratios = [_times(rate, name, "Bare loop") for name in names[-2:]]
        table.rows.append([task, str(count), *_cells(rate, names), *ratios])
    return table


def with_use_spaces(quick: bool) -> Table:
    names = ["Pool", "`use_spaces`", "With `normalize=True`"]
    header = ["Task", "Envs", *names, "`use_spaces` to pool", "Normalised to pool"]
    table = Table("Tianshou: BatchedCollector on `use_spaces` (steps/s)", header)
    for task, count, rounds in [(CARTPOLE, 64, 128), ("Knapsack-v1", 64, 64), ("CheetahRun-v1", 64, 48)]:
        if quick:
            count, rounds = 2, 2
        plain, normalised = (
            use_spaces(raw_pool(task, count), normalize=on, action_mask=False) for on in (False, True)
        )
        policy = policy_for(plain.observation_space[0].shape, plain.action_space[0])
        policy.actor = JoinsFields(policy.actor)
        contestants = [batched(policy, envs, rounds) for envs in (raw_pool(task, count), plain, normalised)]
        rate = rates(dict(zip(names, contestants, strict=True)), repeats=1 if quick else 15)
        ratios = [_times(rate, name, "Pool") for name in names[1:]]
        table.rows.append([task, str(count), *_cells(rate, names), *ratios])
    return table


def _filling(task: str, count: int, size: int) -> tuple[BatchedCollector, Callable[[int], float]]:
    """A collector, and a function that collects so many steps as a trainer does and gives their rate."""
    collector = BatchedCollector(make_policy(task), raw_pool(task, count), VectorReplayBuffer(size, count))
    collector.reset()

    def fill(steps: int) -> float:
        started, first = time.perf_counter(), collector.collect_step
        while collector.collect_step < first + steps:
            collector.collect(n_step=count * 8)
            if collector.buffer.hasnull():
                raise RuntimeError("NaN in the buffer")
        return (collector.collect_step - first) / (time.perf_counter() - started)

    return collector, fill


def memory(quick: bool) -> Table:
    header = ["Task", "Steps", "Buffer (MB)", "Peak (MB)", "Peak to buffer"]
    table = Table(
        "Tianshou: memory allocated while a buffer fills, with hasnull() after each collect", header
    )
    for task, count, size in (
        [(CARTPOLE, 4, 512)] if quick else [(CARTPOLE, 64, 1_000_000), ("Pong-v5", 8, 4000)]
    ):
        _filling(task, count, count * 8)[1](count * 8)
        tracemalloc.start()
        collector, fill = _filling(task, count, size)
        fill(size)
        held, peak = tracemalloc.get_traced_memory()
        collector.buffer = None
        buffer = held - tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        table.rows.append(
            [task, str(size), f"{buffer / 1e6:.1f}", f"{peak / 1e6:.1f}", f"{peak / buffer:.2f}x"]
        )
    return table


def filling(quick: bool) -> Table:
    size = 5120 if quick else 1_000_000
    header = ["Buffer", *(f"{fifth * 20} to {fifth * 20 + 20}% full" for fifth in range(5))]
    table = Table(
        "Tianshou: steps/s on 64 CartPoles as a buffer fills, with hasnull() after each collect", header
    )
    _, fill = _filling(CARTPOLE, 64, size)
    fifths = [statistics.median(fill(size // 25) for _ in range(5)) for _ in range(5)]
    table.rows.append([str(size), *map(thousands, fifths)])
    return table


CASES: dict[str, Callable[[bool], Table]] = {
    "cartpole": cartpole,
    "single_steps": single_steps,
    "simulators": simulators,
    "use_spaces": with_use_spaces,
    "memory": memory,
    "filling": filling,
}
