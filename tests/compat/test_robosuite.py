import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl_bridges import diagnose, validate
from rl_bridges.compat.robosuite import make_env
from tests.compat.support import run_examples, run_python

CAMERA = {"camera_names": "agentview", "camera_heights": 48, "camera_widths": 64}
SHORT = {"horizon": 80}  # the doctor plays until an episode ends


@pytest.fixture(
    scope="module", params=[("egl", "Lift", "Door"), ("osmesa", "Door", "Lift")], ids=lambda p: p[0]
)
def frames(request, tmp_path_factory):
    """Each run's frames by call, env and camera. The first env has hard_reset on, and the second off."""
    backend, *tasks = request.param
    file = tmp_path_factory.mktemp(backend) / "frames.npz"
    runs = {}
    for mode in ("solo", "stock", "repaired"):
        result = run_python(
            "-m",
            "tests.compat.robosuite_runs",
            mode,
            file,
            *tasks,
            MUJOCO_GL=backend,
            PYOPENGL_PLATFORM=backend,
        )
        runs.update(np.load(file))
    assert "Exception ignored" not in result.stderr
    return runs


def wrong_frames(frames, run):
    assert frames[run].shape == frames["solo"].shape == (5, 2, 2, 48, 64, 3)
    wrong = (frames[run] != frames["solo"]).any(axis=(3, 4, 5))
    print(f"{run}: {wrong.sum()} of {wrong.size} frames are wrong")
    return wrong.sum()


def test_the_solo_frames_all_differ_so_that_a_mix_up_would_show(frames):
    assert len(np.unique(frames["solo"].reshape(20, -1), axis=0)) == 20


def test_robosuite_returns_wrong_frames_without_the_repair(frames):
    assert wrong_frames(frames, "stock") > 0


@pytest.mark.parametrize("run", ["fix_rendering", "sync", "async"])
def test_repaired_frames_equal_those_of_a_solo_run(frames, run):
    assert wrong_frames(frames, run) == 0


def stock_env():
    import robosuite
    from robosuite.wrappers import GymWrapper

    return GymWrapper(robosuite.make("Lift", robots="Panda", **CAMERA, **SHORT), flatten_obs=False)


def test_the_doctor_names_the_faults(tmp_path):
    report = diagnose(stock_env, checks=["seeding", "isolation"], image_dir=tmp_path, timeout=200)
    findings = {(finding.check, finding.path): finding for finding in report.findings}
    rendering = findings["isolation", "obs['agentview_image']"]
    assert "fix_rendering()" in rendering.fix
    assert rendering.image.startswith(str(tmp_path))
    assert "make_env" in findings["basics", "metadata"].fix
    assert {"seeding", "global-generator"} <= {finding.check for finding in report.findings}


def test_the_doctor_finds_nothing_in_the_repaired_env():
    report = diagnose(
        lambda: make_env("Lift", **CAMERA, **SHORT), checks=["seeding", "isolation"], timeout=200
    )
    assert report.ok, report
    assert {"isolation", "seeding", "values", "basics", "global-generator"} <= set(report.passed)


def states(env, seed=None):
    first = env.reset(seed=seed)[0]
    results = [first, env.step(np.full(env.action_space.shape, 0.5))[0], env.reset()[0]]
    return np.array([gym.spaces.flatten(env.observation_space, obs) for obs in results])


@pytest.mark.parametrize("hard_reset", [True, False])
def test_a_seed_decides_the_episodes(hard_reset):
    first, second = (make_env("Lift", seed, use_camera_obs=False, hard_reset=hard_reset) for seed in (3, 4))
    expected = states(first)
    assert not np.array_equal(expected[0], expected[2])
    assert not np.array_equal(expected, states(second))
    np.testing.assert_array_equal(states(second, seed=3), expected)
    np.testing.assert_array_equal(states(first, seed=3), expected)


def test_a_seed_governs_the_users_own_placement_sampler():
    from robosuite.utils.placement_samplers import UniformRandomSampler

    sampler = UniformRandomSampler("own", x_range=[-0.1, 0.1], y_range=[-0.1, 0.1], reference_pos=(0, 0, 0.8))
    env = make_env("Lift", use_camera_obs=False, hard_reset=False, placement_initializer=sampler)
    np.testing.assert_array_equal(env.reset(seed=1)[0]["cube_pos"], env.reset(seed=1)[0]["cube_pos"])


def test_a_task_that_draws_its_object_is_the_same_under_any_hash_seed():
    script = """
from rl_bridges.compat.robosuite import make_env
env = make_env("PickPlaceSingle", seed=0, use_camera_obs=False, hard_reset=False)
for _ in range(6):
    assert env.observation_space.contains(env.reset()[0])
    print("object", env.robosuite_env.obj_to_use)
"""
    first, second = (
        run_python("-c", script, PYTHONHASHSEED=seed).stdout.split("object ")[1:] for seed in "01"
    )
    assert first == second
    assert len(set(first)) > 1


def test_it_is_a_correct_gymnasium_env():
    env = make_env("Lift", use_camera_obs=False, horizon=3, hard_reset=False)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(env.action_space.sample())
    env.reset(seed=0)
    for bad, message in ((np.zeros(3), "shape"), (np.full(7, np.nan), "finite")):
        with pytest.raises(ValueError, match=message):
            env.step(bad)
    results = [env.step(env.action_space.sample()) for _ in range(3)]
    assert [result[2:4] for result in results] == [(False, False), (False, False), (False, True)]
    validate(env.observation_space, results[-1][0])
    assert env.metadata == {"render_modes": ["rgb_array"], "render_fps": 20}
    check_env(env, skip_render_check=True)


def test_depth_segmentation_and_render():
    env = make_env(
        "Lift", camera_depths=True, camera_segmentations="class", render_mode="rgb_array", **CAMERA
    )
    obs = env.reset()[0]
    validate(env.observation_space, obs)
    assert obs["agentview_depth"].shape == obs["agentview_segmentation_class"].shape == (48, 64, 1)
    frame = env.render()
    assert (frame.shape, frame.dtype) == ((256, 256, 3), np.uint8)
    assert frame.std() > 0
    env.close()


def test_importing_changes_nothing_and_an_unsafe_fork_is_refused():
    script = """
import os, sys
from rl_bridges.compat.robosuite import make_env
assert "robosuite" not in sys.modules
env = make_env("Lift", camera_heights=8, camera_widths=8)
if os.fork() == 0:
    try:
        make_env("Lift")
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert 'context="spawn"' in run_python("-c", script, LP_NUM_THREADS="2").stdout


def test_the_documented_example(tmp_path):
    assert "(2, 48, 64, 3)" in run_examples("robosuite", tmp_path)
