"""Tests the upgrade command, the errors that name it, and what new files name."""

import contextlib
import io
import os
import pickle
import pickletools
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.algorithm import DQN, PPO, SAC

import rllib_ext
import tianshou_ext
from rl_bridges import SpaceError
from rl_bridges.cli.main import main
from rl_bridges.spaces.formats import OldFormatError
from rl_bridges.upgrade import load_state
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built
from tests.stored import choosing, networks, runs
from tests.stored.contents import flat_yard
from tests.stored.opening import torch_load, upgraded
from tests.stored.test_choosing import update

STORED, ROOT = Path(__file__).parent, Path(__file__).parents[2]
FILES = sorted(
    path
    for release in ("0.1.0", "0.2.0")
    for folder in ("", "runs", "networks", "choosing", "masks")
    for path in (STORED / release / folder).glob("*.p*")
)
CHECKPOINTS = [STORED / "0.1.0/checkpoint", STORED / "0.1.0/runs/pool", STORED / "0.2.0/choosing/lstm"]
STEP = "rl-bridges upgrade OLD NEW"


def names_in(data):
    """Yields the classes and functions of ours that a pickle names, also in the pickles within it."""
    if zipfile.is_zipfile(file := io.BytesIO(data)):
        data = next(
            archive.read(name)
            for archive in [zipfile.ZipFile(file)]
            for name in archive.namelist()
            if name.endswith("data.pkl")
        )
    memo, pushed = {}, [None, None]
    for operation, argument, _ in pickletools.genops(data):
        if operation.name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = pushed[-1]
        elif operation.name != "FRAME":
            named = {"GLOBAL": str(argument).split(), "STACK_GLOBAL": pushed[-2:]}.get(operation.name)
            if named and re.match(r"rl_bridges|rllib_ext|tianshou_ext", named[0]):
                yield tuple(named)
            if (
                isinstance(argument, bytes)
                and argument[:2] in (b"\x80\x04", b"\x80\x05")
                and argument[-1:] == b"."
            ):
                yield from names_in(argument)
            pushed = [pushed[-1], memo[argument] if operation.name.endswith("BINGET") else argument]


def documented_names():
    found = set()
    for module, text in re.findall(
        r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S
    ):
        found |= {(module, name) for name in re.findall(r"^\| `(\w+)", text, re.M)}
    for module, text in re.findall(
        r"^\| `([\w.]+)` \| (.*) \|$", (ROOT / "docs/formats.md").read_text(), re.M
    ):
        found |= {(module, name) for name in re.findall(r"`(\w+)`", text)}
    return found


def assert_only_documented_names(*pickles):
    names = {name for data in pickles for name in names_in(data)}
    assert names and names - documented_names() == set()


def contents_of(path):
    return {
        file: file.read_bytes()
        for file in ([path] if path.is_file() else path.rglob("*.*"))
        if file.is_file()
    }


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_the_scan_finds_the_private_names_of_an_old_file():
    names = set(names_in((STORED / "0.2.0/net.pt").read_bytes()))
    assert {
        ("rl_bridges.nn.containers", "Fields"),
        ("rl_bridges.spaces.codec", "Codec"),
    } <= names


@pytest.mark.parametrize("path", FILES + CHECKPOINTS, ids=lambda path: str(path.relative_to(STORED)))
def test_upgrading_leaves_the_old_file_alone_and_names_nothing_private(path, tmp_path):
    before = contents_of(path)
    new = tmp_path / "new"
    assert main(["upgrade", str(path), str(new)]) == 0
    assert contents_of(path) == before
    pickles = [data for file, data in contents_of(new).items() if file == new or file.suffix == ".pkl"]
    assert {name for data in pickles for name in names_in(data)} <= documented_names()


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(STORED)))
def test_another_loader_opens_an_old_file_or_names_the_step(path):
    try:
        found = (
            torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())
        )
    except OldFormatError as error:
        assert STEP in str(error)
    else:
        again = torch_load(path) if path.suffix == ".pt" else pickle.loads(upgraded(path).read_bytes())
        assert type(found) is type(again)


@pytest.mark.parametrize("path", CHECKPOINTS[::2], ids=["0.1.0", "0.2.0"])
def test_from_checkpoint_names_the_step(path):
    with pytest.raises(OldFormatError, match=STEP):
        Algorithm.from_checkpoint(str(path))


def test_load_state_dict_names_the_step_and_loads_nothing():
    _, state, bridge = torch_load(STORED / "0.2.0/choosing/tianshou_ppo.pt")
    algorithm = choosing.tianshou_algorithm(PPO, choosing.tianshou_envs(PPO, like=bridge))
    before = saved(algorithm.state_dict())
    with pytest.raises(OldFormatError, match=r"rl_bridges\.upgrade\.load_state"):
        algorithm.load_state_dict(dict(state))
    assert saved(algorithm.state_dict()) == before
    with pytest.raises(OldFormatError, match="load_state"):
        networks.encoder("lists").load_state_dict(
            torch_load(STORED / "0.2.0/networks/networks.pt")["states"]["lists"][0]
        )
    with pytest.raises(TypeError, match="a module or an algorithm"):
        load_state(state, algorithm)


@pytest.mark.usefixtures("local_ray")
def test_a_script_with_the_new_default_is_told_the_keyword_and_restores_nothing():
    with built(runs.dqn()) as algorithm:
        before = algorithm.env_runner.get_state()["env_to_module_connector"]["NormalizeObservations"][
            "agents"
        ]
        with pytest.raises(SpaceError, match="encoder='set'"):
            algorithm.restore_from_path(str(STORED / "0.2.0/runs/dqn"))
        after = algorithm.env_runner.get_state()["env_to_module_connector"]["NormalizeObservations"]["agents"]
        np.testing.assert_equal(after, before)
        assert algorithm.train()["training_iteration"] == 1


def test_the_command_refuses_bad_paths_and_writes_nothing(tmp_path, capsys):
    (cut := tmp_path / "cut.pkl").write_bytes((STORED / "0.2.0/buffer.pkl").read_bytes()[:900])
    (taken := tmp_path / "taken").write_text("mine")
    for old, new, message in [
        (cut, tmp_path / "new", "cut short"),
        (STORED / "0.2.0/buffer.h5", tmp_path / "new", "is no checkpoint"),
        (tmp_path / "absent", tmp_path / "new", "does not exist"),
        (STORED / "0.2.0/codec.pkl", taken, "expected a new file"),
    ]:
        assert main(["upgrade", str(old), str(new)]) == 2
        assert message in capsys.readouterr().err
    assert (sorted(path.name for path in tmp_path.iterdir()), taken.read_text()) == (
        ["cut.pkl", "taken"],
        "mine",
    )


def test_the_command_keeps_the_name_of_a_class_that_it_cannot_import(tmp_path):
    script = """
import pickle, sys
class Notes(dict):
    pass
if sys.argv[1] == "write":
    notes = Notes(step=3)
    notes.more = [Notes]
    pickle.dump(notes, open("old.pkl", "wb"))
else:
    notes = pickle.load(open("new.pkl", "rb"))
    assert (type(notes), notes, notes.more) == (Notes, {"step": 3}, [Notes])
"""
    subprocess.run([sys.executable, "-c", script, "write"], cwd=tmp_path, check=True)
    with contextlib.chdir(tmp_path):
        assert main(["upgrade", "old.pkl", "new.pkl"]) == 0
    subprocess.run([sys.executable, "-c", script, "read"], cwd=tmp_path, check=True, env=os.environ)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    "make", [runs.pool_frames, *(lambda name=name: choosing.rllib_config(name) for name in choosing.RLLIB)]
)
def test_a_new_checkpoint_names_nothing_private(make, tmp_path):
    with built(config := make()) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(tmp_path))
    files = [path.read_bytes() for path in tmp_path.rglob("*.pkl")]
    assert_only_documented_names(
        cloudpickle.dumps(config), pickle.dumps(rllib_ext.get_codec(tmp_path)), *files
    )


@pytest.mark.parametrize("cls", [PPO, DQN, SAC])
def test_new_tianshou_files_name_nothing_private(cls):
    if cls is SAC:
        envs = tianshou_ext.use_spaces(
            tianshou_ext.EnvPoolVectorEnv.make("Pendulum-v1", 2, seed=0), normalize=True
        )
    else:
        envs = choosing.tianshou_envs(cls)
    update(algorithm := choosing.tianshou_algorithm(cls, envs), envs)
    (collector := tianshou_ext.BatchedCollector(algorithm, envs)).collect(n_step=4, reset_before_collect=True)
    net = tianshou_ext.SpaceNet(envs.codec, "attention")
    files = (
        saved((algorithm, algorithm.state_dict(), envs.bridge, net)),
        cloudpickle.dumps((collector, flat_yard())),
    )
    assert_only_documented_names(*files)
    twin, *_ = torch.load(io.BytesIO(files[0]), weights_only=False)
    assert saved(twin.policy.state_dict()) == saved(algorithm.policy.state_dict())
    update(twin, envs)
    assert pickle.loads(files[1])[0].collect(n_step=4).n_collected_steps == 4
