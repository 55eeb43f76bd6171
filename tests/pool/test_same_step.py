"""Same-step autoreset and SB3's VecEnv, against each env alone in a raw pool."""

import pickle

import envpool
import numpy as np
import pytest
import tree
from gymnasium.vector import AutoresetMode

from rl_bridges import diagnose
from rl_bridges.pool import make_vec

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

TASKS = {
    "CartPole-v1": {"max_episode_steps": 14},
    "Knapsack-v1": {},
    "Breakout-v5": {"episodic_life": True, "img_height": 8, "img_width": 8},
}


class Alone:
    """A raw pool of one, which is stepped once more to leave an episode."""

    def __init__(self, task, seed):
        self.pool = envpool.make_gymnasium(task, num_envs=1, seed=seed, **TASKS[task])
        self.obs, self.info = tree.map_structure(lambda one: one[0], self.pool.reset())

    def step(self, action):
        result = tree.map_structure(lambda one: one[0], self.pool.step(np.array([action])))
        self.obs, _, terminated, truncated, self.info = result
        if terminated or truncated:
            self.obs, *_, self.info = tree.map_structure(
                lambda one: one[0], self.pool.step(np.array([action]))
            )
        return result


def assert_equal(found, expected):
    for one, other in zip(tree.flatten(found), tree.flatten(expected), strict=True):
        np.testing.assert_array_equal(np.ravel(one), np.ravel(other))


def row(batch, env):
    return tree.map_structure(lambda one: one[env], batch)


@pytest.mark.parametrize("task", TASKS)
def test_same_step_gives_the_next_first_observation_and_keeps_the_last(task):
    envs = make_vec(task, 3, seed=5, autoreset_mode=AutoresetMode.SAME_STEP, **TASKS[task])
    alone, ends = [Alone(task, 5 + env) for env in range(3)], 0
    envs.reset()
    envs.action_space.seed(0)
    for _ in range(120):
        obs, *numbers, info = envs.step(actions := envs.action_space.sample())
        for env, oracle in enumerate(alone):
            last, reward, terminated, truncated, last_info = oracle.step(actions[env])
            assert_equal((row(obs, env), row(numbers, env)), (oracle.obs, [reward, terminated, truncated]))
            assert info["elapsed_step"][env] == oracle.info["elapsed_step"]
            assert info.get("_final_obs", [False] * 3)[env] == (terminated or truncated)
            if terminated or truncated:
                ends += 1
                assert_equal(info["final_obs"][env], last)
                assert info["final_info"]["elapsed_step"][env] == last_info["elapsed_step"]
    assert ends >= 3


def test_same_step_suits_gymnasium_the_doctor_and_pickle():
    def make():
        return make_vec("CartPole-v1", 2, seed=0, autoreset_mode="SameStep", max_episode_steps=5)

    report = diagnose(make, checks=["autoreset"])
    assert report.ok and {"autoreset", "final-observation"} <= set(report.passed)
    envs = pickle.loads(pickle.dumps(make()))
    assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
    envs.reset()
    assert [envs.step(np.array([0, 1]))[3].all() for _ in range(10)] == [False] * 4 + [True] + [False] * 4 + [
        True
    ]
    with pytest.raises(ValueError, match="autoreset_mode: expected"):
        make_vec("CartPole-v1", 2, autoreset_mode=AutoresetMode.DISABLED)


def test_an_option_under_another_librarys_name_is_translated():
    with pytest.raises(TypeError, match="EnvPool calls it stack_num"):
        make_vec("Pong-v5", 1, frame_stack=4)
