import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from rl_bridges import SpaceError, diagnose
from rl_bridges.compat.sb3 import EnvPoolVecEnv
from tests.pool.test_same_step import TASKS, Alone, assert_equal, row

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def renamed(obs):
    return {{"values": "values_"}.get(key, key): obs[key] for key in obs} if isinstance(obs, dict) else obs


@pytest.mark.parametrize("task", TASKS)
def test_results_are_those_of_each_env_alone(task):
    envs, alone, ends = EnvPoolVecEnv(task, 3, **TASKS[task]), [Alone(task, 5 + env) for env in range(3)], 0
    envs.seed(5)
    envs.reset()
    envs.action_space.seed(0)
    assert is_masking_supported(envs) == (task == "Knapsack-v1")
    for _ in range(120):
        obs, rewards, dones, infos = envs.step(
            actions := np.array([envs.action_space.sample() for _ in alone])
        )
        for env, oracle in enumerate(alone):
            last, reward, terminated, truncated, _ = oracle.step(actions[env])
            assert_equal(
                (row(obs, env), rewards[env], dones[env]),
                (renamed(oracle.obs), reward, terminated or truncated),
            )
            assert infos[env]["TimeLimit.truncated"] == (truncated and not terminated)
            assert ("terminal_observation" in infos[env]) == dones[env]
            if dones[env]:
                ends += 1
                assert_equal(infos[env]["terminal_observation"], renamed(last))
            if task == "Knapsack-v1":
                assert_equal(get_action_masks(envs)[env], oracle.obs["action_mask"])
    assert ends >= 3


def test_ppo_learns_on_it():
    envs = VecMonitor(EnvPoolVecEnv("CartPole-v1", 16, seed=0, max_episode_steps=200))
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, n_epochs=4, learning_rate=2e-3, seed=0)
    assert evaluate_policy(model.learn(12_000), envs, n_eval_episodes=16)[0] > 100


@pytest.mark.parametrize(
    "task", ["Knapsack-v1", "TSP-v1", "Snake-v1", "Cleaner-v0", "Maze-v0", "Play2048-v1"]
)
def test_maskable_ppo_trains_and_follows_the_mask(task):
    envs = EnvPoolVecEnv(task, 4, seed=0)
    policy = "MlpPolicy" if envs.observation_space.shape else "MultiInputPolicy"
    model = MaskablePPO(policy, envs, n_steps=8, batch_size=32, n_epochs=1, seed=0).learn(32)
    obs = envs.reset()
    for _ in range(10):
        masks = envs.action_masks()
        actions = model.predict(obs, action_masks=masks)[0].reshape(4, -1, 1)
        assert np.take_along_axis(masks.reshape(*actions.shape[:2], -1), actions, 2).all()
        obs = envs.step(actions.reshape(4, *envs.action_space.shape))[0]


def test_the_doctor_finds_nothing():
    report = diagnose(
        lambda: EnvPoolVecEnv("Snake-v1", 2, max_episode_steps=5), checks=["autoreset", "seeding"]
    )
    assert report.ok and {"autoreset", "final-observation", "seeding"} <= set(report.passed)


def test_bad_use_is_refused_and_it_goes_on():
    envs = EnvPoolVecEnv("Minesweeper-v0", 2, seed=0)
    with pytest.raises(RuntimeError, match="reset"):
        envs.action_masks()
    envs.set_options({"level": 1})
    with pytest.raises(ValueError, match="no options"):
        envs.reset()
    envs.reset()
    with pytest.raises(SpaceError, match="mask of combinations"):
        envs.action_masks()
    with pytest.raises(RuntimeError, match="step_async"):
        envs.step_wait()
    with pytest.raises(ValueError, match="99"):
        envs.step(np.array([[0, 99], [0, 0]]))
    assert envs.step(np.zeros((2, 2), int))[1].shape == (2,)
