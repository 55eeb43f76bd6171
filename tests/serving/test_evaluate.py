"""`evaluate` gives the returns that the same episodes give by hand."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo.classic import tictactoe_v3
from scipy import stats
from stable_baselines3.common.vec_env import DummyVecEnv
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import tianshou_ext
from rl_bridges import evaluate
from rl_bridges.intervals import mean_interval
from rl_bridges.pool import make_vec
from tests.export.support import SMALL, served, shaken
from tests.masked import StrictTaxi, keywords_for, strict_env


class Lock(gym.Env):
    """The seed says how many bits it takes. Each that is 1 earns 1."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = 1 + (seed or 0) % 3
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.left]), float(action), self.left == 0, False, {}


def policy_for(make, memory=None, **keywords):
    envs = tianshou_ext.use_spaces(DummyVectorEnv([make]), **keywords)
    return tianshou_ext.make_algorithm(PPO, envs, encoder_kwargs=SMALL, memory=memory)


@pytest.mark.parametrize("env", [Lock, Lock(), f"{__name__}:Lock", f"{__file__}:Lock"], ids=range(4))
def test_each_seed_has_its_episode_whatever_its_length(env):
    found = evaluate(lambda obs, info: 1, env, 40, seed=1)
    assert found.returns.tolist() == [1 + seed % 3 for seed in range(1, 41)]
    assert found.actions[:3] == [[1, 1], [1, 1, 1], [1]] and found.mean == 2
    assert str(found) == "mean return 2 (1.739 to 2.261)"


@pytest.mark.parametrize("count", [2, 3, 4, 10, 200])
def test_the_interval_is_students(count):
    values = np.random.default_rng(0).normal(size=count)
    low, high = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    assert mean_interval(values) == pytest.approx((low, high), abs=0.005 * (high - low))


def test_the_best_of_many_samples_is_the_optimum_and_repeats():
    policy = served(policy_for(Lock))
    best = evaluate(policy, Lock, 9, best_of=100)
    assert best.returns.tolist() == [1, 2, 3] * 3 and best.actions[2] == [1, 1, 1] and not policy.explores
    few = [evaluate(policy, Lock, 30, seed=seed, best_of=2).actions for seed in (0, 0, 3)]
    assert few[0] == few[1] != few[2]
    assert evaluate("random", Lock, 3, best_of=100).returns.tolist() == [1, 2, 3]


def by_hand(policy, env, seed):
    (obs, info), rewards, is_over = env.reset(seed=seed), [None], False
    policy.reset()
    while not is_over:
        obs, reward, terminated, truncated, info = env.step(policy(obs, info, rewards[-1]))
        rewards.append(reward)
        is_over = terminated or truncated
    return sum(rewards[1:])


def test_a_policy_with_a_memory_gets_each_episodes_own_past():
    make = partial(gym.make, "CartPole-v1")
    policy = served(shaken(policy_for(make, memory=4, previous=True), 3))
    expected = [by_hand(policy, make(), seed) for seed in range(35)]
    assert evaluate(policy, "CartPole-v1", 35).returns.tolist() == expected and len(set(expected)) > 2

    class Counting:
        def reset(self):
            self.steps = itertools.count()

        def __call__(self, obs, info):
            return int(next(self.steps) == 0)

    assert evaluate(Counting(), Lock, 5).returns.tolist() == [1] * 5


def test_a_pools_episodes_are_those_of_their_seeds():
    def densest(obs, info):
        return np.where(obs["action_mask"], obs["values"] / obs["weights"], 0).argmax()

    pool, total, is_running = make_vec("Knapsack-v1", 5, seed=7), np.zeros(5), np.ones(5, bool)
    obs, _ = pool.reset()
    while is_running.any():
        obs, rewards, ended, _, _ = pool.step(
            np.where(obs["action_mask"], obs["values"] / obs["weights"], 0).argmax(1)
        )
        total, is_running = total + rewards * is_running, is_running & ~ended
    for name in "Knapsack-v1", "envpool:Knapsack-v1":
        np.testing.assert_allclose(evaluate(densest, name, 5, seed=7, best_of=2).returns, total)
    assert evaluate("random", "TSP-v1", 300).mean == pytest.approx(-10.4, abs=0.2)


@pytest.mark.parametrize("source", ["obs", "info", "env"])
def test_masks_reach_the_random_player_and_a_served_one(source):
    make = partial(strict_env, {"case": "one choice", "source": source})
    for policy in "random", served(policy_for(make, **keywords_for("one choice", source))):
        assert list(map(len, evaluate(policy, make, 8, best_of=2).actions)) == [5] * 8
    assert evaluate("random", StrictTaxi, 8).mean == -5


@pytest.mark.parametrize("mode", [*gym.vector.AutoresetMode, "SB3"])
def test_a_vector_env_gives_whole_episodes_of_all_its_sub_envs(mode):
    class Fixed(Lock):
        def __init__(self, seed):
            self.seed = seed

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=self.seed)

    makers = [partial(Fixed, seed) for seed in range(3)]
    envs = DummyVecEnv(makers) if mode == "SB3" else gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    found = evaluate(lambda obs, info: int(obs[0] > 1), envs, 30)
    assert set(map(tuple, found.actions)) == {(0,), (1, 0), (1, 1, 0)}
    assert found.returns.tolist() == list(map(sum, found.actions))


class Unseeded(Lock):
    def reset(self, *, seed=None, options=None):
        return np.float32([np.random.random()]), super().reset(seed=0)[1]


class Endless(Lock):
    def step(self, action):
        return np.float32([0]), 1.0, False, False, {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": Unseeded, "best_of": 2}, "begins alike from the same seed"),
        ({"env": Endless, "episodes": 1}, "Pass max_steps"),
        ({"env": "TicTacToe-v1"}, "play_match"),
        ({"env": tictactoe_v3.env}, "play_match"),
        ({"env": "Nowhere-v0"}, "Nowhere"),
        ({"env": dict}, "expected a Gymnasium or a PettingZoo env"),
        ({"policy": "greedy"}, "policy: expected"),
        ({"episodes": 0}, "episodes"),
        ({"best_of": 1.5}, "best_of"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(**{"policy": lambda obs, info: 0, "env": Lock} | arguments)
