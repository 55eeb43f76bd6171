"""`rl-bridges train` learns a task whose best return is known, and leaves a whole folder behind."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import ray
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, evaluate, play_match
from rl_bridges.cli.main import main
from rl_bridges.training.folder import RunFolder
from tests.training import envs

ENVS = envs.__file__
CUE = [f"{ENVS}:Cue", "--spaces", f"{ENVS}:SPACES"]
QUICK = ["batch_size=256", "learning_rate=0.01", "num_envs=16", "hidden_sizes=[16]"]
FRAMEWORKS = ["tianshou", "rllib"]


@pytest.fixture(autouse=True)
def without_a_ray():
    ray.shutdown()


def arguments_for(folder, *arguments, settings=QUICK):
    return ["train", *map(str, arguments), "--out", str(folder), *(f"--set={one}" for one in settings)]


def train(*arguments, **keywords):
    return main(arguments_for(*arguments, **keywords))


def progress_of(folder, name="checkpoint"):
    return json.loads((folder / name / "progress.json").read_text())


def scalars(folder, name):
    return [(one.step, one.value) for one in EventAccumulator(str(folder / "logs")).Reload().Scalars(name)]


def reported(printed):
    return [float(re.search(rf"  {name}  (\S+) \(", printed)[1]) for name in ("greedy", "random")]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_learns_goes_on_and_leaves_all_its_files(framework, algorithm, tmp_path, capsys):
    own = ["minibatch_size=64", "gamma=0.5"] + ["warmup_steps=128"] * (algorithm != "ppo")
    options = "--framework", framework, "--algorithm", algorithm
    assert train(tmp_path, *CUE, *options, "--steps", 4000, settings=QUICK + own) == 0
    printed, first = capsys.readouterr().out, progress_of(tmp_path)
    assert re.search(r"obs +standardised\n +action +Discrete\(3\)\n +mask +env.allowed\n", printed)
    assert reported(printed) == [2, pytest.approx(1, abs=0.25)]
    assert evaluate(ExportedPolicy(tmp_path / "policy"), envs.Cue).mean == 2
    extension = rllib_ext if framework == "rllib" else tianshou_ext
    assert evaluate(extension.load_policy(tmp_path / "best"), envs.Cue).mean == 2
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert 4000 <= first["steps"] < 4400 and scalars(tmp_path, "evaluation/greedy")[-1] == (first["steps"], 2)
    assert json.loads((tmp_path / "settings.json").read_text())["gamma"] == 0.5

    # One more iteration could not learn it anew.
    assert train(tmp_path, CUE[0], "--resume", "--steps", first["steps"] + 1, settings=()) == 0
    second = progress_of(tmp_path)
    assert 0 < second["steps"] - first["steps"] < 400 and second["history"][:-1] == first["history"]
    assert second["history"][-1]["mean"] == 2 and second["seconds"] > first["seconds"]
    losses = [
        name for name in EventAccumulator(str(tmp_path / "logs")).Reload().Tags()["scalars"] if "loss" in name
    ]
    assert scalars(tmp_path, losses[0])[-1][0] == second["steps"]  # it needed no new warm-up
    if algorithm != "ppo" and framework == "tianshou":
        trainer = tianshou_ext.make_trainer(
            envs.Cue, algorithm, steps=1, spaces=envs.SPACES, hidden_sizes=[16]
        )
        assert (
            len(tianshou_ext.load_checkpoint(trainer.algorithm, tmp_path / "checkpoint")) == second["steps"]
        )


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_box_is_learnt(framework, algorithm, tmp_path, capsys):
    own = ["minibatch_size=64", "hidden_sizes=[32]"] + ["warmup_steps=128", "steps_per_update=4"] * (
        algorithm == "sac"
    )
    options = (
        "--framework",
        framework,
        "--algorithm",
        algorithm,
        "--steps",
        6000 if algorithm == "ppo" else 2000,
    )
    assert train(tmp_path, f"{ENVS}:Aim", *options, settings=QUICK + own) == 0
    greedy, random = reported(capsys.readouterr().out)
    assert greedy > -1.6 and random == pytest.approx(-5.4, abs=1.2)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_game_is_played_against_random_opponents(framework, tmp_path, capsys):
    assert train(tmp_path, "TicTacToe-v1", "--framework", framework, "--steps", 30_000, settings=()) == 0
    greedy, random = reported(printed := capsys.readouterr().out)
    assert "against random opponents" in printed and greedy > 0.5 and abs(random) < 0.15
    assert play_match("TicTacToe-v1", [ExportedPolicy(tmp_path / "policy"), "random"]).score > 0.7


@pytest.mark.parametrize(
    ("target", "framework", "policies", "has_opponents"),
    [
        ("mpe2:simple_spread_v4.parallel_env", "tianshou", [""], False),
        ("mpe2:simple_adversary_v3.parallel_env", "rllib", ["adversary", "agent"], None),
        ("mpe2:simple_speaker_listener_v4.env", "tianshou", ["listener", "speaker"], False),
        ("MiniGrid-Empty-5x5-v0", "tianshou", [""], False),
        (f"{ENVS}:vector_of_cues", "rllib", [""], False),
    ],
    ids=["a team", "two sides", "a team of two kinds", "strings", "a vector env"],
)
def test_other_targets(target, framework, policies, has_opponents, tmp_path, capsys):
    settings = ["num_envs=4", "batch_size=64", "hidden_sizes=[8]", "eval_episodes=2"]
    assert train(tmp_path, target, "--framework", framework, "--steps", 64, settings=settings) == 0
    assert has_opponents in (None, "against random opponents" in capsys.readouterr().out)
    assert all(ExportedPolicy(tmp_path / "policy" / name) for name in policies)


def test_a_seed_repeats_a_run_and_the_best_policy_is_kept(tmp_path):
    def weights(name, seed):
        assert train(tmp_path / name, f"{ENVS}:Aim", "--steps", 3000, "--seed", seed) == 0
        networks = tianshou_ext.load_policy(tmp_path / name / "checkpoint").networks
        return torch.cat([one.flatten() for one in networks.parameters()])

    assert torch.equal(first := weights("a", 1), weights("b", 1)) and not torch.equal(first, weights("c", 2))
    best = progress_of(tmp_path / "a", "best")["steps"]
    before = evaluate(ExportedPolicy(tmp_path / "a/policy"), envs.Aim).mean
    assert (
        train(tmp_path / "a", f"{ENVS}:Aim", "--resume", "--steps", 3300, settings=["learning_rate=30"]) == 0
    )
    assert progress_of(tmp_path / "a")["history"][-1]["mean"] < before - 1
    assert progress_of(tmp_path / "a", "best")["steps"] == best
    assert evaluate(ExportedPolicy(tmp_path / "a/policy"), envs.Aim).mean == before


def started(folder, *arguments, env=None, **keywords):
    command = [sys.executable, "-m", "rl_bridges.cli", *arguments_for(folder, *arguments, **keywords)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder.parent, env=env, start_new_session=True, **pipes)


def wait_for_a_checkpoint(process, folder):
    while not (folder / "curve.png").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("framework", "number"),
    [("tianshou", signal.SIGINT), ("rllib", signal.SIGINT), ("tianshou", signal.SIGKILL)],
)
def test_ctrl_c_saves_first_and_a_kill_loses_one_interval(framework, number, tmp_path, capsys):
    folder = tmp_path / "run"
    with started(folder, *CUE, "--framework", framework, settings=[*QUICK, "interval=0.5"]) as process:
        try:
            wait_for_a_checkpoint(process, folder)
            assert train(folder, CUE[0], "--resume") == 2
            assert "Another process is training" in capsys.readouterr().err
        finally:
            os.killpg(process.pid, number)  # as a terminal does
        printed = process.communicate(timeout=120)[0]
    saved = RunFolder(folder).progress_in(folder / "checkpoint")["steps"]
    if number == signal.SIGINT:
        assert process.returncode == 130 and f"Saved at step {saved:,}. To go on:" in printed
        assert scalars(folder, "training/learning_rate")[-1][0] == saved and ExportedPolicy(folder / "policy")
    assert train(folder, CUE[0], "--resume", "--steps", saved + 600, settings=()) == 0
    steps = [step for step, _ in scalars(folder, "training/learning_rate")]
    assert steps == sorted(set(steps)) and 0 <= steps[-1] - saved - 600 < 400


def test_a_save_that_is_cut_short_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    folder, states = RunFolder(tmp_path / "run"), []
    folder.path.mkdir()

    def save(steps):
        with folder.replacing(folder.checkpoint, {"steps": steps}) as draft:
            (draft / "weights").write_text(str(steps))

    def copying_first(function):
        def call(*arguments, **keywords):
            states.append(shutil.copytree(folder.path, tmp_path / str(len(states))))
            return function(*arguments, **keywords)

        return call

    save(1)
    with monkeypatch.context() as patch:
        for name in "rename", "fsync", "unlink", "rmdir":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(2)
    found = [RunFolder(one).progress_in(one / "checkpoint")["steps"] for one in states]
    assert found == sorted(found) and set(found) == {1, 2} and len(found) > 5
    assert [int((one / "checkpoint/weights").read_text()) for one in states] == found
    assert all([path.name for path in one.iterdir()] == ["checkpoint"] for one in states)


@pytest.mark.usefixtures("importable_in_workers")
def test_remote_runners_on_a_running_cluster(tmp_path):
    context = ray.init("local", num_cpus=2, include_dashboard=False)
    try:
        options = "--framework", "rllib", "--address", context.address_info["address"], "--steps", 4000
        with started(
            tmp_path / "run", *CUE, *options, "--runners", 2, settings=[*QUICK, "minibatch_size=64"]
        ) as process:
            printed = process.communicate(timeout=250)[0]
        assert process.returncode == 0 and reported(printed)[0] == 2, printed
        assert len(ray._private.state.actors()) >= 2 and ray.get(ray.put(1)) == 1
    finally:
        ray.shutdown()


HOME_OF_AN_ENV = """
import os, pathlib, gymnasium, psutil, ray

def make():
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():  # its parent is Ray's own process
        own = psutil.Process().parent().environ()
        assert pathlib.Path(own["HOME"], "ray_bootstrap_config.yaml").exists()
        assert own["RAY_USAGE_STATS_ENABLED"] == "0" and ray.util.get_node_ip_address() == "127.0.0.1"
        assert os.environ["HOME"] == os.environ["REAL_HOME"] != own["HOME"]
        pathlib.Path(__file__).with_name("seen").touch()
    return gymnasium.make("CartPole-v1")
"""


def test_the_commands_own_ray_has_no_reason_to_call_out_and_leaves_the_home_folder_alone(tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "own.py").write_text(HOME_OF_AN_ENV)
    env = {name: value for name, value in os.environ.items() if "RAY_" not in name or "REPORT_URL" in name}
    env |= {"HOME": str(home), "REAL_HOME": str(home)}
    options = "--framework", "rllib", "--runners", 1, "--steps", 1
    with started(tmp_path / "run", "own.py:make", *options, env=env) as process:
        printed = process.communicate(timeout=250)[0]
    assert process.returncode == 0 and (tmp_path / "seen").exists(), printed[-2000:]
    assert not [one for one in home.rglob("*ray*") if one.is_file() or any(one.iterdir())]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Nowhere-v0"], "Nowhere"),
        (["CartPole-v1", "--framework", "sb3"], "--framework: expected one of"),
        (["CartPole-v1", "--algorithm", "a3c"], "algorithm: expected one of"),
        (["Pendulum-v1", "--algorithm", "dqn"], "DQN cannot choose"),
        (["CartPole-v1", "--set", "gama=0.9"], "Did you mean gamma?"),
        (["CartPole-v1", "--set", "tau=0.1"], "no setting 'tau'"),
        (["CartPole-v1", "--set", "gamma=2"], "gamma: expected a number from 0 to 1, found 2"),
        (["CartPole-v1", "--set", "batch_size=100"], "multiple of num_envs"),
        (["CartPole-v1", "--set", "minibatch_size=4096"], "must not exceed batch_size"),
        (["CartPole-v1", "--steps", "0.5"], "steps: expected a whole number"),
        (["CartPole-v1", "--minutes", "-1"], "minutes: expected a number above 0"),
        (["CartPole-v1", "--runners", "2"], "Pass --framework rllib"),
        (["CartPole-v1", "--framework", "rllib", "--runners", "3"], "multiple of the runners"),
        (["CartPole-v1", "--device", "gpu"], "expected cpu or cuda"),
        (["CartPole-v1", "--resume"], "holds no run to resume"),
        (["CartPole-v1", "--spaces", f"{ENVS}:SPACES"], "no method 'allowed'"),
    ],
)
def test_a_bad_command_is_named_and_leaves_nothing(arguments, message, tmp_path, capsys):
    assert train(tmp_path / "run", *arguments, settings=()) == 2
    assert message in (error := capsys.readouterr().err) and "Traceback" not in error
    assert not list(tmp_path.iterdir())


def test_a_fault_of_the_envs_own_keeps_its_traceback(tmp_path, capsys):
    assert train(tmp_path / "run", f"{ENVS}:broken") == 2
    assert re.search(r'envs.py", line \d+, in broken', capsys.readouterr().err)


def test_no_run_is_overwritten_or_resumed_as_another(tmp_path, capsys):
    def contents():
        return {one: one.read_bytes() for one in tmp_path.rglob("*") if one.is_file()}

    aim, file = f"{ENVS}:Aim", tmp_path / "settings.json"
    assert train(tmp_path, aim, "--steps", 1) == 0
    before = contents()
    for folder, arguments, message in [
        (tmp_path, [aim], "holds another run"),
        (tmp_path / "best", [aim], "is not empty"),
        (tmp_path, ["Pendulum-v1", "--resume"], "cannot go on with 'Pendulum-v1'"),
        (tmp_path, [aim, "--resume", "--framework", "rllib"], "has framework='tianshou'"),
        (tmp_path, [aim, "--resume", "--set", "hidden_sizes=[8]"], r"has hidden_sizes=[16]"),
    ]:
        assert train(folder, *arguments, settings=()) == 2 and message in capsys.readouterr().err
    assert contents() == before

    settings = json.loads(file.read_text())
    for change, message in (
        ({"gamma": "0,9"}, "gamma: expected"),
        ({"seed": 5}, "has seed=0"),
        ({"step": 9}, "'step'"),
    ):
        file.write_text(json.dumps(settings | change))
        assert train(tmp_path, aim, "--resume", settings=()) == 2 and message in capsys.readouterr().err
    file.write_text(json.dumps(settings)[:-1] + ",}")
    assert train(tmp_path, aim, "--resume") == 2 and "settings.json is not JSON" in capsys.readouterr().err
    file.write_text(json.dumps(settings | {"steps": 300.0, "learning_rate": 0.5}), "utf-16")
    assert train(tmp_path, aim, "--resume", settings=()) == 0
    assert scalars(tmp_path, "training/learning_rate")[-1] == (512, pytest.approx(0.5 * (1 - 256 / 300)))
