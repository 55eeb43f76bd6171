import pickle

import envpool
import gymnasium as gym
import numpy as np
import pytest
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import BaseVectorEnv

from tests.tianshou_ext.support import HashPolicy, assert_same, count_bad_transitions, stored_by
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

ORACLE_TASKS = {
    "CartPole-v1": {},
    "FrozenLake-v1": {"max_episode_steps": 9},
    "Hopper-v4": {},
    "MiniGrid-DoorKey-5x5-v0": {"max_episode_steps": 15},
    "Breakout-v5": {"episodic_life": True, "stack_num": 1, "img_width": 24, "img_height": 24},
}


def ids_of(info):
    return [one["env_id"] for one in info]


@pytest.mark.parametrize("task", ORACLE_TASKS)
@pytest.mark.parametrize(("collector_class", "batch_size"), [(Collector, 3), (BatchedCollector, 2)])
def test_replay_finds_no_bad_transition(task, collector_class, batch_size):
    envs = EnvPoolVectorEnv.make(task, 3, seed=11, batch_size=batch_size, **ORACLE_TASKS[task])
    collector = collector_class(HashPolicy(envs.action_space[0]), envs, VectorReplayBuffer(3000, 3))
    collector.reset()
    collector.collect(n_step=90)
    collector.collect(n_step=3)
    assert collector.collect(n_episode=5).n_collected_episodes == 5
    assert count_bad_transitions(collector.buffer, task, 11, **ORACLE_TASKS[task]) == 0


def test_the_oracle_catches_a_raw_atari_pool():
    options = ORACLE_TASKS["Breakout-v5"]
    raw = envpool.make_gymnasium("Breakout-v5", num_envs=1, seed=11, **options)
    collector = Collector(HashPolicy(raw.action_space), raw, VectorReplayBuffer(1000, 1))
    collector.collect(n_episode=2, reset_before_collect=True)
    assert count_bad_transitions(collector.buffer, "Breakout-v5", 11, **options) > 0


def test_a_lost_life_keeps_the_game():
    envs = EnvPoolVectorEnv.make("Breakout-v5", 1, seed=0, **ORACLE_TASKS["Breakout-v5"])
    collector = Collector(HashPolicy(envs.action_space[0]), envs, VectorReplayBuffer(3000, 1))
    collector.collect(n_episode=6, reset_before_collect=True)
    stored = stored_by(collector.buffer, 0)
    assert stored.info.lives[stored.done].tolist() == [4, 3, 2, 1, 0, 4]


def test_subsets_in_any_order():
    envs = EnvPoolVectorEnv(envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=2))
    raw = envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=2)
    assert isinstance(envs, BaseVectorEnv)
    assert (len(envs), envs.is_async) == (4, False)
    obs, info = envs.reset([3, 0, 2, 1])
    assert_same(obs, raw.reset()[0][[3, 0, 2, 1]])
    assert (info.dtype, ids_of(info)) == (object, [3, 0, 2, 1])
    obs, *_, info = envs.step([1, 0], id=(2, 1))
    assert_same(obs, raw.step(np.array([0, 0, 1, 0]))[0][[2, 1]])
    assert ids_of(info) == [2, 1]
    assert ids_of(envs.step([1], id=3)[4]) == [3]
    with pytest.raises(ValueError, match="only an async pool"):
        envs.step(None)


def test_dict_observations_are_one_dict_per_env():
    envs = EnvPoolVectorEnv.make("MiniGrid-Empty-5x5-v0", 2)
    assert [obs in envs.observation_space[0] for obs in envs.reset()[0]] == [True, True]


def test_seeding():
    envs = EnvPoolVectorEnv.make("Pendulum-v1", 3)
    spaces = envs.action_space
    expected = envpool.make_gymnasium("Pendulum-v1", num_envs=3, seed=5).reset()[0]
    assert envs.seed(5) == [[5], [6], [7]]
    actions = [space.sample() for space in spaces]
    assert_same(envs.reset()[0], expected)
    assert_same(envs.reset(seed=5)[0], expected)
    assert_same(np.array([space.sample() for space in spaces]), np.array(actions))
    assert len(np.unique(actions)) == 3
    assert_same(envs.reset([2, 1], seed=5)[0], expected[[2, 1]])
    assert_same(envs.reset([0], seed=[7])[0], expected[[2]])
    assert envs.get_env_attr("seed") == [7, 6, 7]
    assert_same(pickle.loads(pickle.dumps(envs)).reset()[0], expected[[2, 1, 2]])
    with pytest.raises(TypeError, match="takes a seed and nothing else"):
        envs.reset(options={"x_init": 1})


def test_attributes_render_and_close():
    envs = EnvPoolVectorEnv.make("CartPole-v1", 2, max_episode_steps=7, render_mode="rgb_array")
    assert envs.get_env_attr("max_episode_steps", 1) == [7]
    assert envs.action_space == [gym.spaces.Discrete(2)] * 2
    assert envs.spec[0].reward_threshold == 475
    with pytest.raises(AttributeError, match=r"no attribute 'gravity'.*max_episode_steps"):
        envs.get_env_attr("gravity")
    with pytest.raises(AttributeError, match="fixed once made"):
        envs.set_env_attr("max_episode_steps", 3)
    envs.reset()
    assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * 2
    envs.close()
    for use in (envs.reset, envs.seed, envs.render, lambda: envs.step([0, 0]), lambda: envs.action_space):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_something_with_a_length_is_no_pool():
    with pytest.raises(TypeError, match="found list"):
        EnvPoolVectorEnv([1, 2])
    with pytest.raises(TypeError, match="found list"):
        BatchedCollector(HashPolicy(gym.spaces.Discrete(2)), [1, 2])


def test_async_misuse_is_refused():
    envs = EnvPoolVectorEnv(envpool.make_gymnasium("CartPole-v1", num_envs=5, batch_size=3))
    assert envs.is_async
    assert ids_of(envs.reset()[1]) == [0, 1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="No step is in flight"):
        envs.step(None)
    assert ids_of(envs.step([0] * 5)[4]) == envs.ready_id == [0, 1, 2]
    with pytest.raises(ValueError, match=r"Envs \[4\] are still stepping"):
        envs.step([0, 0], [0, 4])
    assert ids_of(envs.step(None)[4]) == [3, 4]


def test_async_steps_and_resets_in_mid_flight_match_lone_envs():
    random = np.random.default_rng(0)
    envs = EnvPoolVectorEnv.make("CartPole-v1", 5, seed=0, batch_size=3)
    lone = [envpool.make_gymnasium("CartPole-v1", num_envs=1, seed=env) for env in range(5)]
    expected = {}

    def reset(ids, seed=None):
        for env, obs in zip(ids, envs.reset(ids, seed=seed)[0], strict=True):
            if seed is not None:
                lone[env] = envpool.make_gymnasium("CartPole-v1", num_envs=1, seed=seed + int(env))
            assert_same(obs, lone[env].reset()[0][0])
            expected.pop(env, None)

    reset(range(5))
    for turn in range(400):
        if random.random() < 0.1:
            reset(random.permutation(5)[: random.integers(1, 4)], turn if random.random() < 0.3 else None)
        ids = random.permutation(envs.ready_id)[: random.integers(1, 6)]
        actions = random.integers(2, size=len(ids))
        expected.update({env: lone[env].step(actions[[row]]) for row, env in enumerate(ids)})
        obs, _, terminated, _, info = envs.step(actions if len(ids) else None, ids)
        for row, env in enumerate(ids_of(info)):
            assert_same(obs[row], expected.pop(env)[0][0])
            if terminated[row]:
                reset([env])
        assert sorted(envs.waiting_id) == sorted(expected)
