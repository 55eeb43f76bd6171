"""`--device cuda` learns, and its runs move between machines with and without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from rl_bridges import ExportedPolicy, evaluate, play_match
from tests.training import envs
from tests.training.test_command import (
    CUE,
    ENVS,
    QUICK,
    arguments_for,
    progress_of,
    reported,
    train,
    without_a_ray,  # noqa: F401
)

pytestmark = pytest.mark.parametrize("framework", ["tianshou", "rllib"])


def train_on_the_gpu(*arguments, **keywords):
    def allocations():
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    before = allocations()
    assert train(*arguments, "--device", "cuda", **keywords) == 0
    assert allocations() > before + 100


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_a_run_goes_on_without_a_gpu_and_back(framework, algorithm, tmp_path, capsys):
    own = ["minibatch_size=64", "gamma=0.5"] + ["warmup_steps=128"] * (algorithm != "ppo")
    options = "--framework", framework, "--algorithm", algorithm, "--steps", 4000
    train_on_the_gpu(tmp_path, *CUE, *options, settings=QUICK + own)
    assert reported(capsys.readouterr().out)[0] == 2
    assert evaluate(ExportedPolicy(tmp_path / "policy"), envs.Cue).mean == 2

    def one_more_iteration():
        return tmp_path, CUE[0], "--resume", "--steps", progress_of(tmp_path)["steps"] + 1

    command = [sys.executable, "-m", "rl_bridges.cli", *arguments_for(*one_more_iteration(), settings=())]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    train_on_the_gpu(*one_more_iteration(), settings=())
    assert [one["mean"] for one in progress_of(tmp_path)["history"][-3:]] == [2, 2, 2]


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_box_is_learnt(framework, algorithm, tmp_path):
    own, steps = ([], 6000) if algorithm == "ppo" else (["warmup_steps=128", "steps_per_update=4"], 2000)
    options = "--framework", framework, "--algorithm", algorithm, "--steps", steps
    train_on_the_gpu(
        tmp_path, f"{ENVS}:Aim", *options, settings=[*QUICK, "minibatch_size=64", "hidden_sizes=[32]", *own]
    )
    assert evaluate(ExportedPolicy(tmp_path / "policy"), envs.Aim).mean > -1.6  # random play has -5.4


def test_a_game_in_a_pool_is_learnt(framework, tmp_path):
    train_on_the_gpu(tmp_path, "TicTacToe-v1", "--framework", framework, "--steps", 30_000, settings=())
    assert play_match("TicTacToe-v1", [ExportedPolicy(tmp_path / "policy"), "random"]).score > 0.7
