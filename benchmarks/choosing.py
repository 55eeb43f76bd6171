"""What pointers and per-item actions learn, beside a masked MLP and sb3-contrib's MaskablePPO."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks import choosing_runs as runs
from benchmarks.choosing_tasks import TASKS, MarkedIndex, quiz_score
from benchmarks.harness import Table, two_at_a_time
from benchmarks.masked_sampling import sampling

ROWS = [("Knapsack", "PPO"), ("TSP", "PPO"), ("MarkedIndex", "PPO"), ("MarkedIndex", "DQN")]
ROWS += [("ShortestPath", "PPO"), ("Recolouring", "PPO")]


class Contestant(NamedTuple):
    run: str
    encoder: str | None
    colour: str
    style: str


CONTESTANTS = {
    "RLlib": Contestant("rllib_run", "ordered", "tab:blue", "-"),
    "Tianshou": Contestant("tianshou_run", "ordered", "tab:blue", "--"),
    "MLP, RLlib": Contestant("rllib_run", None, "tab:orange", "-"),
    "MLP, Tianshou": Contestant("tianshou_run", None, "tab:orange", "--"),
    "MaskablePPO": Contestant("maskable_ppo_run", None, "tab:green", ":"),
}


def curve(name: str, algorithm: str, label: str, seed: int, quick: bool) -> list[tuple[int, float]]:
    run, encoder, *_ = CONTESTANTS[label]
    task = TASKS[name] if encoder else runs.for_mlp(TASKS[name])
    task = task._replace(steps=runs.BATCH) if quick else task
    policies = getattr(runs, run)(task, seed, algorithm, encoder)
    return [(steps, task.score(policy, task.env_config)) for steps, policy in policies]


def learning(quick: bool) -> Table:
    table = Table(
        "Greedy play after training (one figure per seed)", ["Task", "Score", "Steps", *CONTESTANTS]
    )
    with two_at_a_time() as workers:
        jobs = {
            (name, algorithm, label): [
                workers.submit(curve, name, algorithm, label, seed, quick)
                for seed in range(3 if CONTESTANTS[label].encoder and not quick else 1)
            ]
            for name, algorithm in ROWS
            for label in CONTESTANTS
            if label != "MaskablePPO" or isinstance(TASKS[name].env, str)
        }
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, (name, algorithm) in zip(figure.subplots(2, 3).flat, ROWS, strict=True):
        cells, most_steps = [], 0
        for label, (_, _, colour, style) in CONTESTANTS.items():
            curves = [np.array(job.result()) for job in jobs.get((name, algorithm, label), ())]
            for seed, (steps, scores) in enumerate(one.T for one in curves):
                axes.plot(
                    steps / 1000, scores, style, color=colour, linewidth=1, label=None if seed else label
                )
                most_steps = max(most_steps, int(steps[-1]))
            cells.append(", ".join(f"{one[-1, 1]:.{3 if one[-1, 1] < 2 else 2}f}" for one in curves))
        axes.set(title=f"{name}, {algorithm}", ylabel=TASKS[name].unit)
        table.rows.append([f"{name}, {algorithm}", TASKS[name].unit, f"{most_steps:,}", *cells])
    figure.supxlabel("thousand env steps")
    figure.axes[1].legend(*figure.axes[0].get_legend_handles_labels(), loc="center", fontsize="small")
    if not quick:
        figure.savefig(Path(__file__).parents[1] / "docs" / "choosing.png", dpi=100)
    return table


def served_score(framework: str, seed: int, quick: bool) -> float:
    task = TASKS["MarkedIndex"]
    small = task._replace(
        env_config={"items": (1, 10)},
        keywords={"action_roles": task.keywords["action_roles"]},
        steps=runs.BATCH if quick else task.steps,
    )
    *_, (_, policy) = getattr(runs, CONTESTANTS[framework].run)(small, seed, "PPO", "ordered")
    return quiz_score(MarkedIndex, policy, {"items": (41, 50)})


def longer_lists(quick: bool) -> Table:
    table = Table("MarkedIndex, trained on 1 to 10 items and served 41 to 50", ["Framework", "Share right"])
    with two_at_a_time() as workers:
        for framework in ("RLlib", "Tianshou"):
            jobs = [workers.submit(served_score, framework, seed, quick) for seed in range(1 if quick else 3)]
            table.rows.append([framework, ", ".join(f"{job.result():.3f}" for job in jobs)])
    return table


CASES = {"sampling": sampling, "learning": learning, "longer_lists": longer_lists}
