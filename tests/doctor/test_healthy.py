import subprocess
import sys
import textwrap

import gymnasium as gym
import pytest

from rl_bridges import diagnose
from rl_bridges.doctor.report import CHECKS
from rl_bridges.doctor.sandbox.named_env import NamedEnv
from tests.doctor import envs

CLASSIC_CONTROL = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
TOY_TEXT = ["Blackjack-v1", "FrozenLake-v1", "CliffWalking", "Taxi"]


@pytest.mark.parametrize(
    "name", [*CLASSIC_CONTROL, *TOY_TEXT, "MiniGrid-Empty-5x5-v0", "envpool:CartPole-v1"]
)
def test_a_healthy_env_has_no_finding(name):
    report = diagnose(NamedEnv(name))
    assert report.findings == []
    assert report.ok
    assert set(report.not_run) <= {"target-space", "autoreset"}
    assert {"values", "seeding", "hash-seed", "isolation"} <= set(report.passed)


def test_a_batched_env_whose_rows_share_a_generator_is_healthy():
    report = diagnose(lambda: gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point"))
    assert report.findings == []
    assert set(CHECKS) - set(report.passed) == {"target-space"}


def test_a_check_that_was_not_exercised_does_not_pass():
    report = diagnose(envs.Endless, checks=[])
    assert "no episode ended" in report.not_run["final-observation"]
    assert report.not_run["isolation"] == "not asked for"
    assert "final-observation" not in report.passed
    assert "not run  final-observation" in str(report)


def test_a_script_needs_no_main_guard_and_no_optional_package(tmp_path):
    for package in ("torch", "PIL", "matplotlib", "psutil"):  # these shadow the installed ones
        (tmp_path / f"{package}.py").write_text("raise ImportError('not installed')")
    script = """
        import gymnasium as gym, numpy as np, rl_bridges

        class Noise(gym.Env):
            observation_space, action_space = gym.spaces.Box(0, 255, (8, 9), np.uint8), gym.spaces.Discrete(2)
            def reset(self, *, seed=None, options=None):
                return np.random.default_rng().integers(0, 255, (8, 9), np.uint8), {}
            def step(self, action):
                return self.reset()[0], 0.0, True, False, {}

        print("started")
        report = rl_bridges.diagnose(lambda: Noise(), image_dir="frames")
        print(*[finding.check for finding in report.findings], "isolation" in report.passed)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("started\nseeding True\n", "")
    assert len(list((tmp_path / "frames").glob("*.png"))) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_fn": envs.Walk()}, TypeError, "function that builds the env"),
        ({"target_space": (3, 6, 8)}, TypeError, "gymnasium.Space"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"checks": ["speed"]}, ValueError, "no check named 'speed'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        diagnose(**{"env_fn": envs.Walk, **arguments})
