"""Stored exports, served with the core and onnxruntime. `make test-wheel` runs this without torch."""

import hashlib
import json
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from rl_bridges import Codec, ExportedPolicy, SpaceError, diff, register_space
from rl_bridges.cli.main import main
from rl_bridges.export.folder import Interface, write
from rl_bridges.export.space_json import described, space_from
from rl_bridges.spaces import registry
from rl_bridges.spaces.codec import root_of
from rl_bridges.upgrade.command import upgrade
from rl_bridges.upgrade.exports import read_export
from tests.export.actions import assert_same_actions
from tests.spaces.catalogue import MAX_LEN, SPACES, random_space
from tests.stored.contents import Lamp, decode_lamp, encode_lamp, lamp_space

STORED = sorted(Path(__file__).parents[1].glob("stored/*/exports"))
VERSION_1 = STORED[0]


def expected_of(name, exports=VERSION_1):
    return pickle.loads((exports / "expected.pkl").read_bytes())[name]


@pytest.fixture(params=["as stored", "upgraded"])
def folder(request, tmp_path):
    if request.param == "upgraded":
        upgrade(VERSION_1 / "dqn", tmp_path / "policy")
        return tmp_path / "policy"
    return shutil.copytree(VERSION_1 / "dqn", tmp_path / "policy")


@pytest.mark.parametrize(
    "path", [one for exports in STORED for one in exports.glob("*/")], ids=lambda p: p.name
)
@pytest.mark.parametrize("upgrades", [False, True])
def test_a_stored_export_acts_as_the_policy_that_was_trained(path, upgrades, tmp_path, monkeypatch):
    observations, infos, actions = expected_of(path.name, path.parent)
    monkeypatch.setattr(registry, "_registered", {})
    register_space(Lamp, space=lamp_space, encode=encode_lamp, decode=decode_lamp)
    if upgrades:
        assert main(["upgrade", str(path), str(tmp_path)]) == 0
        scores = ["scores.onnx"] * (path.parent != VERSION_1)
        path = tmp_path
        assert sorted(file.name for file in path.iterdir()) == ["policy.json", "policy.onnx", *scores]
        assert json.loads((path / "policy.json").read_text())["version"] == 2
    elif (path / "spaces.pkl").exists():
        with pytest.raises(ValueError, match="rl-bridges upgrade"):
            ExportedPolicy(path)
        return
    policy = ExportedPolicy(path)
    for one in (pickle.loads(pickle.dumps(policy)), policy):
        assert_same_actions(one.batch(observations, infos), actions)
    policy.reset()
    assert_same_actions(policy.batch(observations * 40, infos and infos * 40), actions * 40)
    policy.reset()
    assert_same_actions([policy(observations[-1], infos and infos[-1])], actions[-1:])
    assert policy.batch([]) == []


def test_serving_loads_no_framework():
    script = f"""
import sys, rl_bridges
rl_bridges.ExportedPolicy({str(VERSION_1 / "lstm")!r})
print(sorted({{"torch", "ray", "tianshou", "onnx"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_description_alone_tells_how_to_feed_the_model():
    """As a program in another language would. What unused slots hold does not matter."""
    description = json.loads((VERSION_1 / "dqn" / "policy.json").read_text())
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
    session = onnxruntime.InferenceSession(str(VERSION_1 / "dqn" / "policy.onnx"))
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
        (
            lambda folder: shutil.copy(VERSION_1 / "lstm" / "policy.onnx", folder),
            ValueError,
            "is not the file",
        ),
        (cut("policy.json"), ValueError, "not JSON"),
        (lambda folder: (folder / "policy.json").write_text("[]"), ValueError, "format and version"),
        (edited(lambda one: one.pop("inputs")), ValueError, "has been changed"),
        (edited(lambda one: one["observation"]["max_len"].update(things=9)), ValueError, "has been changed"),
        (edited(lambda one: one.update(validate=int(one["validate"]))), ValueError, "has been changed"),
        (edited(lambda one: one.update(version=3 - one["version"])), ValueError, "has been changed"),
        (edited(lambda one: one.update(version=3)), ValueError, "version 3, from a newer rl-bridges"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(damage, error, message, folder):
    damage(folder)
    with pytest.raises(error, match=message):
        ExportedPolicy(folder)


def as_javascript(text):
    """It has only floats, and prints the whole ones without a point or a sign on zero."""
    number = float(text)
    return int(Decimal(repr(number))) if number.is_integer() and abs(number) < 1e21 else number


SAVED_AGAIN = {
    "by JavaScript": lambda text: json.dumps(
        json.loads(text, parse_int=as_javascript, parse_float=as_javascript), separators=",:"
    ).encode(),
    "with floats alone": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "sorted and escaped": lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda text: text.encode("utf-16"),
}


def save_again(folder, how):
    (file := folder / "policy.json").write_bytes(SAVED_AGAIN[how](file.read_text("utf-8")))


@pytest.mark.parametrize("how", SAVED_AGAIN)
@pytest.mark.parametrize("name", ["dqn", "lstm", "tianshou_ppo"])
def test_a_description_that_another_tool_saved_again_acts_the_same(name, how, tmp_path):
    observations, infos, actions = expected_of(name)
    save_again(old := shutil.copytree(VERSION_1 / name, tmp_path / "old"), how)
    upgrade(old, new := tmp_path / "new")
    save_again(new, how)
    for one in (old, new):
        assert_same_actions(ExportedPolicy(one).batch(observations, infos), actions)


ODD_NUMBERS = Dict(
    {
        "é/": Text(3, charset='é"😀'),
        "mirrored": Box(-np.float32([0, 2, np.inf]), np.float32([0, 2, np.inf])),
        "widest": Box(np.finfo(np.float32).min, 1e20, (2,)),
        "whole": Box(np.iinfo(np.int64).min, np.iinfo(np.int64).max, (2,), np.int64),
        "shares": Box(0, 1, (2,)),
        "unit": Box(0, 1, (2,)),
    }
)


def as_version_1(description):
    """Release 0.2 wrote large integers as numbers, and the bounds of a Simplex as integers."""
    fields = {field["key"]: field["space"] for field in description["observation"]["space"]["fields"]}
    fields["whole"].update(low=-(2**63), high=2**63 - 1)
    fields["shares"].update(low=0, high=1)
    sign_as_version_1(description)


def sign_as_version_1(description):
    del description["checksum"]
    description["version"] = 1
    description["checksum"] = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


@pytest.mark.parametrize("how", SAVED_AGAIN)
@pytest.mark.parametrize("version", [1, 2])
def test_odd_numbers_survive_another_tool_and_a_changed_one_does_not(version, how, tmp_path):
    checks = {"obs.unit": "flags" if version == 1 else {"within": [0.5, 1.0, None]}}
    write(
        tmp_path, Interface(Codec(ODD_NUMBERS), Codec(Discrete(2)), checks=checks), {"policy.onnx": b"model"}
    )
    if version == 1:
        edited(as_version_1)(tmp_path)
    changed = shutil.copytree(tmp_path, tmp_path / "changed")
    save_again(tmp_path, how)
    interface, _ = read_export(tmp_path)
    assert [one for one in diff(ODD_NUMBERS, interface.observations.space) if one.what != "key order"] == []
    assert interface.checks == checks
    edited(lambda one: one["observation"]["space"]["fields"][2]["space"].update(high=1.0000001))(changed)
    with pytest.raises(ValueError, match="has been changed"):
        read_export(changed)


def test_an_untouched_version_1_opens_however_its_zeros_are_signed(tmp_path):
    space = Box(np.float32([-0.0, 0.0]), 1)
    write(tmp_path, Interface(Codec(space), Codec(Discrete(2))), {"policy.onnx": b"model"})
    edited(sign_as_version_1)(tmp_path)
    assert read_export(tmp_path)[0].observations.space == space


def test_bad_input_is_refused_and_the_episode_goes_on():
    observations, infos, _ = expected_of("lstm")
    obs, info = next((one, own) for one, own in zip(observations, infos, strict=True) if one["things"])
    policy, twin = ExportedPolicy(VERSION_1 / "lstm"), ExportedPolicy(VERSION_1 / "lstm")
    assert policy(obs, info) == twin(obs, info)
    for arguments, message in [
        ((obs | {"things": obs["things"] * 5}, info), "max_len is 4"),
        ((obs | {"level": np.nan}, info), "obs.level: expected a finite float32 number, found nan"),
        ((obs,), "info.legal_action_mask"),
        ((obs, {"legal_action_mask": np.array(info["legal_action_mask"]) + 2}), "zeros and ones"),
    ]:
        with pytest.raises(SpaceError, match=message):
            policy(*arguments)
    with pytest.raises(ValueError, match="one for each of 2"):
        policy.batch([obs, obs], [info])
    np.testing.assert_equal(policy._state, twin._state)
