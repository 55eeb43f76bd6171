"""Makes job-shop-lib's graph env, and compares a policy with its dispatching rules, for the two examples."""

from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
from job_shop_lib import JobShopInstance, Schedule
from job_shop_lib.dispatching import DispatcherObserverConfig, create_composite_operation_filter
from job_shop_lib.dispatching.rules import DispatchingRuleSolver
from job_shop_lib.generation import GeneralInstanceGenerator
from job_shop_lib.graphs import build_resource_task_graph_with_jobs
from job_shop_lib.reinforcement_learning import MultiJobShopGraphEnv
from matplotlib.figure import Figure

from rl_bridges import LegalList
from rl_bridges.roles import Edges, Ignore, IndexOf, Rows

FEATURES = (
    "is_completed",
    "is_ready",
    "is_scheduled",
    "duration",
    "earliest_start_time",
    "remaining_operations",
)
FILTERS = "dominated_operations", "non_immediate_operations"
RULES = {
    "SPT": "shortest_processing_time",
    "MWKR": "most_work_remaining",
    "MOR": "most_operations_remaining",
    "FCFS": "first_come_first_served",
}
SPACES = {
    "roles": {
        "operation": Rows("operations", removed="operations[:, 0]"),
        "machine": Rows("machines"),
        "job": Rows("jobs"),
        "edge_index": Edges(("operation", "machine", "job")),
        "removed_nodes": Ignore(),
    },
    "action_roles": {0: IndexOf("job")},
    "action_mask": {
        0: LegalList(lambda obs, info: [job for _, _, job in info["available_operations_with_ids"]]),
        1: LegalList(lambda obs, info: [-1]),  # which stands for the operation's own machine
    },
    "normalize": True,
}
Policy = Callable[[list, list], list]


def make_env(seed: int | None = None, jobs: int = 6, machines: int = 6) -> gym.Env:
    """Each episode is a new instance. The rewards add up to minus a hundredth of its makespan."""
    env = MultiJobShopGraphEnv(
        GeneralInstanceGenerator(jobs, machines, seed=seed),
        [DispatcherObserverConfig(name) for name in FEATURES],
        graph_initializer=build_resource_task_graph_with_jobs,
        ready_operations_filter=create_composite_operation_filter(FILTERS),
    )
    return gym.wrappers.TransformReward(env, lambda reward: reward / 100)


def schedules_of(policy: Policy, count: int, jobs: int, machines: int) -> list[Schedule]:
    envs = [make_env(10**6 + number, jobs, machines) for number in range(count)]
    steps = [env.reset() for env in envs]
    for _ in range(jobs * machines):
        actions = policy([step[0] for step in steps], [step[-1] for step in steps])
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
    return [env.unwrapped.dispatcher.schedule for env in envs]


def mean_of_rule(rule: str, instances: list[JobShopInstance]) -> float:
    solver = DispatchingRuleSolver(rule, ready_operations_filter=FILTERS)
    return np.mean([solver.solve(instance).makespan() for instance in instances])


def compare(policy: Policy, file: Path, count: int = 100) -> None:
    """Prints the mean makespans on new instances of two sizes, and draws a schedule of each."""
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for axes, (jobs, machines) in zip(figure.subplots(1, 2), [(6, 6), (10, 5)], strict=True):
        schedules = schedules_of(policy, count, jobs, machines)
        means = {"policy": np.mean([schedule.makespan() for schedule in schedules])}
        means |= {
            name: mean_of_rule(rule, [one.instance for one in schedules]) for name, rule in RULES.items()
        }
        print(f"{jobs}x{machines}:", ", ".join(f"{name} {mean:.1f}" for name, mean in means.items()))
        for machine, queue in enumerate(schedules[0].schedule):
            spans = [(one.start_time, one.operation.duration) for one in queue]
            colours = [f"C{one.job_id}" for one in queue]
            axes.broken_barh(spans, (machine - 0.4, 0.8), facecolors=colours, edgecolor="white")
        axes.set(title=f"{jobs} jobs: makespan {schedules[0].makespan()}", xlabel="time", ylabel="machine")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)
    print(f"Schedules: {file}")
