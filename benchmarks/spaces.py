"""How fast the codec and the encoder are, alone and inside RLlib."""

import tracemalloc
from functools import partial
from itertools import product

from gymnasium.spaces import Box, flatten
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import Table, rates, thousands
from benchmarks.rllib_pool import sampler
from benchmarks.tasks import Replay, entity_observations, entity_space
from rl_bridges import Codec, contains
from rl_bridges.keywords import ENCODERS
from rl_bridges.nn import SpaceEncoder
from rllib_ext import BatchedEnvRunner, use_spaces


def timed(function, arguments, rounds, units=1):
    def work():
        for _ in range(rounds):
            for argument in arguments:
                function(argument)
        return rounds * len(arguments) * units

    return work


def codec_speed(quick: bool) -> Table:
    header = ["Entities", "Call", "µs per observation", "Gymnasium", "Speed-up"]
    table = Table("Codec, beside Gymnasium's `flatten` and `contains`", header)
    for label, entity, most in [
        ("1 to 32 of three fields", None, 32),
        ("1 to 8 of one Box", Box(-1, 1, (6,)), 8),
    ]:
        space, values, rounds = (
            entity_space(entity),
            entity_observations(64, most, entity),
            1 if quick else 10,
        )
        codec = Codec(space, most)
        found = rates(
            {
                "their flatten": timed(partial(flatten, space), values, rounds),
                "their contains": timed(space.contains, values, rounds),
                "flatten_batch": timed(codec.flatten_batch, [values], 10 * rounds, 64),
                "flatten": timed(codec.flatten, values, rounds),
                "contains": timed(partial(contains, space), values, rounds),
            },
            repeats=9,
        )
        for name, rival in [("flatten", "flatten"), ("flatten_batch", "flatten"), ("contains", "contains")]:
            ours, theirs = found[name], found[f"their {rival}"]
            table.rows.append(
                [label, f"`{name}`", f"{1e6 / ours:.1f}", f"{1e6 / theirs:.0f}", f"{ours / theirs:.1f}x"]
            )
    return table


def scaling(quick: bool) -> Table:
    cases = {most: (Codec(entity_space(), most), entity_observations(64, most)) for most in (32, 320)}
    found = rates({str(m): timed(c.flatten_batch, [v], 1 if quick else 20) for m, (c, v) in cases.items()})
    table = Table("`flatten_batch` of 64 as lists grow", ["max_len", "Entities", "ms", "Peak kB"])
    for most, (codec, values) in cases.items():
        tracemalloc.start()
        codec.flatten_batch(values)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        entities = sum(len(value["others"]) for value in values)
        table.rows.append([str(most), str(entities), f"{1e3 / found[str(most)]:.2f}", f"{peak / 1e3:.0f}"])
    return table


def training_pass(kind, layout, max_len, values):
    codec = Codec(entity_space(), max_len)
    encoder, batch = SpaceEncoder(codec, kind), getattr(codec, layout)(values)
    return lambda _=None: encoder(batch).sum().backward()


def megabytes_allocated(function) -> float:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    return sum(max(event.self_cpu_memory_usage, 0) for event in run.events()) / 1e6


def encoder_cost(quick: bool) -> Table:
    table = Table(
        "The encoder's forward and backward pass on 256 lists of 1 to 12 entities",
        ["Kind", "Layout", "ms at max_len 12", "ms at 256", "Ratio", "MB allocated at 12", "MB at 256"],
    )
    values = entity_observations(256, 12)
    for kind, (name, layout) in product(ENCODERS, {"flat": "flatten_batch", "padded": "pad_batch"}.items()):
        passes = {str(max_len): training_pass(kind, layout, max_len, values) for max_len in (12, 256)}
        found = rates({bound: timed(one, [None], 5) for bound, one in passes.items()}, 1 if quick else 15)
        times = [f"{1e3 / rate:.1f}" for rate in found.values()]
        memory = [f"{megabytes_allocated(one):.1f}" for one in passes.values()]
        table.rows.append([kind, name, *times, f"{found['12'] / found['256']:.2f}x", *memory])
    return table


def entity_sampler(runner_class, num_envs, steps, space, observations, **options):
    config = PPOConfig().environment(Replay, env_config={"space": space, "observations": observations})
    config.env_runners(num_envs_per_env_runner=num_envs).rl_module(model_config={"fcnet_hiddens": [64, 64]})
    runner = runner_class(config=use_spaces(config, max_len=32, **options) if options else config)
    return sampler(runner, steps)


def rllib_sampling(quick: bool) -> Table:
    space, values = entity_space(), entity_observations(64, 32)
    codec = Codec(space, 32)
    header = [
        "Runner",
        "Envs",
        "Ready-made vector",
        "`use_spaces`, same MLP",
        "Ratio",
        "With the encoder",
    ]
    table = Table("RLlib sampling of 1 to 32 entities (steps/s)", header)
    for runner_class in (SingleAgentEnvRunner, use_spaces(PPOConfig()).env_runner_cls, BatchedEnvRunner):
        for num_envs in (1, 8, 64):
            case = runner_class, num_envs, num_envs * (2 if quick else 32 if num_envs > 8 else 100)
            found = rates(
                {
                    "ready": entity_sampler(*case, codec.flat_space, list(codec.flatten_batch(values))),
                    "mlp": entity_sampler(*case, space, values, encoder=None),
                    "encoder": entity_sampler(*case, space, values, encoder="ordered"),
                },
                repeats=1 if quick else 15,
            )
            ready, mlp, with_encoder = map(thousands, found.values())
            ratio = f"{found['mlp'] / found['ready']:.2f}"
            table.rows.append([runner_class.__name__, str(num_envs), ready, mlp, ratio, with_encoder])
    return table


CASES = {"codec": codec_speed, "scaling": scaling, "encoder": encoder_cost, "rllib": rllib_sampling}
