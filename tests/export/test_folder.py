"""Stored exports, served with the core and onnxruntime. `make test-wheel` runs this without torch."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from rl_bridges import Codec, ExportedPolicy, SpaceError, diff
from rl_bridges.export.space_json import described, space_from
from rl_bridges.spaces.codec import root_of
from tests.export.actions import assert_same_actions
from tests.spaces.catalogue import MAX_LEN, SPACES, random_space

STORED = sorted(Path(__file__).parents[1].glob("stored/*/exports"))
NEWEST = STORED[-1]


def expected_of(name, exports=NEWEST):
    return pickle.loads((exports / "expected.pkl").read_bytes())[name]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(NEWEST / "dqn", tmp_path / "policy")


@pytest.mark.parametrize(
    "path", [one for exports in STORED for one in exports.glob("*/")], ids=lambda p: p.name
)
def test_a_stored_export_acts_as_the_policy_that_was_trained(path):
    observations, infos, actions = expected_of(path.name, path.parent)
    policy = ExportedPolicy(path)
    for one in (pickle.loads(pickle.dumps(policy)), policy):
        assert_same_actions(one.batch(observations, infos), actions)
    policy.reset()
    assert_same_actions(policy.batch(observations * 40, infos and infos * 40), actions * 40)
    policy.reset()
    assert_same_actions([policy(observations[-1], infos and infos[-1])], actions[-1:])
    assert policy.batch([]) == []
    assert (path / "spaces.pkl").exists() == (path.name == "world")


def test_serving_loads_no_framework():
    script = f"""
import sys, rl_bridges
rl_bridges.ExportedPolicy({str(NEWEST / "lstm")!r})
print(sorted({{"torch", "ray", "tianshou", "onnx"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_description_alone_tells_how_to_feed_the_model():
    """As a program in another language would. What unused slots hold does not matter."""
    description = json.loads((NEWEST / "dqn" / "policy.json").read_text())
    observations, _, actions = expected_of("dqn")
    feed = {
        one["name"]: np.full([len(observations), *one["shape"][1:]], 77, one["dtype"])
        for one in description["inputs"]
    }
    for row, obs in enumerate(observations):
        feed["obs.level"][row], feed["obs.action_mask"][row] = obs["level"], obs["action_mask"]
        feed["obs.things.mask"][row] = np.arange(description["observation"]["max_len"]["things"]) < len(
            obs["things"]
        )
        for slot, thing in enumerate(obs["things"]):
            feed["obs.things.values"][row, slot] = thing
    session = onnxruntime.InferenceSession(str(NEWEST / "dqn" / "policy.onnx"))
    assert session.run([one["name"] for one in description["outputs"]], feed)[0].tolist() == actions


@pytest.mark.parametrize(
    "space", [*SPACES.values(), *(random_space(np.random.default_rng(i)) for i in range(20))]
)
def test_a_space_comes_back_from_json(space):
    text = json.dumps(described(root_of(Codec(space, MAX_LEN))), allow_nan=False)
    assert [one for one in diff(space, space_from(json.loads(text))) if one.what != "key order"] == []


def edited(change):
    def edit(folder):
        description = json.loads((folder / "policy.json").read_text())
        change(description)
        (folder / "policy.json").write_text(json.dumps(description))

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:200])


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda folder: (folder / "policy.json").unlink(), FileNotFoundError, "has no policy.json"),
        (lambda folder: (folder / "policy.onnx").unlink(), ValueError, "policy.onnx is missing"),
        (cut("policy.onnx"), ValueError, "policy.onnx is not the file"),
        (lambda folder: shutil.copy(NEWEST / "lstm" / "policy.onnx", folder), ValueError, "is not the file"),
        (cut("policy.json"), ValueError, "not JSON"),
        (lambda folder: (folder / "policy.json").write_text("[]"), ValueError, "format and version"),
        (edited(lambda one: one.pop("inputs")), ValueError, "has been changed"),
        (edited(lambda one: one["observation"]["max_len"].update(things=9)), ValueError, "has been changed"),
        (edited(lambda one: one.update(version=2)), ValueError, "version 2, from a newer rl-bridges"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(damage, error, message, folder):
    damage(folder)
    with pytest.raises(error, match=message):
        ExportedPolicy(folder)


def test_other_line_endings_are_no_damage(folder):
    text = (folder / "policy.json").read_text()
    (folder / "policy.json").write_text(text, "utf-8-sig", newline="\r\n")
    observations, _, actions = expected_of("dqn")
    assert ExportedPolicy(folder).batch(observations) == actions


def test_bad_input_is_refused_and_the_episode_goes_on():
    observations, infos, _ = expected_of("lstm")
    obs, info = next((one, own) for one, own in zip(observations, infos, strict=True) if one["things"])
    policy, twin = ExportedPolicy(NEWEST / "lstm"), ExportedPolicy(NEWEST / "lstm")
    assert policy(obs, info) == twin(obs, info)
    for arguments, message in [
        ((obs | {"things": obs["things"] * 5}, info), "max_len is 4"),
        ((obs | {"level": np.nan}, info), "obs.level: expected numbers, found nan"),
        ((obs,), "info.legal_action_mask"),
        ((obs, {"legal_action_mask": np.array(info["legal_action_mask"]) + 2}), "zeros and ones"),
    ]:
        with pytest.raises(SpaceError, match=message):
            policy(*arguments)
    with pytest.raises(ValueError, match="one for each of 2"):
        policy.batch([obs, obs], [info])
    np.testing.assert_equal(policy._state, twin._state)
