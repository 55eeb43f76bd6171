"""Whole training with our parts, beside the stock frameworks, SB3 and a plain loop."""

import copy
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from tianshou.algorithm import PPO
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from benchmarks import rllib_training as rllib
from benchmarks import tianshou_training as tianshou
from benchmarks.choosing_tasks import TASKS
from benchmarks.harness import Table, rates, thousands
from benchmarks.plain_loops import PlainDQN, PlainPPO, PlainSAC, mlp
from benchmarks.rllib_pool import local_ray, sampler
from benchmarks.tianshou_contestants import HIDDEN
from benchmarks.tianshou_pool import raw_pool
from rllib_ext.learner.replay import ColumnarReplayBuffer, PrioritizedColumnarReplayBuffer

CARTPOLE, ENVS = "CartPole-v1", 64
PPO_SETTINGS = [(8192, 1024, 4), (2048, 128, 10)]
TIANSHOU_PARTS = ["stock", "drop-ins", "make_algorithm"]


def measured(contestants: dict[str, Any], quick: bool, repeats: int = 9) -> dict[str, float]:
    try:
        return rates(contestants, 1 if quick else repeats)
    finally:
        for contestant in contestants.values():
            getattr(contestant, "close", lambda: None)()


def speed(rate: float) -> str:
    return thousands(rate) if rate >= 1000 else f"{rate:.0f}"


def with_share(rate: dict[str, float], name: str) -> str:
    return f"{speed(rate[name])} ({rate[name] / rate['plain']:.2f})"


def ppo(quick: bool) -> Table:
    names = ["RLlib, stock", "RLlib, ours", *(f"Tianshou, {parts}" for parts in TIANSHOU_PARTS)]
    names += ["SB3", "SB3, fused Adam"]
    table = Table("PPO on 64 CartPoles (steps/s)", ["Batch, minibatch, epochs", "Plain loop", *names])
    for sizes in [(256, 128, 1)] if quick else PPO_SETTINGS:
        with local_ray():
            actor, critic = (mlp([4, *HIDDEN, outputs], torch.nn.Tanh) for outputs in (2, 1))
            contestants = [
                rllib.Training(rllib.stock_cartpoles(rllib.ppo(sizes, HIDDEN), ENVS)),
                rllib.Training(rllib.ours(rllib.ppo(sizes, HIDDEN), CARTPOLE, ENVS)),
                *(tianshou.ppo(parts, sizes) for parts in TIANSHOU_PARTS),
                *(tianshou.sb3_ppo(sizes, fused) for fused in (False, True)),
            ]
            plain = PlainPPO(raw_pool(CARTPOLE, ENVS), actor, critic, sizes)
            rate = measured({"plain": plain, **dict(zip(names, contestants, strict=True))}, quick, 19)
        table.rows.append(
            [", ".join(map(str, sizes)), speed(rate["plain"]), *map(partial(with_share, rate), names)]
        )
    return table


def pointer(quick: bool) -> Table:
    sizes, keywords = (256, 128, 1) if quick else (2048, 256, 4), TASKS["Knapsack"].keywords

    def tianshou_parts() -> tuple[Any, Any]:
        envs = tianshou_ext.use_spaces(raw_pool("Knapsack-v1", ENVS), **keywords)
        options = {"encoder_kwargs": {"hidden_sizes": HIDDEN}, **tianshou.PPO_OPTIONS}
        return tianshou_ext.make_algorithm(PPO, envs, **options), envs

    class Logits(torch.nn.Sequential):
        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return super().forward(obs)[0]

    networks, encoded = tianshou_parts()

    def observe(columns: Any) -> np.ndarray:
        return encoded.bridge.observe_stacked(columns, update=True)["obs"]

    plain = PlainPPO(
        raw_pool("Knapsack-v1", ENVS), Logits(networks.policy.actor), networks.critic, sizes, observe
    )
    algorithm, envs = tianshou_parts()
    collector = tianshou_ext.BatchedCollector(
        algorithm, envs, tianshou_ext.VectorReplayBuffer(sizes[0], ENVS)
    )
    with local_ray():
        config = rllib.ours(rllib.ppo(sizes, HIDDEN, "relu"), "Knapsack-v1", ENVS)
        contestants = {
            "plain": plain,
            "RLlib": rllib.Training(rllib_ext.use_spaces(config, **keywords)),
            "Tianshou": tianshou.on_policy(algorithm, collector, sizes),
        }
        rate = measured(contestants, quick)
    row = [
        ", ".join(map(str, sizes)),
        speed(rate["plain"]),
        with_share(rate, "RLlib"),
        with_share(rate, "Tianshou"),
    ]
    header = ["Batch, minibatch, epochs", "Plain loop", "RLlib", "Tianshou"]
    return Table("PPO with a pointer on 64 Knapsacks (steps/s)", header, [row])


def rllib_replay(quick: bool) -> Table:
    header = ["Algorithm", "Buffer", "Plain loop", "Stock", "Ours", "Ours to stock"]
    table = Table("RLlib: DQN on 64 CartPoles and SAC on 64 HalfCheetahs (steps/s)", header)
    for name, task, plain, make, n_step, steps_per_update, steps in [
        ("DQN", CARTPOLE, PlainDQN, rllib.dqn, 3, 32, 3840),
        ("SAC", "HalfCheetah-v4", PlainSAC, rllib.sac, 1, 8, 256),
    ]:
        options = {"capacity": 100_000, "n_step": n_step, "steps_per_update": steps_per_update}
        steps = 64 if quick else steps
        contestants = {"plain": plain(raw_pool(task, ENVS), HIDDEN, steps=steps, **options)}
        with local_ray():
            for buffer in rllib.BUFFERS:
                # A shorter turn for the slower one.
                slow, fast = (make(buffer, HIDDEN, steps=turn, **options) for turn in (steps // 5, steps))
                slow = (
                    rllib.stock_cartpoles(slow, ENVS)
                    if name == "DQN"
                    else rllib.stock_on_a_pool(slow, task, ENVS)
                )
                contestants[f"stock {buffer}"] = rllib.Training(slow)
                contestants[buffer] = rllib.Training(rllib.ours(fast, task, ENVS))
            rate = measured(contestants, quick)
        for buffer in rllib.BUFFERS:
            shares = with_share(rate, f"stock {buffer}"), with_share(rate, buffer)
            gain = f"{rate[buffer] / rate[f'stock {buffer}']:.1f}x"
            table.rows.append([name, buffer, speed(rate["plain"]), *shares, gain])
    return table


def impala(quick: bool) -> Table:
    config = partial(rllib.impala, HIDDEN, 2048 if quick else 16384)
    with local_ray():
        configs = {
            "Stock": rllib.stock_cartpoles(config(), ENVS),
            "Our runner, RLlib's learner": rllib.ours(config(), CARTPOLE, ENVS).learners(learner_class=None),
            "Ours": rllib.ours(config(), CARTPOLE, ENVS),
        }
        rate = measured({name: rllib.Training(one) for name, one in configs.items()}, quick)
    return Table("RLlib: IMPALA on 64 CartPoles (steps/s)", list(rate), [list(map(speed, rate.values()))])


def lstm(quick: bool) -> Table:
    def config() -> Any:
        model = {"fcnet_hiddens": HIDDEN, "use_lstm": True, "lstm_cell_size": 64}
        return rllib.ppo(PPO_SETTINGS[0], HIDDEN).rl_module(model_config=model)

    runners = {
        "Stock": SingleAgentEnvRunner(config=rllib.stock_cartpoles(config(), ENVS)),
        "Ours": rllib_ext.BatchedEnvRunner(config=rllib.ours(config(), CARTPOLE, ENVS)),
    }
    rate = measured({name: sampler(one, ENVS * (2 if quick else 64)) for name, one in runners.items()}, quick)
    row = [*map(speed, rate.values()), f"{rate['Ours'] / rate['Stock']:.1f}x"]
    return Table("RLlib: sampling 64 CartPoles with an LSTM (steps/s)", [*rate, "Ratio"], [row])


def tianshou_dqn(quick: bool) -> Table:
    header = ["Envs", "Plain loop", *TIANSHOU_PARTS]
    table = Table("Tianshou: DQN on CartPoles, with a buffer of a million steps (steps/s)", header)
    options = {"capacity": 10_000 if quick else 1_000_000, "n_step": 3, "steps_per_update": 32}
    for count in [64] if quick else [64, 256]:
        options["steps"] = 256 if quick else 4096
        contestants: dict[str, Any] = {
            parts: tianshou.dqn(parts, count, **options) for parts in TIANSHOU_PARTS
        }
        contestants["plain"] = PlainDQN(raw_pool(CARTPOLE, count), HIDDEN, **options)
        rate = measured(contestants, quick)
        table.rows.append([str(count), speed(rate["plain"]), *map(partial(with_share, rate), TIANSHOU_PARTS)])
    return table


def _updating(parts: str, count: int, capacity: int) -> Callable[[], int]:
    training = tianshou.dqn(parts, count, capacity, n_step=3, steps_per_update=32, steps=count)
    algorithm, buffer = training.algorithm, training.collector.buffer
    envs = tianshou_ext.EnvPoolVectorEnv.make(CARTPOLE, count, seed=0)
    filler = tianshou_ext.BatchedCollector(algorithm, envs, buffer)
    filler.collect(n_step=buffer.maxsize, reset_before_collect=True)

    def work() -> int:
        with policy_within_training_step(algorithm.policy):
            for _ in range(50):
                algorithm.update(buffer, 256)
        return 50

    return work


def tianshou_updates(quick: bool) -> Table:
    table = Table(
        "Tianshou: one DQN update from a full buffer (ms)", ["Steps stored", "Envs", *TIANSHOU_PARTS]
    )
    cases = [(512, 4)] if quick else [(16_384, 64), (1_048_576, 64), (1_048_576, 1024)]
    works = {
        f"{capacity} {count} {parts}": _updating(parts, count, capacity)
        for capacity, count in cases
        for parts in TIANSHOU_PARTS
    }
    rate = measured(works, quick)
    for capacity, count in cases:
        times = (f"{1e3 / rate[f'{capacity} {count} {parts}']:.1f}" for parts in TIANSHOU_PARTS)
        table.rows.append([f"{capacity:,}", str(count), *times])
    return table


def replay_memory(quick: bool) -> Table:
    header = [
        "Task",
        "Buffer",
        "Capacity",
        "Own bytes (MB)",
        "When full",
        "After twice as many steps",
        "Thrice",
    ]
    table = Table("RLlib: memory of the replay buffer, over its transitions' own bytes", header)
    for task, count, capacity in [
        (CARTPOLE, 64, 200_000),
        ("HalfCheetah-v4", 8, 40_000),
        ("Pong-v5", 2, 4000),
    ]:
        capacity //= 100 if quick else 1
        config = rllib.ours(rllib.ppo(PPO_SETTINGS[0], [8]), task, count)
        runner = rllib_ext.BatchedEnvRunner(
            config=config.rl_module(model_config={"conv_filters": [[2, 8, 8]]})
        )
        frame = runner.env.single_observation_space
        state_bytes = int(np.prod(frame.shape)) * (1 if task == "Pong-v5" else frame.dtype.itemsize)
        buffers = {
            "uniform": ColumnarReplayBuffer(capacity),
            "prioritized": PrioritizedColumnarReplayBuffer(capacity, 0.6),
        }
        held: dict[str, list[float]] = {name: [] for name in buffers}
        for _ in range(3):
            for _ in range(100):
                chunks = runner.sample(num_timesteps=max(count, capacity // 100))
                runner.get_metrics()
                for buffer in buffers.values():
                    buffer.add(chunks)
            for name, buffer in buffers.items():
                # An action, a reward, two flags and, if there is one, a float32 priority.
                step_bytes = sum(one[0].nbytes for one in (chunks[0].get_actions(), chunks[0].get_rewards()))
                step_bytes += state_bytes + 2 + 4 * (name == "prioritized")
                own = capacity * step_bytes + buffer.get_num_episodes() * state_bytes
                held[name].append(_bytes_in(buffer) / own)
                if len(held[name]) == 3:
                    shares = (f"{share:.2f}x" for share in held[name])
                    table.rows.append([task, name, f"{capacity:,}", f"{own / 1e6:.1f}", *shares])
        runner.stop()
    return table


def _bytes_in(buffer: Any) -> int:
    """What a copy of it allocates."""
    tracemalloc.start()
    twin = copy.deepcopy(buffer)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del twin
    return size


CASES: dict[str, Callable[[bool], Table]] = {
    "ppo": ppo,
    "pointer": pointer,
    "rllib_replay": rllib_replay,
    "impala": impala,
    "lstm": lstm,
    "tianshou_dqn": tianshou_dqn,
    "tianshou_updates": tianshou_updates,
    "replay_memory": replay_memory,
}
