import pickle

import envpool
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import vector as wrappers

from rl_bridges.pool import make_vec
from rl_bridges.pool.pool import Pool
from tests.spaces.oracle import leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def first_obs(seed, task="CartPole-v1"):
    return envpool.make_gymnasium(task, num_envs=1, seed=seed).reset()[0][0]


@pytest.mark.parametrize(
    "task",
    ["CartPole-v1", "FrozenLake-v1", "LunarLander-v3", "MiniGrid-Empty-5x5-v0", "CheetahRun-v1", "Snake-v1"],
)
def test_values_are_the_raw_pools_and_lie_in_the_spaces(task):
    limit = {} if task == "Snake-v1" else {"max_episode_steps": 12}  # a raw Snake ignores it
    envs = make_vec(task, 3, seed=7, **limit)
    raw = envpool.make_gymnasium(task, num_envs=3, seed=7, **limit)
    assert isinstance(envs, VectorEnv)
    assert envs.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    np.testing.assert_equal(envs.reset()[0], raw.reset()[0])
    envs.action_space.seed(0)
    for _ in range(40):
        actions = envs.action_space.sample()
        *found, info = envs.step(actions)
        *expected, raw_info = raw.step(actions)
        np.testing.assert_equal(found, expected)
        assert found[0] in envs.observation_space
        np.testing.assert_array_equal(info["elapsed_step"], raw_info["elapsed_step"])
        assert all(info[f"_{key}"].all() for key in info if not key.startswith("_"))


@pytest.mark.parametrize("batch_size", [4, 2])
@pytest.mark.parametrize("task", ["Snake-v1", "Highway-v0", "CliffWalking-v0", "Play2048-v1", "CartPole-v1"])
def test_max_episode_steps_holds_in_families_that_ignore_it(task, batch_size):
    pool = Pool.make(task, 4, seed=3, max_episode_steps=5, batch_size=batch_size)
    # Each under a limit that is counted here.
    raws = [envpool.make_gymnasium(task, num_envs=1, seed=3 + env) for env in range(4)]
    pool.reset()
    for raw in raws:
        raw.reset()
    steps, over, cuts, random = [0] * 4, [False] * 4, 0, np.random.default_rng(0)
    for _ in range(40):
        ids = random.permutation(4)[:3]
        actions = random.integers(pool.action_space.n, size=3)
        step = pool.step(actions, ids)
        for row, env in enumerate(ids):
            if over[env]:
                obs, reward, over[env], steps[env], cut = raws[env].reset()[0], [0], False, 0, False
            else:
                obs, reward, terminated, truncated, _ = raws[env].step(actions[row : row + 1])
                steps[env] += 1
                cut = truncated[0] or (steps[env] == 5 and not terminated[0])
                over[env] = terminated[0] or cut
            for found, expected in zip(leaves(step.obs), leaves(obs), strict=True):
                np.testing.assert_array_equal(found[row].ravel(), expected[0].ravel())
            assert (step.reward[row], step.info["env_id"][row]) == (reward[0], env)
            assert (step.terminated[row] or step.truncated[row]) == over[env]
            # Of an episode that ends by itself just at the limit, families say either.
            assert step.truncated[row] == cut or (steps[env] == 5 and terminated[0])
            cuts += cut
    assert cuts > 4


def test_seeds():
    expected = [first_obs(5), first_obs(6)]
    np.testing.assert_equal(list(make_vec("CartPole-v1", 2, seed=5).reset()[0]), expected)
    np.testing.assert_equal(list(make_vec("CartPole-v1", 2, env_seed=[6, 5]).reset()[0]), expected[::-1])
    envs = make_vec("CartPole-v1", 2, num_threads=1)
    assert not np.array_equal(envs.reset()[0], make_vec("CartPole-v1", 2).reset()[0])
    np.testing.assert_equal(list(envs.reset(seed=5)[0]), expected)
    np.testing.assert_equal(list(envs.reset(seed=[6, 5])[0]), expected[::-1])
    np.testing.assert_equal(list(envs.reset(seed=2**40 + 5)[0]), expected)
    assert not np.array_equal(envs.reset()[0], expected)


@pytest.mark.parametrize("seed", [None, 20])
def test_a_masked_reset_leaves_the_other_envs_alone(seed):
    envs, raw = make_vec("CartPole-v1", 3, seed=0), envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=0)
    actions, mask = np.array([0, 1, 0]), np.array([False, True, False])
    envs.reset()
    raw.reset()
    envs.step(actions)[0][:] = 0
    expected = raw.step(actions)[0]
    expected[1] = raw.reset(np.array([1]))[0][0] if seed is None else first_obs(21)
    obs, info = envs.reset(seed=seed, options={"reset_mask": mask})
    np.testing.assert_array_equal(obs, expected)
    np.testing.assert_array_equal(info["_env_id"], mask)
    obs, *_, info = envs.step(actions)
    np.testing.assert_array_equal(obs[~mask], raw.step(actions)[0][~mask])
    assert info["elapsed_step"].tolist() == [2, 1, 2]
    assert info["env_id"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reset_mask": np.array([1, 0])}, ValueError, "expected bools"),
        ({"reset_mask": np.array([True])}, ValueError, r"shape \(2,\)"),
        ({"reset_mask": np.array([False, False])}, ValueError, "at least one"),
        ({"reset_mask": np.array([True, False])}, RuntimeError, "first reset"),
        ({"low": 0}, ValueError, "only reset option"),
    ],
)
def test_bad_reset_options(options, error, message):
    envs = make_vec("CartPole-v1", 2, seed=0)
    with pytest.raises(error, match=message):
        envs.reset(options=options)
    np.testing.assert_array_equal(envs.reset()[0][0], first_obs(0))


def test_async_pools_are_refused():
    with pytest.raises(ValueError, match="Leave out batch_size"):
        make_vec("CartPole-v1", 4, batch_size=2)


def test_gymnasium_makes_and_wraps_it():
    spec = gym.envs.registration.EnvSpec(
        "Pooled-v0",
        vector_entry_point=lambda **kwargs: make_vec("CartPole-v1", **kwargs),
        max_episode_steps=5,
    )
    envs = gym.make_vec(spec, 2, vectorization_mode="vector_entry_point")
    envs = wrappers.NormalizeObservation(wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(envs)))
    envs.reset(seed=1)
    infos = [envs.step(np.array([step % 2] * 2))[4] for step in range(11)]
    assert [(infos[step]["episode"]["r"][1], infos[step]["episode"]["l"][1]) for step in (4, 10)] == [
        (5, 5)
    ] * 2
    # Apart, since in Gymnasium 1.1 this wrapper fails on the infos of Gymnasium's own statistics.
    listed = wrappers.DictInfoToList(envs.unwrapped)
    assert [info["env_id"] for info in listed.reset()[1]] == [0, 1]
    envs.close()
    with pytest.raises(RuntimeError, match="closed"):
        envs.reset()


def test_rendering():
    envs = make_vec("CartPole-v1", 2, seed=0, render_mode="rgb_array", render_width=60, render_height=40)
    raw = envpool.make_gymnasium(
        "CartPole-v1", num_envs=2, seed=9, render_mode="rgb_array", render_width=60, render_height=40
    )
    envs.reset(seed=9)
    raw.reset()
    np.testing.assert_array_equal(envs.render(), raw.render([0, 1]))
    with pytest.raises(RuntimeError, match="render_mode"):
        make_vec("CartPole-v1", 1).render()


def test_a_pickled_env_starts_from_its_latest_seeds():
    envs = make_vec("CartPole-v1", 2, seed=0)
    obs, _ = envs.reset(seed=8)
    envs.step([0, 1])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(envs)).reset()[0], obs)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("CartPole-v0", {"max_episode_steps": 3, "seed": [9, 2]}),
        ("Breakout-v5", {"stack_num": 2, "img_width": 40}),
        ("WalkerRun-v1", {"frame_skip": 2}),
        ("MiniGrid-DoorKey-6x6-v0", {}),
    ],
)
def test_an_adopted_pool_is_rebuilt_with_its_options(task, options):
    adopted = Pool.adopt(envpool.make_gymnasium(task, num_envs=2, **options))
    rebuilt = pickle.loads(pickle.dumps(adopted))
    if task == "WalkerRun-v1":
        assert adopted.observation_space["height"] == gym.spaces.Box(-np.inf, np.inf, (), np.float64)
    np.testing.assert_equal(rebuilt.reset(), adopted.reset())
    actions = np.ones((2, *adopted.action_space.shape))
    for _ in range(5):
        np.testing.assert_equal(tuple(rebuilt.step(actions)), tuple(adopted.step(actions)))
