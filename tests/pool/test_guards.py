"""What would crash, hang or be misread in EnvPool's C++ is refused, and the pool goes on unchanged."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import envpool
import numpy as np
import psutil
import pytest

from rl_bridges.pool.pool import Pool

BAD_IDS = [
    ([0, 3], ValueError, r"expected 0 to 2, found \[3\]"),
    ([-1], ValueError, r"found \[-1\]"),
    ([2**32], ValueError, "expected 0 to 2"),
    ([1, 1], ValueError, r"\[1\] repeated"),
    ([0, 1, 2, 0], ValueError, "repeated"),
    (np.array([True, False, True]), TypeError, "bool mask"),
    ([0.0, 1.0], TypeError, "expected integers"),
    ([[0, 1]], ValueError, "flat list"),
    ([], ValueError, "at least one"),
]

BAD_ACTIONS = [
    ("CartPole-v1", [0, 1], ValueError, r"expected shape \(3,\) for 3 envs, found \(2,\)"),
    ("CartPole-v1", [0, 1, 0, 1], ValueError, r"found \(4,\)"),
    ("CartPole-v1", [[0], [1], [0]], ValueError, r"found \(3, 1\)"),
    ("CartPole-v1", [0, 0.9, 0], ValueError, r"actions\[1\]: expected a whole number from 0 to 1, found 0.9"),
    ("CartPole-v1", [0, 0, 2], ValueError, r"actions\[2\].*found 2"),
    ("CartPole-v1", [-1, 0, 0], ValueError, "found -1"),
    ("CartPole-v1", [0, 2**32, 0], ValueError, "found 4294967296"),
    ("CartPole-v1", [0, np.nan, 0], ValueError, "found nan"),
    ("CartPole-v1", ["a", "b", "c"], TypeError, "expected numbers"),
    ("Pendulum-v1", [0.0, 0.0, 0.0], ValueError, r"expected shape \(3, 1\)"),
    ("Pendulum-v1", [[0.0], [0.0, 1.0], [0.0]], ValueError, "rows of one shape"),
    ("Pendulum-v1", [[0.0], [np.nan], [0.0]], ValueError, r"actions\[1, 0\]: expected a finite float32"),
    ("Pendulum-v1", [[0.0], [1e300], [0.0]], ValueError, "finite float32"),
    ("Minesweeper-v0", [[0, 0], [0, 10], [0, 0]], ValueError, r"actions\[1, 1\].*from 0 to 9"),
]


def assert_unharmed_by(task, misuse):
    pool, raw = Pool.make(task, 3, seed=1), envpool.make_gymnasium(task, num_envs=3, seed=1)
    actions = np.zeros((3, *pool.action_space.shape), pool.action_space.dtype)
    for one in (pool, raw):
        one.reset()
        # EnvPool checks the first actions only.
        one.step(actions)
    misuse(pool)
    np.testing.assert_equal(pool.step(actions)[:4], raw.step(actions)[:4])


@pytest.mark.parametrize(("ids", "error", "message"), BAD_IDS)
def test_bad_ids(ids, error, message):
    def misuse(pool):
        with pytest.raises(error, match=message):
            pool.step(np.zeros(len(ids), int), ids)
        with pytest.raises(error, match=message):
            pool.reset(ids)

    assert_unharmed_by("CartPole-v1", misuse)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(("task", "actions", "error", "message"), BAD_ACTIONS)
def test_bad_actions(task, actions, error, message):
    def misuse(pool):
        with pytest.raises(error, match=message):
            pool.step(actions)

    assert_unharmed_by(task, misuse)


@pytest.mark.parametrize("seed", [-1, 1.5, "1", [1, 2], [1, 2, -3]])
def test_bad_seeds(seed):
    def misuse(pool):
        with pytest.raises((TypeError, ValueError), match="seed: expected"):
            pool.reset(seed=seed)

    assert_unharmed_by("CartPole-v1", misuse)


@pytest.mark.parametrize(
    ("task", "count", "options", "error", "message"),
    [
        ("Cartpole-v1", 1, {}, ValueError, "Did you mean CartPole-v1"),
        ("PongNoFrameskip-v4", 1, {}, ValueError, "Did you mean Pong-v5"),
        (None, 1, {}, TypeError, "task: expected a name"),
        ("TicTacToe-v1", 1, {}, ValueError, "multi-player"),
        ("CartPole-v1", 0, {}, ValueError, "num_envs: expected 1 or more"),
        ("CartPole-v1", 2.0, {}, TypeError, "num_envs: expected an int"),
        ("CartPole-v1", 2, {"batch_size": 3}, ValueError, "at most num_envs"),
        ("CartPole-v1", 2, {"num_threads": -1}, ValueError, "num_threads"),
        ("CartPole-v1", 2, {"num_thread": 1}, TypeError, "Did you mean num_threads"),
        ("CartPole-v1", 2, {"reward_threshold": "high"}, TypeError, "wrong type"),
        ("CartPole-v1", 2, {"env_type": "dm"}, ValueError, "Only Gymnasium"),
        ("CartPole-v1", 2, {"seed": 1, "env_seed": [1, 2]}, ValueError, "not both"),
        ("Pong-v5", 1, {"stack_num": 0}, ValueError, "stack_num"),
    ],
)
def test_bad_construction(task, count, options, error, message):
    with pytest.raises(error, match=message):
        Pool.make(task, count, **options)


def test_only_single_player_gymnasium_pools_are_adopted():
    with pytest.raises(TypeError, match="dm_env"):
        Pool.adopt(envpool.make_dm("CartPole-v1"))
    with pytest.raises(ValueError, match="multi-player"):
        Pool.adopt(envpool.make_gymnasium("TicTacToe-v1"))
    with pytest.raises(TypeError, match="found list"):
        Pool.adopt([1, 2])


def test_step_and_render_need_a_reset():
    pool = Pool.make("CartPole-v1", 3, render_mode="rgb_array")
    pool.reset([1])
    with pytest.raises(RuntimeError, match=r"Cannot step envs \[0, 2\] before a reset"):
        pool.step([0, 0, 0])
    with pytest.raises(RuntimeError, match="Cannot render"):
        pool.render()
    assert pool.step([0], [1]).info["env_id"].tolist() == [1]


def test_two_sends_do_not_overwrite_each_other():
    pool, raw = Pool.make("CartPole-v1", 3, seed=1), envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=1)
    pool.reset()
    raw.reset()
    first, second = pool.send([1], [2]), pool.send([0, 1], [1, 0])
    expected = raw.step(np.array([1, 0, 1]))[0]
    np.testing.assert_array_equal(pool.receive(second).obs, expected[[1, 0]])
    np.testing.assert_array_equal(pool.receive(first).obs, expected[[2]])


def test_a_pool_is_adopted_with_a_step_in_flight():
    raw = envpool.make_gymnasium("CartPole-v1", num_envs=3)
    raw.reset()
    raw.send(np.array([0, 1]), np.array([2, 0]))
    assert Pool.adopt(raw).reset()[1]["elapsed_step"].tolist() == [0, 0, 0]


def test_close_frees_the_threads_even_with_steps_in_flight():
    before = {thread.id for thread in psutil.Process().threads()}
    pool = Pool.make("CartPole-v1", 6, batch_size=2)
    pool.reset()
    ticket = pool.send(np.zeros(6, int))
    started = {thread.id for thread in psutil.Process().threads()} - before
    pool.close()
    pool.close()
    assert len(started) >= 3
    # The kernel lists a joined thread for a moment longer.
    for _ in range(200):
        if not (alive := started & {thread.id for thread in psutil.Process().threads()}):
            break
        threading.Event().wait(0.01)
    assert not alive
    for use in (pool.reset, pool.render, lambda: pool.receive(ticket), lambda: pool.step(np.zeros(6, int))):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def _use_after_fork(pool, raw, results):
    try:
        pool.step([0, 0])
    except RuntimeError as error:
        pool.close()
        results.send((str(error), [pickle.loads(pickle.dumps(pool)).reset()[0], Pool.adopt(raw).reset()[0]]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_can_rebuild():
    pool = Pool.make("CartPole-v1", 2, seed=4)
    raw = envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=4)
    first_obs, _ = pool.reset()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_use_after_fork, args=(pool, raw, sender), daemon=True)
    child.start()
    assert receiver.poll(60)
    message, child_obs = receiver.recv()
    child.join(60)
    assert child.exitcode == 0
    assert "before a fork" in message
    np.testing.assert_array_equal(child_obs, [first_obs] * 2)
    assert pool.step([0, 0]).reward.tolist() == [1, 1]


WITHOUT_OPENGL = """
from rl_bridges.pool import make_vec
envs = make_vec("Hopper-v4", 1, render_mode="rgb_array")
envs.reset()
for use in (envs.render, lambda: make_vec("Hopper-v4", 1, from_pixels=True)):
    try:
        use()
    except RuntimeError as error:
        print(error)
print(envs.step(envs.action_space.sample())[0].shape)
"""


def test_rendering_without_opengl_does_not_end_the_process(tmp_path):
    no_driver = {**os.environ, "__EGL_VENDOR_LIBRARY_FILENAMES": str(tmp_path / "none.json"), "DISPLAY": ""}
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_OPENGL], env=no_driver, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("renders with OpenGL, which does not work here") == 2
    assert run.stdout.endswith("(1, 11)\n")


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("Catch-v0", {"width": 0}),
        ("MiniGrid-DoorKey-5x5-v0", {"size": 4}),
        ("Hopper-v5", {"xml_file": "ant.xml"}),
    ],
)
def test_an_option_that_would_kill_the_process_is_named(task, options):
    with pytest.raises(ValueError, match=rf"{task} cannot run with .*{next(iter(options))}"):
        Pool.make(task, 2, seed=0, **options)


def test_an_option_that_passes_its_trial_is_used():
    assert Pool.make("Catch-v0", 2, seed=0, width=3).reset()[0].shape == (2, 10, 3)


def test_a_masked_action_is_refused():
    pool = Pool.make("CartPole-v1", 2, seed=0)
    pool.reset()
    with pytest.raises(ValueError, match="masked array"):
        pool.step(np.ma.array([0, 1], mask=[0, 1]))


def test_threads_that_share_a_pool_each_get_their_own_envs_steps():
    pool = Pool.make("CartPole-v1", 4, seed=0)
    pool.reset()

    def play(ids):
        return [pool.step(np.array([t % 2, 1]), ids).obs for t in range(2000)]

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(play, ([0, 1], [2, 3])))
    for first, observations in zip((0, 2), found, strict=True):
        raw = envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=first)
        raw.reset()
        np.testing.assert_array_equal(observations, [raw.step(np.array([t % 2, 1]))[0] for t in range(2000)])


def test_closing_from_another_thread_ends_the_stepping():
    for _ in range(10):
        pool, stepping = Pool.make("Ant-v4", 8, seed=0), threading.Event()

        def play(pool=pool, stepping=stepping):
            pool.reset()
            while True:
                pool.step(np.zeros((8, 8)))
                stepping.set()

        with ThreadPoolExecutor(1) as threads:
            player = threads.submit(play)
            assert stepping.wait(30)
            pool.close()
            with pytest.raises(RuntimeError, match="closed"):
                player.result(30)
