import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rl_bridges import roles
from rl_bridges.cli.main import main
from tests.doctor import envs

MODULE = "tests.doctor.envs"


@pytest.fixture
def run(capfd):
    def call(*arguments):
        code = main(arguments)
        return code, *capfd.readouterr()

    return call


def test_the_installed_command_finds_a_module_in_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    command = [Path(sys.executable).with_name("rl-bridges"), "check", "mine:make", "--only", "seeding"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert "passed   seeding" in result.stdout
    assert "running: the same seed again" in result.stderr


def test_findings_exit_with_1_and_json_is_free_of_the_envs_output(run, tmp_path):
    code, out, _ = run(
        "check", f"{envs.__file__}:noisy", "--json", "--only", "seeding", "--images", str(tmp_path)
    )
    report = json.loads(out)
    assert (code, report["ok"]) == (1, False)
    (finding,) = report["findings"]
    assert (finding["check"], finding["path"]) == ("seeding", "obs['cam']")
    assert Path(finding["image"]).parent == tmp_path
    assert "values" in report["passed"] and "autoreset" in report["not_run"]


def test_target_space(run):
    code, out, _ = run(
        "check", f"{MODULE}:Walk", "--target-space", f"{MODULE}:channels_first", "--only", "values"
    )
    assert code == 1
    assert "obs['cam']: expected shape (3, 6, 8), found (6, 8, 3)" in out
    assert "fix: env = rl_bridges.wrappers.AlignObservation(env, target_space)" in out


def test_a_named_factory_that_cannot_be_pickled_is_still_examined(run):
    code, out, _ = run("check", f"{MODULE}:locked", "--json", "--only", "values")
    report = json.loads(out)
    assert (code, [finding["check"] for finding in report["findings"]]) == (1, ["factory"])
    assert "values" in report["passed"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("NoSuchEnv-v0", "NoSuchEnv"),
        ("no_such_module:make", "Cannot import no_such_module"),
        ("no_such_file.py:make", "There is no file"),
        ("my_env.py", "Name the factory too"),
        (f"{MODULE}:missing", "has no attribute 'missing'"),
        (f"{MODULE}:ragged_space", "not a function"),
        ("envpool:NoSuchTask-v0", "NoSuchTask"),
    ],
)
def test_a_target_that_cannot_run_exits_with_2(run, target, message):
    code, out, err = run("check", target, "--json")
    assert code == 2
    assert message in err and "Traceback" not in err
    assert message in json.loads(out)["error"]


def test_show_gives_offsets_and_sizes(run):
    code, out, _ = run("show", "Blackjack-v1")
    assert code == 0
    assert out.splitlines() == [
        "part   offset  size  space",
        "obs         0    45  Tuple",
        "  [0]       0    32  Discrete(32)",
        "  [1]      32    11  Discrete(11)",
        "  [2]      43     2  Discrete(2)",
        "",
        "path  network",
        "0     one-hot",
        "1     one-hot",
        "2     one-hot",
    ]


def test_a_large_space_gives_short_lines(run, tmp_path):
    (tmp_path / "wide.py").write_text(
        """
import gymnasium as gym, numpy as np
class Wide(gym.Env):
    observation_space = gym.spaces.Box(0, np.arange(1, 1001, dtype=np.float32))
    action_space = gym.spaces.MultiDiscrete(np.arange(1, 900))
    def reset(self, *, seed=None, options=None):
        return np.full(1000, -1, np.float32), {}
    def step(self, action):
        raise ValueError(f"{action} is not in {self.action_space}")
"""
    )
    shown = run("show", f"{tmp_path}/wide.py:Wide")[1]
    assert shown.splitlines()[1].endswith("  Box(low 0.0, high 1.0 to 1000.0, (1000,), float32)")
    code, out, _ = run("check", f"{tmp_path}/wide.py:Wide", "--only", "values")
    assert code == 1 and "raised ValueError" in out and len(out) < 3000


def test_show_suggests_roles_that_can_be_pasted(run):
    out = run("show", "envpool:TSP-v1")[1]
    assert ["trajectory", "scaled"] in [line.split() for line in out.splitlines()]
    assert eval(out.split("roles=")[1], vars(roles).copy()) == {
        "rows_of_20": roles.Rows("action_mask", "coordinates"),
        "position": roles.IndexOf("rows_of_20"),
        "trajectory": roles.IndexOf("rows_of_20"),
    }


@pytest.mark.parametrize("bound", ["4", "others=4"])
def test_show_takes_a_bound(run, bound):
    _, out, _ = run("show", f"{MODULE}:ragged_space", "--max-len", bound, "--json")
    places = {part["path"]: (part["offset"], part["size"]) for part in json.loads(out)}
    assert places["['others']"] == (2, 4 + 4 * 3)
    assert {part["dotted_path"]: part["network"] for part in json.loads(out)}[
        "others"
    ] == "a network on each item, then pooling"


def test_show_needs_no_bound(run):
    code, out, err = run("show", f"{MODULE}:ragged_space")
    assert (code, err, out.split()[:2]) == (0, "", ["part", "space"])
    assert "Sequence, any number of items" in out and "a network on each item" in out


def test_show_names_the_parts_that_a_bound_may_have(run):
    code, _, err = run("show", f"{MODULE}:ragged_space", "--max-len", "other=4")
    assert code == 2
    assert "others" in err and "--max-len" in err


def test_show_draws_a_space_that_has_no_flat_layout(run):
    code, out, err = run("show", "minigrid:MiniGrid-Empty-5x5-v0")
    assert code == 0
    assert ["['mission']", "MissionSpace"] in [line.split() for line in out.splitlines()]
    assert "register_space" in err


def test_killing_the_command_ends_a_hung_env(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, time\ndef make():\n    open('writing', 'w').write(str(os.getpid()))\n"
        "    os.rename('writing', 'pid')\n    time.sleep(3600)"
    )
    command = [sys.executable, "-m", "rl_bridges.cli", "check", "stuck:make"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as doctor:
        while doctor.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.05)
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        doctor.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:  # pytest's own time limit fails this if it lives on
            time.sleep(0.05)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
