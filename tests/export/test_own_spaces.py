"""An export holds the user's spaces as data, and serving gets their code from `register_space`."""

import enum
import hashlib
import json
import pickle
import shutil
import subprocess
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence, Text, Tuple

from rl_bridges import Codec, ExportedPolicy, SpaceError, register_space, validate
from rl_bridges.cli.main import main
from rl_bridges.export.folder import Interface, write
from rl_bridges.spaces import registry
from rl_bridges.upgrade.exports import read_export
from tests.export.test_folder import SAVED_AGAIN, VERSION_1, edited, save_again, sign_as_version_1
from tests.export.test_replacing import contents
from tests.spaces.catalogue import SPACES


class Words(Space):
    def __init__(self, words=("no", "yes", "maybe"), **attributes):
        super().__init__()
        vars(self).update(attributes, words=words)

    def contains(self, x):
        return x in self.words


FUNCTIONS = {
    "space": lambda s: Discrete(len(s.words)),
    "encode": lambda s, word: s.words.index(word),
    "decode": lambda s, index: s.words[index],
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_space(Words, **FUNCTIONS)
    return registry._registered


def export(folder, space):
    write(folder, Interface(Codec(space, 3), Codec(Discrete(2))), {"policy.onnx": b"model"})


def through(folder, space):
    export(folder, space)
    return read_export(folder)[0].observations


def test_an_export_holds_no_code_and_serving_names_the_missing_call(tmp_path, registered):
    export(tmp_path, Dict(said=Sequence(Words())))
    assert sorted(contents(tmp_path)) == ["policy.json", "policy.onnx"]
    registered.clear()
    with pytest.raises(SpaceError, match=r"rl_bridges.register_space\(Words, "):
        read_export(tmp_path)
    register_space(Words, **FUNCTIONS)
    codec = read_export(tmp_path)[0].observations
    assert codec.pad({"said": ["maybe", "yes"]})["said"]["values"].tolist() == [2, 1, 0]
    with pytest.raises(SpaceError, match="a value of Words"):
        validate(codec.space, {"said": ("never",)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": lambda s: Discrete(4)}, r"Discrete\(4\) for Discrete\(3\)"),
        ({"space": lambda s: s.size}, "space raised AttributeError"),
        ({"encode": lambda s, word: sorted(s.words).index(word)}, "encode of '.*': expected"),
        ({"decode": lambda s, index: s.words[-index]}, "decode of .*: expected"),
    ],
)
def test_another_registration_is_refused(change, message, tmp_path):
    export(tmp_path, Words())
    register_space(Words, **FUNCTIONS | change)
    with pytest.raises(SpaceError, match=f"(?s){message}.*register_space"):
        read_export(tmp_path)


def test_a_class_is_found_by_its_name_and_no_module_is_imported(tmp_path, registered, monkeypatch):
    def moved_to(module):
        register_space(cls := type("Words", (Space,), {"__module__": module}), **FUNCTIONS)
        return cls

    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    vars(space := moved_to("trap")()).update(words=["a", "b"])
    export(tmp_path, space)
    registered.clear()
    moved = moved_to("__main__")
    assert type(read_export(tmp_path)[0].observations.space) is moved
    moved_to("other")
    with pytest.raises(SpaceError, match=r"\['__main__', 'other'\]"):
        read_export(tmp_path)
    same = moved_to("trap")
    assert type(read_export(tmp_path)[0].observations.space) is same


def test_a_subclass_of_the_registered_class_comes_back_with_its_slots(tmp_path):
    class Slotted(Words):
        __slots__ = ("size",)

    (space := Slotted()).size = 7
    again = through(tmp_path, space).space
    assert (type(again), again.size) == (Slotted, 7)


PLAIN = {
    "numbers": [1, 1.0, -0.0, 0.1, 2**70 + 1, float("inf"), True, None, np.float32(2), np.uint64(2**64 - 1)],
    "containers": ({"z": 1, "a": {(1, 2): b"\xff"}}, OrderedDict(b=1), {3}, frozenset("a"), range(1, 9, 2)),
    "arrays": [np.array([[np.nan, 1]]), np.array(["a", "bc"]), np.zeros((0, 2), bool), np.dtype("u1")],
    "inner": Dict([("z", MultiBinary(2)), ("a", Text(2, charset="ba"))]),
}


@pytest.mark.parametrize("how", SAVED_AGAIN)
def test_attributes_keep_their_values_types_and_order(how, tmp_path):
    export(tmp_path, Words(**PLAIN, nested=Words(("x",))))
    save_again(tmp_path, how)
    again = read_export(tmp_path)[0].observations.space
    assert repr({name: getattr(again, name) for name in PLAIN}) == repr(PLAIN)
    assert again.inner["a"].character_list == ("b", "a") and again.nested.words == ("x",)


def test_every_kind_of_space_can_be_an_attribute(tmp_path):
    again = through(tmp_path, Words(parts=SPACES)).space
    assert {name: type(part) for name, part in again.parts.items()} == {n: type(s) for n, s in SPACES.items()}


def test_attributes_that_the_registration_does_not_need_may_be_anything(tmp_path):
    space = Words(lock=threading.Lock(), hook=print, unknown=Space(), circle=[])
    space.circle.extend([space.circle, space.circle])
    space.itself = space
    space.seed(1)
    before = space.np_random.bit_generator.state
    codec = pickle.loads(pickle.dumps(through(tmp_path, space)))
    assert codec.unpad(codec.pad("yes")) == "yes" and space.np_random.bit_generator.state == before


def forgiving(s, word):
    with suppress(Exception):
        word = s.clean(word)
    return s.words.index(word)


@pytest.mark.parametrize(
    "change",
    [
        {"space": lambda s: Discrete(len(s.clean("abc")))},
        {"encode": lambda s, word: s.words.index(s.clean(word))},
        {"encode": lambda s, word: s.words.index(getattr(s, "clean", str)(word))},
        {"encode": forgiving},
        {"decode": lambda s, index: s.clean(s.words[index])},
        {"decode": lambda s, index: s.words[index] if s.clean is str.lower else "no"},
    ],
)
def test_a_registration_that_needs_more_than_data_is_refused_at_export(change, tmp_path):
    register_space(Words, **FUNCTIONS | change)
    with pytest.raises(SpaceError, match=r"Words cannot be exported.*attribute 'clean'"):
        export(tmp_path, Words(clean=str.lower))
    assert contents(tmp_path) == {}


def test_a_registered_space_may_be_encoded_as_another(tmp_path):
    class Pair(Space):
        pass

    same = dict.fromkeys(("encode", "decode"), lambda s, value: value)
    register_space(Pair, space=lambda s: Tuple([Words(), Box(0, 1, ())]), **same)
    assert through(tmp_path, Pair()).flatten(("yes", 0.5)).tolist() == [0, 1, 0, 0.5]


def test_minigrids_missions_are_served_and_validated(tmp_path):
    minigrid = pytest.importorskip("minigrid.envs")
    obs, _ = (env := minigrid.FetchEnv()).reset(seed=0)
    same = dict.fromkeys(("encode", "decode"), lambda s, value: value)
    text = Text(64, charset="abcdefghijklmnopqrstuvwxyz ,")
    register_space(type(env.observation_space["mission"]), space=lambda s: text, **same)
    codec = through(tmp_path, env.observation_space)
    np.testing.assert_equal(codec.pad(obs), Codec(env.observation_space, 3).pad(obs))
    validate(codec.space, obs)
    with pytest.raises(SpaceError, match="charset"):
        validate(codec.space, obs | {"mission": "?"})


def test_a_trained_network_is_served_with_the_users_own_space(tmp_path):
    tianshou_ext = pytest.importorskip("tianshou_ext", exc_type=ImportError)
    from tianshou.algorithm import PPO
    from tianshou.env import DummyVectorEnv

    from tests.export.support import samples, shaken, tianshou_actions
    from tests.spaces.envs import Sampled

    class Said(Words):
        def sample(self):
            return self.words[self.np_random.integers(len(self.words))]

    spaces = {"observations": Dict(said=Said(hook=print), level=Box(-9, 9, (2,))), "actions": Discrete(5)}
    envs = tianshou_ext.use_spaces(DummyVectorEnv([lambda: Sampled(spaces)]), validate=True)
    tianshou_ext.export_policy(ppo := shaken(tianshou_ext.make_algorithm(PPO, envs)), tmp_path)
    observations = samples(spaces["observations"], 20)
    assert ExportedPolicy(tmp_path).batch(observations) == tianshou_actions(
        ppo.policy, envs.bridge, observations
    )
    assert sorted(contents(tmp_path)) == ["policy.json", "policy.onnx", "scores.onnx"]


@pytest.mark.parametrize(
    "key", [("a", 1), 1.0, 0.5, None, True, b"a", np.int64(3), np.str_("a"), 2**60, enum.StrEnum("S", "a").a]
)
def test_a_key_of_plain_data_comes_back(key, tmp_path):
    export(tmp_path, space := Dict({key: Discrete(3)}))
    save_again(tmp_path, "by JavaScript")
    interface, _ = read_export(tmp_path)
    assert interface.observations.flatten({key: 1}).tolist() == [0, 1, 0]
    assert interface.input_names == Interface(Codec(space), interface.actions).input_names


@pytest.mark.parametrize(
    "key", [enum.Enum("E", "a").a, enum.Enum("E", {"a": "a"}, type=str).a, (frozenset("ab"),), int]
)
def test_any_other_key_is_refused(key, tmp_path):
    with pytest.raises(SpaceError, match=r"The Dict key .* cannot be exported"):
        export(tmp_path, Dict({key: Discrete(3)}))


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_opening_an_old_export_runs_no_pickle(tmp_path):
    folder = shutil.copytree(VERSION_1 / "world", tmp_path / "old")
    (folder / "spaces.pkl").write_bytes(content := pickle.dumps(Touches(tmp_path / "ran")))

    def sign(description):
        description["sha256"]["spaces.pkl"] = hashlib.sha256(content).hexdigest()
        sign_as_version_1(description)

    assert main(["upgrade", str(folder), str(tmp_path / "new")]) == 2  # since it is not the export's own
    edited(sign)(folder)
    with pytest.raises(ValueError, match=f"rl-bridges upgrade {folder} NEW"):
        read_export(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_upgrading_keeps_the_old_folder_needs_no_torch_and_says_what_to_register(tmp_path):
    before = contents(old := shutil.copytree(VERSION_1 / "world", tmp_path / "old"))
    script = """
import sys
from rl_bridges.cli.main import main
assert main(sys.argv[1:]) == 0 and "torch" not in sys.modules
"""
    out = subprocess.check_output([sys.executable, "-c", script, "upgrade", old, tmp_path / "new"], text=True)
    assert "rl_bridges.register_space(Lamp, " in out and contents(old) == before
    assert main(["upgrade", str(tmp_path / "new"), str(tmp_path / "again")]) == 0
    new, again = (json.loads(contents(tmp_path / name)["policy.json"]) for name in ("new", "again"))
    assert again == new


def test_upgrading_refuses_a_zip_file_that_is_not_torchs(tmp_path, capsys):
    archive = shutil.make_archive(tmp_path / "policy", "zip", VERSION_1)
    assert main(["upgrade", archive, str(tmp_path / "new")]) == 2
    assert "is no checkpoint, export" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("missing", "new", "does not exist"),
        ("old/policy.onnx", "new", "is no checkpoint, export"),
        (VERSION_1, "new", "is no checkpoint, export"),
        ("old", "old", "new or empty folder"),
        ("old", "old/new", "new or empty folder outside"),
        ("old", ".", "new or empty folder"),
    ],
)
def test_upgrading_refuses_other_things_and_taken_folders(old, new, message, tmp_path, capsys):
    before = contents(folder := shutil.copytree(VERSION_1 / "dqn", tmp_path / "old"))
    assert main(["upgrade", str(tmp_path / old), str(tmp_path / new)]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [folder] and contents(folder) == before
