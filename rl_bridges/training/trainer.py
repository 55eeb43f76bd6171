"""Defines what a run asks of a framework, and finds the frameworks."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rl_bridges.serving.policy import ServedPolicy
from rl_bridges.training.plan import Plan

ENTRY_POINTS = "rl_bridges.frameworks"


class Machines(NamedTuple):
    device: str = "cpu"
    runners: int = 0
    address: str | None = None


class Iteration(NamedTuple):
    steps: int
    mean_return: float | None
    """It is that of the episodes that have ended lately."""
    metrics: Mapping[str, float]


class Trainer(Protocol):
    """A group is None unless a game has several policies."""

    def __init__(
        self, plan: Plan, seed: int, machines: Machines, threads: int, checkpoint: Path | None
    ) -> None: ...

    def train(self, steps: int, learning_rate: float) -> Iteration:
        """Makes one iteration, after so many `steps`."""

    def save(self, folder: Path) -> None: ...

    def policy(self, checkpoint: Path, group: Any) -> ServedPolicy: ...

    def export(self, checkpoint: Path, group: Any, folder: Path) -> None: ...

    def close(self) -> None: ...


def trainer_class(framework: str) -> type[Trainer]:
    known = entry_points(group=ENTRY_POINTS)
    if framework not in known.names:
        raise ValueError(f"--framework: expected one of {sorted(known.names)}, found {framework!r}")
    return known[framework].load()


def installed_framework() -> str:
    """Prefers Tianshou, which starts sooner and needs no Ray."""
    names = sorted(entry_points(group=ENTRY_POINTS).names, reverse=True)
    for name in names:
        try:
            trainer_class(name)
            return name
        except ImportError:
            continue
    extras = " or ".join(f'"rl-bridges[train,{name}]"' for name in names)
    raise ImportError(f"No framework is installed. Install one with: pip install {extras}")
