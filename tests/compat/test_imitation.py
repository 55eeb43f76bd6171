import gymnasium as gym
import numpy as np
import pytest
import torch
from imitation.algorithms.bc import BC
from imitation.data import rollout
from imitation.data.wrappers import RolloutInfoWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from rl_bridges import diagnose
from rl_bridges.compat.sb3 import VecAlignObservation, VecEpisodeRecorder
from tests.compat.support import run_examples


def pong(n_envs=2, inner=lambda env: env):
    def wrap(env):
        return inner(gym.wrappers.TimeLimit(AtariWrapper(env), 25))

    return VecFrameStack(make_vec_env("PongNoFrameskip-v4", n_envs, seed=0, wrapper_class=wrap), 4)


@pytest.fixture(scope="module")
def expert():
    return PPO("CnnPolicy", pong(), seed=0, n_steps=8, batch_size=16)


def collect(expert, env, episodes=2):
    return rollout.rollout(expert, env, rollout.make_min_episodes(episodes), np.random.default_rng(0))


def repaired(env, space):
    return VecEpisodeRecorder(VecAlignObservation(env, space))


def test_each_fault_shows_without_its_repair(expert):
    with pytest.raises(ValueError, match="observation shape mismatch"):
        collect(expert, pong())
    with pytest.raises(KeyError, match="rollout"):
        collect(expert, VecAlignObservation(pong(), expert.observation_space))
    unstacked = collect(expert, VecAlignObservation(pong(inner=RolloutInfoWrapper), expert.observation_space))
    assert unstacked[0].obs.shape == (26, 84, 84, 1)


@pytest.mark.parametrize("inner", [lambda env: env, RolloutInfoWrapper], ids=["plain", "RolloutInfoWrapper"])
def test_trajectories_equal_a_replay_through_sb3s_own_transpose(expert, inner):
    (trajectory,) = collect(expert, repaired(pong(1, inner), expert.observation_space), episodes=1)
    replay = VecTransposeImage(pong(1))
    observations, rewards = [replay.reset()[0].copy()], []
    for action in trajectory.acts:
        obs, reward, done, (info,) = replay.step(np.array([action]))
        observations.append(info["terminal_observation"] if done[0] else obs[0].copy())
        rewards.append(reward[0])
    assert done[0]
    assert trajectory.obs.shape == (26, 4, 84, 84)
    np.testing.assert_array_equal(trajectory.obs, observations)
    np.testing.assert_array_equal(trajectory.rews, rewards)


def test_bc_trains_on_the_result(expert):
    env = repaired(pong(), expert.observation_space)
    data = rollout.flatten_trajectories(collect(expert, env))
    torch.manual_seed(0)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    policy = ActorCriticCnnPolicy(**spaces, lr_schedule=lambda _: 1e-3)
    trainer = BC(**spaces, demonstrations=data, policy=policy, batch_size=25, rng=np.random.default_rng(0))

    def log_likelihood():
        return policy.evaluate_actions(torch.tensor(data.obs), torch.tensor(data.acts))[1].mean().item()

    before = log_likelihood()
    trainer.train(n_epochs=5, progress_bar=False)
    assert log_likelihood() > before


def test_dict_observations_are_recorded_as_imitation_needs_them():
    class AsDict(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = gym.spaces.Dict(state=env.observation_space)

        def observation(self, observation):
            return {"state": observation}

    env = VecEpisodeRecorder(make_vec_env("CartPole-v1", 1, seed=0, wrapper_class=AsDict))
    (trajectory,) = collect(None, env, episodes=1)
    replay = gym.make("CartPole-v1")
    expected = [replay.reset(seed=0)[0], *(replay.step(action)[0] for action in trajectory.acts)]
    np.testing.assert_array_equal(trajectory.obs.get("state"), expected)


def test_the_doctor_names_the_fault_and_sees_it_gone(expert):
    space = expert.observation_space
    report = diagnose(pong, target_space=space, checks=[])
    (finding,) = (finding for finding in report.findings if finding.check == "target-space")
    assert "expected shape (4, 84, 84), found (84, 84, 4)" in finding.message
    assert "VecAlignObservation" in finding.fix
    report = diagnose(lambda: repaired(pong(), space), target_space=space, checks=[])
    assert report.ok, report
    assert "target-space" in report.passed


@pytest.mark.parametrize("make", [gym.make, lambda name: gym.vector.make(name, 2, asynchronous=False)])
def test_the_doctor_works_on_this_gymnasium(make):
    assert gym.__version__ == "0.29.1"
    report = diagnose(lambda: make("CartPole-v1"))
    assert report.ok, report
    assert set(report.not_run) <= {"target-space", "autoreset"}


def test_the_documented_example(tmp_path):
    assert "(4, 84, 84)" in run_examples("imitation", tmp_path)
