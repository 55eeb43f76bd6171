import os
import subprocess
import sys
import time
from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rl_bridges import diagnose
from rl_bridges.doctor.sandbox.named_env import NamedEnv
from tests.doctor.envs import Walk
from tests.masked import CASES, StrictTaxi, strict_env

WITHOUT_ROLES = [name for name, case in CASES.items() if case.roles is None]


class Drawn(Walk):
    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode="rgb_array"):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return self.picture()


class DrawsTheNewest(Drawn):
    def __init__(self, render_mode="rgb_array"):
        super().__init__(render_mode)
        self.pos, DrawsTheNewest.newest = np.zeros(2), self

    def render(self):
        return DrawsTheNewest.newest.picture()


class DrawsTheLastThatMoved(Drawn):
    def observe(self):
        DrawsTheLastThatMoved.screen = self.picture()
        return super().observe()

    def render(self):
        return DrawsTheLastThatMoved.screen


class CannotDraw(Drawn):
    def render(self):
        raise OSError("no display")


@pytest.mark.parametrize(
    "factory",
    [
        DrawsTheNewest,
        partial(DrawsTheNewest, None),
        DrawsTheLastThatMoved,
        lambda: SyncVectorEnv([DrawsTheNewest] * 2),
    ],
)
def test_a_render_that_another_env_disturbs_is_found(factory, tmp_path):
    findings = diagnose(factory, checks=["isolation"], image_dir=tmp_path).findings
    assert {finding.check for finding in findings} == {"isolation"}
    assert findings[0].path.startswith("render()") and findings[0].image


@pytest.mark.parametrize(
    "factory", [Drawn, partial(CannotDraw, None), partial(gym.make, "CartPole-v1", render_mode="rgb_array")]
)
def test_a_healthy_render_passes(factory):
    report = diagnose(factory, checks=["seeding", "isolation"])
    assert report.ok and "isolation" in report.passed, report


def test_a_render_that_was_asked_for_and_fails_is_a_crash():
    (finding,) = diagnose(CannotDraw, checks=[]).findings
    assert finding.check == "crash" and finding.message.startswith("render() after reset")


@pytest.mark.parametrize("source", ["obs", "info", "env"])
@pytest.mark.parametrize("name", WITHOUT_ROLES)
def test_only_legal_actions_are_played(name, source):
    report = diagnose(partial(strict_env, {"case": name, "source": source}), checks=[])
    assert report.ok and "crash" in report.passed, report


@pytest.mark.parametrize(
    "factory",
    [
        StrictTaxi,
        lambda: SyncVectorEnv([StrictTaxi] * 2),
        partial(strict_env, {"case": "pointer with a short mask"}),
        *(
            lambda source=source: SyncVectorEnv([partial(strict_env, {"case": "rows", "source": source})] * 2)
            for source in ("obs", "info", "env")
        ),
    ],
)
def test_masks_are_followed_in_every_run(factory):
    report = diagnose(factory, checks=["autoreset", "seeding", "isolation"])
    assert report.ok and {"crash", "seeding", "isolation"} <= set(report.passed), report


def test_legal_play_lasts_where_an_illegal_action_ends_the_episode():
    report = diagnose(NamedEnv("envpool:TSP-v1"), checks=["autoreset", "isolation"])
    assert report.ok and {"autoreset", "isolation"} <= set(report.passed), report


class WithMask(Walk):
    def __init__(self, masks):
        super().__init__()
        self.masks, self.observation_space = masks, self.observation_space["pos"]

    def observe(self):
        return self.pos.astype(np.float32)

    def action_masks(self):
        return self.masks[min(self.steps, len(self.masks) - 1)]


class MaskInObservation(Walk):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            self.observation_space.spaces | {"action_mask": spaces.MultiBinary(4)}
        )

    def observe(self):
        return super().observe() | {"action_mask": np.ones(4, np.int8)}


@pytest.mark.parametrize(
    ("factory", "path", "message"),
    [
        (partial(WithMask, [[1, 1]]), "action_masks()", "expected shape (3,), found (2,)"),
        (partial(WithMask, [[1, 1, 1], [1, 1, 1, 1]]), "action_masks()", "found (4,)"),
        (partial(WithMask, [[0, 2, 1]]), "action_masks()", "expected zeros and ones, found 2"),
        (MaskInObservation, "obs['action_mask']", "expected shape (3,), found (4,)"),
    ],
)
def test_a_mask_that_does_not_fit_is_reported(factory, path, message):
    (finding,) = diagnose(factory, checks=[]).findings
    assert (finding.check, finding.path) == ("values", path)
    assert message in finding.message and "info.mask" not in finding.message


class StartsADaemon(Walk):
    def __init__(self, folder, hangs):
        super().__init__()
        self.hangs = hangs
        # The simulator is in a session of its own, and its launcher ends at once.
        launch = (
            "import subprocess as s; print(s.Popen(['sleep', '300'], start_new_session=True, stdout=-3).pid)"
        )
        (folder / subprocess.check_output([sys.executable, "-c", launch], text=True).strip()).touch()

    def step(self, action):
        time.sleep(300 * self.hangs)
        return super().step(action)


@pytest.mark.parametrize("hangs", [True, False])
def test_a_simulator_in_its_own_session_does_not_outlive_the_doctor(hangs, tmp_path):
    report = diagnose(partial(StartsADaemon, tmp_path, hangs), checks=[], timeout=3)
    assert [finding.check for finding in report.findings] == ["hang"] * hangs
    (pid,) = map(int, os.listdir(tmp_path))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
