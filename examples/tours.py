"""Plays EnvPool's TSP with a policy and draws the tours, for the two TSP examples."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rl_bridges.pool import make_vec

COUNT, CITIES = 512, 20


def play(policy: Callable[[list[dict]], list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The cities of the same maps in the order of their visits, and the tours' lengths."""
    pool = make_vec("TSP-v1", COUNT, seed=10**6)
    columns, _ = pool.reset()
    cities, order = columns["coordinates"], []
    for _ in range(CITIES):
        order.append(policy([{key: column[i] for key, column in columns.items()} for i in range(COUNT)]))
        columns = pool.step(np.array(order[-1]))[0]
    pool.close()
    tours = np.take_along_axis(cities, np.transpose([*order, order[0]])[..., None], 1)
    return tours, np.linalg.norm(np.diff(tours, axis=1), axis=2).sum(1)


def nearest_neighbour(observations: list[dict]) -> list[int]:
    def choose(obs: dict) -> int:
        distances = np.linalg.norm(obs["coordinates"] - obs["coordinates"][obs["position"]], axis=1)
        return np.where(obs["action_mask"], distances, np.inf).argmin()

    return list(map(choose, observations))


def draw_tours(policy: Callable[[list[dict]], list[int]], file: Path) -> None:
    tours, lengths = play(policy)
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    for axes, tour, length in zip(figure.subplots(1, 5), tours, lengths, strict=False):
        axes.plot(*tour.T, "o-", markersize=4)
        axes.set(title=f"length {length:.2f}", xticks=[], yticks=[], xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
        axes.set_aspect("equal")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)
    baseline = play(nearest_neighbour)[1].mean()
    print(
        f"Tour length {lengths.mean():.2f}, against {baseline:.2f} for the nearest neighbour. Tours: {file}"
    )
