"""Adds the runs of `features.py` to a release's folder: `python -m tests.stored.make_features FOLDER`."""

import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from examples.dispatch import Dispatch
from tests.dependent import dispatch
from tests.export.support import shaken
from tests.packed.support import config_for
from tests.rllib_ext.spaces.support import built
from tests.stored import features
from tests.stored.archives import pack
from tests.training.envs import Cue

EXTENSIONS = {"rllib": rllib_ext, "tianshou": tianshou_ext}
ENVS = {"packed": Dispatch(), "dependent": dispatch.Dispatch(), "dqn": Cue(), "sac": gym.make("Pendulum-v1")}
ENVS["memory"] = ENVS["dependent"]


def steps_of(name, policy):
    if name == "game":
        boards = np.int8(np.random.default_rng(0).integers(4, size=(4, 3, 3, 1)) == [0, 1])
        return [(board, {"legal_action_mask": board.sum(2).ravel() == 0}, None) for board in boards]
    steps, (obs, info), reward, is_over = [], ENVS[name].reset(seed=0), None, False
    while not is_over and len(steps) < 6:
        steps.append((obs, info | {"action_mask": ENVS[name].allowed()} if name == "dqn" else info, reward))
        obs, reward, is_over, _, info = ENVS[name].step(policy(*steps[-1]))
    return steps


def train(out, framework, target, algorithm, spaces, settings):
    settings = [*settings, "num_envs=4", "batch_size=64", "eval_episodes=2", "hidden_sizes=[8]"]
    command = [sys.executable, "-m", "rl_bridges.cli", "train", target, "--out", out, "--steps", "128"]
    command += ["--framework", framework, "--algorithm", algorithm, *["--spaces", spaces] * bool(spaces)]
    subprocess.run([*command, *(f"--set={one}" for one in settings)], check=True)
    shutil.rmtree(out / "logs")  # their names hold that of the machine
    (out / "curve.png").unlink()


def remember(out, framework):
    keywords = features.DEPENDENT | {"previous": True}
    if framework == "rllib":
        config = config_for(PPOConfig, None, use_lstm=True, lstm_cell_size=4, max_seq_len=4)
        config.env, config.env_config = dispatch.Dispatch, {}
        with built(rllib_ext.use_spaces(config.training(lr=0.02), **keywords)) as algorithm:
            algorithm.train()
            rllib_ext.export_policy(algorithm.save_to_path(str(out / "checkpoint")), out / "policy")
        return
    sizes = keywords.pop("encoder_kwargs") | {"hidden_sizes": [8]}
    envs = tianshou_ext.use_spaces(DummyVectorEnv([dispatch.Dispatch] * 2), **keywords)
    envs.reset()
    ppo = shaken(tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=sizes, memory=4))
    tianshou_ext.save_checkpoint(ppo, out / "checkpoint")
    tianshou_ext.export_policy(ppo, out / "policy")


ray.init(address="local", num_cpus=1, include_dashboard=False)
with tempfile.TemporaryDirectory() as unpacked:
    for framework, extension in EXTENSIONS.items():
        for name in [*features.RUNS, "memory"]:
            out = Path(unpacked, f"{framework}_{name}")
            remember(out, framework) if name == "memory" else train(out, framework, *features.RUNS[name])
            expected = {}
            for checkpoint in {"checkpoint", "best"} & {one.name for one in out.iterdir()}:
                steps = steps_of(name, policy := extension.load_policy(out / checkpoint))
                expected[checkpoint] = steps, features.answers(policy, steps)
            (out / "expected.pkl").write_bytes(pickle.dumps(expected))
    pack(Path(unpacked), Path(sys.argv[1], "features.tar.xz"))
