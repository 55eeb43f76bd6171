import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from rl_bridges import diagnose, diff
from rl_bridges.wrappers import SortKeys
from tests.compat.support import run_examples


class Reporting(gym.Wrapper):
    def flat_first_observation(self):
        """As a FlattenObservation inside this worker would give it."""
        return gym.spaces.flatten(self.observation_space, self.reset(seed=0)[0])


def stock_env():
    import mani_skill.envs  # noqa: F401 (registers the tasks)
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper

    cameras = {"width": 32, "height": 24}
    return CPUGymWrapper(
        gym.make("PickCube-v1", obs_mode="rgbd", render_backend="cpu", sensor_configs=cameras)
    )


def sorted_env():
    return SortKeys(stock_env())


class HashSeeded:
    """An env factory that gives its worker a hash seed. It is pickled just before that worker starts."""

    def __init__(self, make, hash_seed):
        self.make, self.hash_seed = make, hash_seed

    def __call__(self):
        return Reporting(self.make())

    def __getstate__(self):
        os.environ["PYTHONHASHSEED"] = self.hash_seed
        return vars(self)


@pytest.fixture
def spawn(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # so that it is restored
    started = []

    def start(make):
        started.append(gym.vector.AsyncVectorEnv([HashSeeded(make, seed) for seed in "01"], context="spawn"))
        return started[-1]

    yield start
    for envs in started:
        envs.close()


def test_workers_flatten_differently_without_the_repair(spawn):
    first, second = spawn(stock_env).call("flat_first_observation")
    print(f"{np.count_nonzero(first != second)} of {first.size} values differ")
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(np.sort(first), np.sort(second))


def test_workers_flatten_alike_with_sorted_keys(spawn):
    envs = spawn(sorted_env)
    assert diff(*envs.get_attr("observation_space")) == []
    np.testing.assert_array_equal(*envs.call("flat_first_observation"))
    envs.reset(seed=0)
    obs = envs.step(envs.action_space.sample())[0]
    assert envs.observation_space.contains(obs)
    assert obs["sensor_data"]["base_camera"]["rgb"].std() > 0


def test_the_doctor_names_the_fault_and_sees_it_gone():
    examine = partial(diagnose, checks=["hash-seed"], timeout=200)
    (finding,) = (finding for finding in examine(stock_env).findings if finding.check == "hash-seed")
    assert finding.path == "obs['sensor_data']['base_camera']"
    assert "key order" in finding.message
    assert "SortKeys" in finding.fix
    report = examine(sorted_env)
    assert "hash-seed" in report.passed
    # A separate trait of ManiSkill: a reset without a seed draws from torch's global generator.
    assert [finding.check for finding in report.findings] == ["global-generator"]


def test_the_documented_example(tmp_path):
    assert "['depth', 'rgb']" in run_examples("maniskill", tmp_path)
