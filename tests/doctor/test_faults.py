"""Each check has an env that it alone catches."""

import re

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from matplotlib.image import imread

from rl_bridges import diagnose
from rl_bridges.doctor.report import CHECKS
from rl_bridges.wrappers import AlignObservation, SortKeys
from tests.doctor import envs

# check: (factory, path of the finding, a pattern in its message, a part of its fix)
ONLY_CAUGHT_BY = {
    "factory": (envs.locked, "", "cannot be pickled.*lock", "inside the env"),
    "crash": (
        envs.Segfaults,
        "",
        r"(?s)step\(\) \(call 4\) ended the process with SIGSEGV.*envs.py",
        "envs.py",
    ),
    "hang": (envs.Hangs, "", r"(?s)step\(\) \(call 4\) did not return within 3 s.*envs.py", "timeout"),
    "basics": (envs.BadBasics, "reward", r"one number.*shape \(1,\)", "float(reward)"),
    "values": (envs.BadValues, "obs['dtype']", "float32, found float64", "astype(np.float32)"),
    "reused-buffer": (envs.ReusesBuffer, "obs['cam']", "was changed by step", "deepcopy"),
    "final-observation": (envs.ResetOverwrites, "obs['cam']", "was changed by reset", "new array"),
    "global-generator": (envs.SeedsNumpy, "", "np.random", "self.np_random"),
    "target-space": (envs.Walk, "obs['cam']", "same axes in another order", "AlignObservation"),
    "autoreset": (
        lambda: envs.vector(envs.SAME, declared=envs.NEXT),
        "metadata['autoreset_mode']",
        "declares next-step, but behaves as same-step",
        "AutoresetMode.SAME_STEP",
    ),
    "shared-env": (envs.shared_env(), "", "one Walk is behind two calls", "inside the factory"),
    "seeding": (envs.IgnoresSeed, "obs['cam']", "in a new process", "super().reset(seed=seed)"),
    "hash-seed": (envs.KeysFromSet, "obs['rig']", "PYTHONHASHSEED 0 and .*key order", "SortKeys"),
    "isolation": (envs.SharedCamera, "obs['cam']", r"solo run.*\d+ of \d+ results differ", "class attribute"),
}


@pytest.fixture
def examine(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_bridges.doctor.examination._MOST_HASH_SEEDS", 2)  # each starts an interpreter
    return lambda factory, **options: diagnose(factory, image_dir=tmp_path, **options)


def failed(report):
    return {finding.check for finding in report.findings}


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_has_an_env_that_only_it_catches(check, examine):
    factory, path, message, fix = ONLY_CAUGHT_BY[check]
    options = {"target-space": {"target_space": envs.channels_first}, "hang": {"timeout": 3}}.get(check, {})
    before = set(psutil.Process().children(recursive=True))
    report = examine(factory, **options)
    assert failed(report) == {check}, report
    assert not report.ok
    finding = next(finding for finding in report.findings if finding.path == path)
    assert re.search(message, finding.message)
    assert fix in finding.fix
    assert sorted([check, *report.passed, *report.not_run]) == sorted(CHECKS)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("factory", "check", "path", "message"),
    [
        (envs.Raises, "crash", "", "raised KeyError: 'no such level'"),
        (envs.OldStep, "basics", "step()", "found a tuple of 4"),
        (lambda: None, "basics", "", "found NoneType"),
        (envs.ReusesInfo, "reused-buffer", "info['steps']", "expected 0, found 1"),
        (envs.RemembersEpisodes, "seeding", "obs['cam']", "an env that has run before"),
        (envs.StartFromHash, "hash-seed", "obs['cam']", "PYTHONHASHSEED 0 and 1"),
        (envs.CharsetFromSet, "hash-seed", "obs", "numbers its characters differently"),
        (envs.FreedByCollector, "isolation", "obs['cam']", "garbage collection forced"),
        (envs.OnePerProcess, "isolation", "", "the simulator is in use"),
        (lambda: envs.SwapsActions(envs.vector(envs.NEXT)), "isolation", "obs['cam']", "in sub-env 0"),
        (lambda: SyncVectorEnv([envs.shared_env()] * 2), "shared-env", "", "behind several sub-envs"),
        (lambda: SyncVectorEnv([envs.Walk] * 2, copy=False), "reused-buffer", "obs['pos']", "was changed"),
    ],
)
def test_other_forms_of_each_fault(factory, check, path, message, examine):
    report = examine(factory, checks=[check])
    assert failed(report) - {"final-observation"} == {check}, report
    assert any(finding.path == path and message in finding.message for finding in report.findings), report


def test_every_broken_basic_and_every_leaf_is_reported_once(examine):
    basics = examine(envs.BadBasics, checks=[]).findings
    assert sorted(finding.path for finding in basics) == ["info", "metadata", "reward", "terminated"]
    values = examine(envs.BadValues, checks=[]).findings
    assert sorted(finding.path for finding in values) == [
        f"obs['{key}']" for key in ("bounds", "dtype", "nan", "shape")
    ]


def test_an_unseeded_global_generator_is_both_faults(examine):
    report = examine(envs.DrawsFromRandom, checks=["seeding"])
    assert failed(report) == {"global-generator", "seeding"}


def test_the_global_generator_of_torch_is_seen(examine):
    class UsesTorch(envs.Walk):
        def __init__(self):
            import torch

            super().__init__()
            self.rand = torch.rand

        def start(self):
            return self.rand(2).numpy()

    (finding,) = examine(UsesTorch, checks=[]).findings
    assert finding.check == "global-generator"
    assert "torch" in finding.message


def test_broken_seeding_does_not_hide_a_disturbance(examine):
    report = examine(envs.SharedCameraIgnoringSeed, checks=["seeding", "isolation"])
    assert failed(report) == {"seeding", "isolation"}


def test_an_env_that_never_repeats_cannot_pass_the_comparisons(examine):
    report = examine(envs.ReadsClock)
    assert failed(report) == {"seeding"}
    assert "does not repeat itself" in report.not_run["isolation"]
    assert "no repeatable episode" in report.not_run["hash-seed"]


def test_a_failing_close_does_not_spoil_the_other_checks(examine):
    report = examine(envs.FailsToClose, checks=["seeding", "isolation"])
    (finding,) = report.findings
    assert finding.message == "close() ended the process with exit code 3"
    assert {"seeding", "isolation"} <= set(report.passed)


def test_an_env_that_never_steps_passes_no_check_that_needs_steps(examine):
    report = examine(envs.Raises)
    assert report.passed == ["factory", "shared-env"]


@pytest.mark.parametrize("actual", [envs.NEXT, envs.SAME, envs.DISABLED])
@pytest.mark.parametrize("declared", [envs.NEXT, envs.SAME, envs.DISABLED])
def test_autoreset_modes(actual, declared, examine):
    report = examine(lambda: envs.vector(actual, declared), checks=["autoreset"])
    if actual == declared:
        assert report.ok, report
        assert "autoreset" in report.passed
    else:
        (finding,) = report.findings
        assert finding.check == "autoreset"
        assert actual.name in finding.fix


def test_same_step_is_recognised_without_rewards_or_final_observations(examine):
    report = examine(lambda: envs.DropsFinal(envs.vector(envs.SAME, envs.NEXT)), checks=["autoreset"])
    (finding,) = report.findings
    assert "behaves as same-step: the action" in finding.message


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: envs.DropsFinal(envs.vector(envs.SAME)), "kept no last observation"),
        (lambda: envs.FinalIsNextFirst(envs.vector(envs.SAME)), "first observation of the next episode"),
    ],
)
def test_a_vector_env_that_loses_final_observations(factory, message, examine):
    (finding,) = examine(factory, checks=["autoreset"]).findings
    assert finding.check == "final-observation"
    assert message in finding.message


def test_the_picture_has_the_expected_frame_left_and_the_found_one_right(examine):
    (finding,) = examine(envs.FreedByCollector, checks=["isolation"]).findings
    expected = int(re.search(r"expected (\d+) at", finding.message)[1])
    picture = np.round(imread(finding.image) * 255)
    height, width, _ = picture.shape
    frame_width = height * 8 // 6
    assert width > 2 * frame_width
    assert expected > 0
    assert (picture[:, :frame_width] == expected).all()
    assert (picture[:, -frame_width:] == 0).all()


def test_a_target_that_cannot_be_reached_by_alignment_gets_another_fix(examine):
    target = spaces.Dict(
        cam=spaces.Box(0, 255, (3, 12, 16), np.uint8), pos=spaces.Box(-10, 10, (2,), np.float64)
    )
    findings = examine(envs.Walk, target_space=target, checks=[]).findings
    assert [finding.path for finding in findings] == ["obs['cam']", "obs['pos']"]
    assert "dtype float64, found float32" in findings[1].message
    assert "AlignObservation" not in findings[0].fix


def test_the_suggested_wrappers_remove_the_findings(examine):
    report = examine(lambda: SortKeys(envs.KeysFromSet()), checks=["hash-seed"])
    assert report.ok and "hash-seed" in report.passed
    target = envs.channels_first
    report = examine(lambda: AlignObservation(envs.Walk(), target), target_space=target, checks=[])
    assert report.ok and "target-space" in report.passed
