"""The verdict is the same on a slow machine, and what was not examined is never ok."""

import json
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rl_bridges import diagnose
from rl_bridges.cli.main import main
from tests.doctor import envs


class Long(gym.Env):
    """If `faulty`, a reset overwrites the episode's last observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, length, size=1, pause=0, faulty=False):
        self.observation_space = spaces.Box(0, length, (size,))
        self.length, self.pause, self.faulty, self.obs = length, pause, faulty, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.faulty and self.obs is not None and self.obs[0] == self.length:
            self.obs[:] = 0
        self.obs = np.zeros(self.observation_space.shape, np.float32)
        return self.obs, {}

    def step(self, action):
        time.sleep(self.pause)
        self.obs = self.obs + 1
        return self.obs, 1.0, bool(self.obs[0] == self.length), False, {}


def checks_of(report):
    return [finding.check for finding in report.findings]


@pytest.mark.parametrize(
    "options", [{"length": 60, "pause": 0.04}, {"length": 150, "size": 100_000}, {"length": 2000}]
)
def test_a_fault_at_the_end_of_a_slow_large_or_long_episode_is_found(options):
    assert checks_of(diagnose(partial(Long, faulty=True, **options), checks=[])) == ["final-observation"]


def test_a_slow_env_gets_the_runs_and_the_report_of_a_fast_one():
    class Slow(envs.Walk):
        def __init__(self):
            time.sleep(1.5)
            super().__init__()

    runs = {Slow: [], envs.Walk: []}
    slow, fast = (diagnose(env, checks=["hash-seed"], progress=lines.append) for env, lines in runs.items())
    assert slow == fast and slow.ok and runs[Slow] == runs[envs.Walk]


@pytest.mark.parametrize("actual", [envs.NEXT, envs.SAME, envs.DISABLED])
@pytest.mark.parametrize("declared", [envs.NEXT, envs.SAME])
def test_the_autoreset_mode_of_large_long_episodes_is_recognised(actual, declared):
    report = diagnose(lambda: envs.vector(actual, declared, partial(Long, 90, 50_000)), checks=["autoreset"])
    assert (checks_of(report), report.ok) == (([], True) if actual == declared else (["autoreset"], False))


class FinalIsNextFirst(gym.vector.VectorWrapper):
    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        for row in np.flatnonzero(terminated):
            info["final_obs"][row] = obs[row].copy()
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("checks", [[], ["autoreset"]])
def test_lost_final_observations_are_found_after_long_episodes(checks):
    env = partial(Long, 150, 30_000)
    report = diagnose(lambda: FinalIsNextFirst(envs.vector(envs.SAME, env=env)), checks=checks)
    assert checks_of(report) == ["final-observation"]


def test_too_few_episode_ends_to_tell_are_not_ok():
    report = diagnose(lambda: FinalIsNextFirst(envs.vector(envs.SAME, env=partial(Long, 3000))), checks=[])
    assert (report.findings, report.unexamined, report.ok) == ([], ["final-observation"], False)


def test_an_env_whose_episode_never_ends_is_not_ok(capfd):
    assert main(["check", "tests.doctor.envs:Endless", "--only", "values", "--json"]) == 3
    report = json.loads(capfd.readouterr().out)
    assert (report["ok"], report["findings"], report["unexamined"]) == (False, [], ["final-observation"])
    assert diagnose(lambda: gym.wrappers.TimeLimit(envs.Endless(), 20), checks=[]).ok


def test_a_run_that_fails_does_not_let_its_check_pass():
    class KnowsTheScript(gym.vector.VectorWrapper):
        """Fails at any action that the doctor's first runs did not play."""

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.action_space.seed(seed)
            return super().reset(seed=seed, options=options)

        def step(self, actions):
            assert (actions == self.action_space.sample()).all()
            return super().step(actions)

    report = diagnose(lambda: KnowsTheScript(envs.vector(envs.NEXT)), checks=["autoreset", "isolation"])
    assert report.unexamined == ["autoreset", "isolation"] and not report.ok


def test_a_mask_that_cannot_be_followed_is_said_to_be_untried():
    class Picks(envs.Walk):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Sequence(spaces.Discrete(3))

        def step(self, action):
            return *super().step(len(action) % 3)[:4], {"action_mask": np.ones(99, np.int8)}

    report = diagnose(Picks, checks=[])
    assert (report.findings, report.unexamined, report.ok) == ([], [], True)
    assert "is for variable-length actions, and was not tried" in " ".join(str(report).split())
