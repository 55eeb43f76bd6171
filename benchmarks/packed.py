"""What lists without a bound cost: bytes, the rate of whole training, and how both grow."""

import pickle
import tracemalloc
from contextlib import ExitStack
from functools import partial

import numpy as np
from gymnasium.spaces import Box, Discrete, Graph, GraphInstance, Sequence
from torch.profiler import profile

from benchmarks.choosing_runs import BATCH
from benchmarks.harness import Table, rates, thousands
from benchmarks.packed_tasks import FRAMEWORKS, UNEVEN, Queue
from examples.forage import MOST_THINGS, Forage
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.builder import Agent, spec_for
from rl_bridges.bridge.settings import Settings
from rl_bridges.nn.policy.encoder import PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead
from rl_bridges.nn.policy.ragged_distribution import distribution_of
from rl_bridges.roles import IndexOf

POINTER = {"action_roles": IndexOf("jobs")}
EVEN = (9,) * len(UNEVEN)


def compared(contestants: dict, turns: int) -> dict[str, float]:
    with ExitStack() as stack:
        runs = {name: make() for name, make in contestants.items()}
        for run in runs.values():
            stack.callback(run.close)
        return rates({name: run.iterate for name, run in runs.items()}, turns)


def uneven(quick: bool) -> Table:
    header = [
        "Framework",
        "Algorithm",
        "Uneven",
        "Even",
        "Ratio",
        "Even, `max_len=9`",
        "Uneven, `max_len=400`",
    ]
    table = Table("Whole training with a pointer on a queue (steps/s)", header)
    for framework, train in FRAMEWORKS.items():
        for name in ("PPO", "DQN"):
            make = partial(train, name, Queue, capacity=10 * BATCH, **POINTER)
            contestants = {
                "uneven": partial(make, {"lengths": UNEVEN}),
                "even": partial(make, {"lengths": EVEN}),
                "even, flat": partial(make, {"lengths": EVEN}, max_len=9),
                "uneven, flat": partial(make, {"lengths": UNEVEN}, max_len=400),
            }
            own, even, *flat = compared(contestants, 1 if quick else 15).values()
            table.rows.append(
                [framework, name, *map(thousands, (own, even)), f"{own / even:.2f}", *map(thousands, flat)]
            )
    return table


def forage(quick: bool) -> Table:
    table = Table(
        "Whole training on Forage (steps/s)", ["Framework", "Algorithm", "No bound", "`max_len=8`", "Ratio"]
    )
    for framework, train in FRAMEWORKS.items():
        for name in ("PPO", "DQN"):
            make = partial(train, name, Forage, {})
            packed, flat = compared(
                {"packed": make, "flat": partial(make, max_len=MOST_THINGS)}, 1 if quick else 45
            ).values()
            table.rows.append([framework, name, thousands(packed), thousands(flat), f"{packed / flat:.2f}"])
    return table


def allocated_by(value) -> int:
    """Measures a copy, Python's objects included. One by `deepcopy` would share the bytes."""
    data = pickle.dumps(value, protocol=4)
    tracemalloc.start()
    twin = pickle.loads(data)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del twin
    return size


def memory(quick: bool) -> Table:
    header = ["Framework", "Store", "Floats of a job", "Own bytes", "When full", "After thrice the steps"]
    table = Table("Bytes stored for a step of the uneven queue, over its own bytes", header)
    for framework, train in FRAMEWORKS.items():
        for name, store in ("DQN", "replay buffer"), ("PPO", "PPO's batch"):
            for fields in (8,) if quick else (4, 8, 24):
                # The observation, an action, a reward and two flags. RLlib's PPO keeps a logit for each job.
                has_logits = (framework, name) == ("RLlib", "PPO")
                own = 4 * (2 + np.mean(UNEVEN) * (fields + has_logits)) + 8 + 8 + 2
                run, ratios = (
                    train(name, Queue, {"lengths": UNEVEN, "fields": fields}, 3 * BATCH, **POINTER),
                    [],
                )
                for iterations in (1, 1) if quick or name == "PPO" else (4, 6):
                    for _ in range(iterations):
                        run.iterate()
                    held, steps = run.stored()
                    ratios.append(f"{allocated_by(held) / steps / own:.2f}x")
                run.close()
                table.rows.append([framework, store, str(fields), f"{own:.0f}", *ratios])
    return table


def one_update(space, observations):
    """Gives a function that encodes the observations, and takes the gradient of a pointer's entropy."""
    bridge = Bridge(spec_for(Settings(action_roles=IndexOf("")), Agent(space, Discrete(100_000))))
    plan = bridge.spec.plan
    encoder = PolicyEncoder(bridge.spec.codec, plan, "ordered")
    head = ActionHead(plan, encoder.output_dim, encoder.item_dim)

    def work() -> int:
        distribution_of(None, None, head(encoder(bridge.observe(observations)))).entropy().sum().backward()
        return 1

    return work


def megabytes_of(work) -> float:
    """Adds what torch allocates to the peak of Python and NumPy."""
    with profile(profile_memory=True) as trace:
        work()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak + sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())) / 1e6


def scaling(quick: bool) -> Table:
    header = ["Eight observations of", "ms", "With ten times as many", "MB", "With ten times as many"]
    table = Table("Encoding, a pointer's forward and backward pass, as sizes grow", header)
    rng, item, count = np.random.default_rng(0), Box(0, 1, (8,)), 20 if quick else 400

    def items(n: int):
        return one_update(Sequence(item), [tuple(rng.random((n - i, 8), np.float32)) for i in range(8)])

    def edges(n: int):
        parts = rng.random((100, 8), np.float32), rng.integers(3, size=n), rng.integers(100, size=(n, 2))
        return one_update(Graph(item, Discrete(3)), [GraphInstance(*parts)] * 8)

    for name, make in (f"{count} items", items), (f"100 nodes and {count} edges", edges):
        works = {"few": make(count), "many": make(10 * count)}
        few, many = (1000 / rate for rate in rates(works, 1 if quick else 9).values())
        small, large = map(megabytes_of, works.values())
        table.rows.append([name, f"{few:.1f}", f"{many / few:.1f}x", f"{small:.1f}", f"{large / small:.1f}x"])
    return table


CASES = {"uneven": uneven, "forage": forage, "memory": memory, "scaling": scaling}
