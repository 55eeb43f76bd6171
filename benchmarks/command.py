"""What `rl-bridges train` reaches with its own settings, beside SB3's defaults at equal time."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import rllib_ext
import tianshou_ext
from benchmarks.harness import Table, two_at_a_time
from benchmarks.players_tasks import losing_lines
from examples.dispatch import Dispatch, demonstrate, most_weight_per_minute
from examples.forage import MOST_THINGS, Forage
from rl_bridges import Codec, ExportedPolicy, evaluate
from rl_bridges.compat.sb3 import EnvPoolVecEnv
from rl_bridges.roles import IndexOf
from rl_bridges.wrappers import FlattenObservation

FRAMEWORKS = {"rllib": "RLlib", "tianshou": "Tianshou"}
MINIGRID, FORAGE = "envpool:MiniGrid-Empty-Random-6x6-v0", "examples.forage:Forage"
EVERYDAY = ["CartPole-v1", "Pendulum-v1", "Taxi-v3", MINIGRID, FORAGE]
MINUTES, SEED = 1, 10**6


def trained(framework: str, target: str, *options) -> tuple[ExportedPolicy, int, float]:
    """Gives the policy, its run's steps, and the seconds from the command's start to its end."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rl_bridges.cli", "train", target, "--framework", framework]
        began = time.perf_counter()
        subprocess.run(
            [*command, "--out", folder, *map(str, options)], check=True, capture_output=True, timeout=1800
        )
        seconds, progress = (
            time.perf_counter() - began,
            json.loads(Path(folder, "checkpoint/progress.json").read_text()),
        )
        return ExportedPolicy(Path(folder, "policy")), progress["steps"], seconds


def _rounded(score: float) -> str:
    return np.format_float_positional(score, 3, fractional=False, trim="-")


def ours(framework: str, target: str, minutes: float) -> str:
    policy, _, seconds = trained(framework, target, "--minutes", minutes)
    return f"{_rounded(evaluate(policy, target, 200, seed=SEED).mean)} in {seconds:.0f} s"


class _Clock(BaseCallback):
    def __init__(self, seconds: float):
        super().__init__()
        self.end = time.perf_counter() + seconds

    def _on_step(self) -> bool:
        return time.perf_counter() < self.end


def sb3(target: str, minutes: float) -> str:
    """Its defaults, on 8 envs, which is several times faster than on one. Forage is flattened for it."""
    convert = Codec(Forage().observation_space, MOST_THINGS).flatten if target == FORAGE else lambda obs: obs
    make = (lambda: FlattenObservation(Forage(), MOST_THINGS)) if target == FORAGE else target
    if target == MINIGRID:  # its CNN refuses so small an image
        envs = EnvPoolVecEnv(MINIGRID.removeprefix("envpool:"), 8, seed=0)
        model = PPO("MultiInputPolicy", envs, seed=0, policy_kwargs={"features_extractor_class": _Flat})
    else:
        model = PPO("MlpPolicy", make_vec_env(make, 8, seed=0), seed=0)
    model.learn(10**9, callback=_Clock(60 * minutes))

    def policy(obs, info):
        action = model.predict(convert(obs), deterministic=True)[0]
        return action if action.ndim else int(action)

    return _rounded(evaluate(policy, target, 200, seed=SEED).mean)


class _Flat(BaseFeaturesExtractor):
    """SB3 has divided the grid's small numbers by 255, as if they were colours."""

    def __init__(self, space):
        super().__init__(space, gym.spaces.flatdim(space["direction"]) + gym.spaces.flatdim(space["image"]))

    def forward(self, observations):
        return torch.cat([observations["direction"].flatten(1), 25 * observations["image"].flatten(1)], 1)


def everyday(quick: bool) -> Table:
    minutes, targets = (0.02, EVERYDAY[3:]) if quick else (MINUTES, EVERYDAY)
    header = ["Task", *FRAMEWORKS.values(), "Stable-Baselines3", "Legal random play"]
    table = Table("Greedy return after a minute of training, and the command's whole time", header)
    with two_at_a_time() as workers:
        jobs = [
            [
                *(workers.submit(ours, name, target, minutes) for name in FRAMEWORKS),
                workers.submit(sb3, target, minutes),
            ]
            for target in targets
        ]
    for target, own in zip(targets, jobs, strict=True):
        random = _rounded(evaluate("random", target, 200, seed=SEED).mean)
        table.rows.append([target.rpartition(":")[2], *(job.result() for job in own), random])
    return table


def densest(obs, info):
    return np.where(obs["action_mask"], obs["values"] / obs["weights"], 0).argmax()


def knapsack(framework: str, quick: bool) -> str:
    options = "--spaces", "examples.roles:KNAPSACK", "--steps", 1 if quick else 96_000
    policy, *_ = trained(framework, "Knapsack-v1", *options)
    found, rule = (evaluate(one, "Knapsack-v1", 512, seed=SEED).mean for one in (policy, densest))
    return f"{found / rule:.3f}"


def tours(framework: str, quick: bool, *budget) -> str:
    policy, steps, _ = trained(
        framework, "TSP-v1", "--spaces", "examples.roles:TSP", *(("--steps", 1) if quick else budget)
    )
    greedy, best = (
        evaluate(policy, "TSP-v1", 4 if quick else 512, seed=SEED, best_of=tries).mean for tries in (1, 64)
    )
    return f"{-greedy:.2f} / {-best:.2f}" + f" ({steps:,} steps)" * ("--minutes" in budget)


def tictactoe(framework: str, quick: bool) -> str:
    return str(losing_lines(trained(framework, "TicTacToe-v1", "--steps", 1 if quick else 1e6)[0]))


def pretrained(framework: str, quick: bool) -> str:
    demonstration = demonstrate(most_weight_per_minute, 200 if quick else 20_000)
    keywords = {"steps": 200_000, "seed": 0, "spaces": {"action_roles": IndexOf("jobs")}}
    rule, shares = evaluate(most_weight_per_minute, Dispatch, 200).mean, []
    if framework == "rllib":
        ray.init(address="local", num_cpus=1, include_dashboard=False, ignore_reinit_error=True)
        algorithm = rllib_ext.make_config(Dispatch, **keywords).build_algo()
        extension, iterate, save = rllib_ext, algorithm.train, algorithm.save_to_path
    else:
        trainer = tianshou_ext.make_trainer(Dispatch, **keywords)
        trainer.params.epoch_num_steps, trainer.params.show_progress = 1, False
        trainer.reset()
        extension, iterate, algorithm = tianshou_ext, trainer.execute_epoch, trainer.algorithm
        save = partial(tianshou_ext.save_checkpoint, algorithm)
    extension.pretrain(algorithm, *demonstration, updates=2 if quick else 2000)
    for _ in range(2 if quick else 11):
        with tempfile.TemporaryDirectory() as folder:
            shares.append(evaluate(extension.load_policy(save(folder)), Dispatch, 200).mean / rule)
        iterate()
    return f"{shares[0]:.3f} / {max(shares[1:]):.3f}"


def _table(title: str, rows: list, quick: bool) -> Table:
    with two_at_a_time() as workers:
        jobs = [[workers.submit(run, name, quick, *more) for name in FRAMEWORKS] for _, _, run, *more in rows]
    cells = [[*row[:2], *(job.result() for job in own)] for row, own in zip(rows, jobs, strict=True)]
    return Table(title, ["Task", "Score", *FRAMEWORKS.values()], cells)


def harder(quick: bool) -> Table:
    rows = [
        ("Knapsack-v1, under 100k steps", "of best value per weight", knapsack),
        ("TSP-v1, 1M steps", "tour length, greedy / best of 64", tours, "--steps", 1e6),
        ("TicTacToe-v1, 1M moves", "losing lines", tictactoe),
        (
            "Dispatch, cloned from 20k steps",
            "cost over the rule's, at once / at worst in 10 iterations",
            pretrained,
        ),
    ]
    return _table("Choosing, self-play and cloning", rows, quick)


def ten_minutes(quick: bool) -> Table:
    row = "TSP-v1", "tour length, greedy / best of 64", tours, "--minutes", 10
    return _table("Ten minutes of training", [row], quick)


CASES = {"everyday": everyday, "harder": harder, "ten_minutes": ten_minutes}
