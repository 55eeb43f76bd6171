"""The runs of `make_features.py` give the same scores and actions, and go on."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import ray

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy
from rl_bridges.cli.main import main
from tests.dependent.dispatch import KEYWORDS
from tests.rllib_ext.conftest import importable_in_workers  # noqa: F401
from tests.stored import features
from tests.stored.archives import unpack
from tests.stored.opening import RELEASES

pytestmark = [
    pytest.mark.parametrize("release", RELEASES[2:]),
    pytest.mark.parametrize("framework", features.FRAMEWORKS),
]


@pytest.fixture
def run(release, framework, name, tmp_path):
    unpack(Path(__file__).parent / release / "features.tar.xz", tmp_path)
    return tmp_path / f"{framework}_{name}"


def assert_answers(policy, steps, expected):
    found = features.answers(policy, steps)
    assert [one is None for one in found] == [one is None for one in expected]
    for ours, stored in zip(found, expected, strict=True):
        if stored is not None:
            np.testing.assert_allclose(ours, stored, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*features.RUNS, "memory"])
def test_checkpoints_and_exports_give_the_same_scores_and_actions(framework, name, run):
    expected = pickle.loads((run / "expected.pkl").read_bytes())
    for checkpoint, stored in expected.items():
        extension = rllib_ext if framework == "rllib" else tianshou_ext
        assert_answers(extension.load_policy(run / checkpoint), *stored)
    keywords = {"action_mask": KEYWORDS["action_mask"]} if name in ("dependent", "memory") else {}
    assert_answers(ExportedPolicy(run / "policy", **keywords), *expected.get("best", expected["checkpoint"]))


@pytest.mark.parametrize("name", ["game", "dqn"])
def test_the_command_resumes(name, run):
    def progress():
        return json.loads((run / "checkpoint" / "progress.json").read_text())

    ray.shutdown()
    before = progress()
    options = ["--out", str(run), "--resume", "--steps", str(before["steps"] + 1)]
    assert main(["train", features.RUNS[name][0], *options]) == 0
    assert progress()["steps"] > before["steps"] and progress()["history"][:-1] == before["history"]
