"""How every benchmark measures and reports."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rates(contestants: Mapping[str, Callable[[], float]], repeats: int = 5) -> dict[str, float]:
    """Median units of work per second. Each contestant does some work and returns how many units it did.

    Contestants take turns, so that a slow spell of the machine hits all alike. The first round only warms up.
    """
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats + 1):
        for name, work in contestants.items():
            started = time.perf_counter()
            units = work()
            samples[name].append(units / (time.perf_counter() - started))
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def two_at_a_time() -> ProcessPoolExecutor:
    """No score depends on time, so runs that learn may share the machine."""
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))


def thousands(rate: float) -> str:
    return f"{rate / 1000:.1f}k"
