"""A Simplex action is learnt, and the env gets true shares."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.utils.spaces.simplex import Simplex
from tianshou.algorithm import PPO, SAC
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, SpaceError, contains
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.roles import PerItem, Rows
from tests.defaults.support import received_in, scripted_envs
from tests.export.support import shaken, tianshou_actions
from tests.rllib_ext.spaces.support import built

WANTED = np.array([[0.7, 0.3, 0.0], [0.0, 0.2, 0.8]])
"""Equal shares miss these by 0.73 and 0.93 in all."""


class Budget(gym.Env):
    def __init__(self, config=None):
        self.observation_space, self.action_space = Discrete(2), Simplex((3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cue, {}

    def step(self, action):
        assert contains(self.action_space, action), action
        reward = 10 * (0.8 - np.abs(action - WANTED[self.cue]).sum())
        return self.reset()[0], reward, True, False, {}


def assert_learnt(actions):
    assert np.abs(np.array(actions) - WANTED).sum(1).max() < 0.25


def test_weights_become_shares_along_the_last_axis():
    shares = ActionMap(Simplex((3, 2)))([0.2, 0.6, 0, 0, -3, 7])
    np.testing.assert_allclose(shares, [[0.25, 0.75], [0.5, 0.5], [0, 1]])


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_tianshou_learns_them(cls):
    torch.manual_seed(0)
    np.random.seed(0)
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Budget] * 16))
    envs.seed(0)
    names = ["optim"] if cls is PPO else ["policy_optim", "critic_optim"]
    optimisers = {name: AdamOptimizerFactory(lr=5e-3) for name in names}
    algorithm = tianshou_ext.make_algorithm(cls, envs, encoder_kwargs={"hidden_sizes": [32]}, **optimisers)
    buffer = tianshou_ext.VectorReplayBuffer(128 if cls is PPO else 4096, 16)
    (collector := tianshou_ext.BatchedCollector(algorithm, envs, buffer)).reset()
    with policy_within_training_step(algorithm.policy):
        for _ in range(30):
            collector.collect(n_step=128)
            if cls is PPO:
                algorithm.update(buffer=buffer, batch_size=64, repeat=4)
            for _ in range(12 * (cls is SAC)):
                algorithm.update(buffer=buffer, sample_size=128)
    assert_learnt(tianshou_actions(algorithm.policy, envs.bridge, [0, 1]))


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("cls", [PPOConfig, SACConfig])
def test_rllib_learns_them(cls, tmp_path):
    config = (
        cls().environment(Budget).env_runners(num_env_runners=0, num_envs_per_env_runner=16).debugging(seed=0)
    )
    config.rl_module(model_config={"fcnet_hiddens": [32, 32], "fcnet_activation": "relu"}).training(
        train_batch_size_per_learner=128
    )
    if cls is PPOConfig:
        config.training(
            lr=2e-3, clip_param=0.2, minibatch_size=64, num_epochs=4, vf_clip_param=1e3, use_kl_loss=False
        )
    else:
        config.training(
            actor_lr=5e-3, critic_lr=5e-3, initial_alpha=0.2, num_steps_sampled_before_learning_starts=0
        )
        config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=160)
    with built(rllib_ext.use_batching(rllib_ext.use_spaces(config))) as algorithm:
        for _ in range(30):
            algorithm.train()
        assert_learnt(rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path))).batch([0, 1]))


def test_an_export_gives_shares_beside_a_masked_choice(tmp_path):
    actions = Dict(shares=Simplex((2, 3)), kind=Discrete(3))
    envs = scripted_envs({"actions": actions, "info": lambda step: {"action_mask": [0, 1, 1]}})
    policy = shaken(tianshou_ext.make_algorithm(PPO, envs), 3).policy
    for random in (True, False):
        tianshou_ext.BatchedCollector(policy, envs).collect(20, random=random, reset_before_collect=True)
    assert all(contains(actions, action) and action["kind"] for action in received_in(envs))
    tianshou_ext.export_policy(policy, tmp_path)
    observations, infos = (
        list(np.random.default_rng(0).normal(size=(20, 2))),
        [{"action_mask": [0, 1, 1]}] * 20,
    )
    served = ExportedPolicy(tmp_path).batch(observations, infos)
    for found, expected in zip(
        served, tianshou_actions(policy, envs.bridge, observations, infos), strict=True
    ):
        assert contains(actions, found)
        np.testing.assert_allclose(found["shares"], expected["shares"], atol=1e-4)


def test_shares_for_each_item_are_refused():
    config = {"actions": Simplex((3,)), "observations": Box(0, 1, (3, 2))}
    with pytest.raises(SpaceError, match="act in a Box of weights"):
        scripted_envs(config, roles={"all": Rows("")}, action_roles=PerItem("all"))
