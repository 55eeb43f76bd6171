"""rl_bridges.compat.sb3 on the real Stable-Baselines3. tests/compat runs this on its 2.2 release too."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from rl_bridges import SpaceError, diagnose
from rl_bridges.compat.sb3 import VecAlignObservation, VecEpisodeRecorder

CHANNELS_FIRST = spaces.Box(0, 255, (4, 6, 8), np.uint8)


class Slides(gym.Env):
    """Shows `slide(t)` at step t, in one reused buffer, and gives the reward t."""

    observation_space = spaces.Box(0, 255, (6, 8, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.frame = length, self.slide(0)

    @staticmethod
    def slide(t):
        return (np.arange(48, dtype=np.uint8) + 10 * t + 1).reshape(6, 8, 1)

    def reset(self, *, seed=None, options=None):
        self.t, self.frame = 0, self.slide(0)
        return self.frame, {}

    def step(self, action):
        self.t += 1
        self.frame[:] = self.slide(self.t)
        return self.frame, self.t, self.t == self.length, False, {}


def stacked():
    return VecFrameStack(DummyVecEnv([lambda: Slides(3), lambda: Slides(5)]), 4)


def play(venv, steps=11):
    venv.reset()
    return [venv.step(np.zeros(venv.num_envs, int)) for _ in range(steps)]


def test_alignment_equals_sb3s_own_transpose():
    ours, theirs = VecAlignObservation(stacked(), CHANNELS_FIRST), VecTransposeImage(stacked())
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    finals = 0
    for (obs, _, dones, infos), (expected, _, _, expected_infos) in zip(
        play(ours), play(theirs), strict=True
    ):
        np.testing.assert_array_equal(obs, expected)
        for row in np.flatnonzero(dones):
            finals += 1
            key = "terminal_observation"
            np.testing.assert_array_equal(infos[row][key], expected_infos[row][key])
    assert finals == 5


def test_each_episode_is_recorded_as_the_policy_saw_it():
    venv = VecEpisodeRecorder(VecAlignObservation(stacked(), CHANNELS_FIRST))
    play(venv, steps=2)  # a reset must discard these
    episodes = [info["rollout"] for *_, infos in play(venv) for info in infos if "rollout" in info]
    assert [episode["rews"].tolist() for episode in episodes] == [
        list(range(1, n + 1)) for n in (3, 5, 3, 3, 5)
    ]
    for episode in episodes:
        assert len(episode["obs"]) == len(episode["rews"]) + 1
        for t, obs in enumerate(episode["obs"]):
            frames = [Slides.slide(s)[..., 0] if s >= 0 else np.zeros((6, 8)) for s in range(t - 3, t + 1)]
            np.testing.assert_array_equal(obs, frames)


def test_the_recorder_needs_a_reset_and_the_outermost_place():
    recorder = VecEpisodeRecorder(stacked())
    with pytest.raises(RuntimeError, match="reset"):
        recorder.step(np.zeros(2, int))
    with pytest.raises(ValueError, match="outermost"):
        VecAlignObservation(recorder, CHANNELS_FIRST)
    assert "rollout" in play(recorder, steps=3)[-1][3][0]


def test_an_ambiguous_layout_is_refused():
    venv = VecFrameStack(DummyVecEnv([lambda: Slides(3)]), 6)
    with pytest.raises(SpaceError, match="ambiguous"):
        VecAlignObservation(venv, spaces.Box(0, 255, (6, 6, 8), np.uint8))


def test_the_doctor_takes_a_vec_env_and_names_the_wrapper():
    report = diagnose(stacked, target_space=CHANNELS_FIRST, checks=["autoreset"])
    fixes = {finding.fix for finding in report.findings if finding.check == "target-space"}
    assert fixes == {"venv = rl_bridges.compat.sb3.VecAlignObservation(venv, target_space)"}
    assert {"autoreset", "values", "basics"} <= set(report.passed)
