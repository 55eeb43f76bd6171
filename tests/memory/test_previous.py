"""With previous=True the network gets each step's own previous action and reward, wherever it runs."""

import pickle

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.algorithms.ppo import PPOConfig
from tianshou.data import Collector
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy, SpaceError
from rl_bridges.roles import PerItem
from tests.export.support import shaken
from tests.masks.envs import CASES, Counter
from tests.packed.support import algorithm_for, config_for
from tests.rllib_ext.spaces.support import built
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, PlayersVectorEnv, VectorReplayBuffer


class Dial(gym.Env):
    observation_space, action_space = Box(0, 9, (1,)), Dict(turn=Box(2, 3, (1,)), way=Discrete(3, start=-1))

    def __init__(self, config=None):
        self.time = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([self.time]),
            float(10 * action["way"] + action["turn"][0]),
            self.time == 3,
            False,
            {},
        )


def assert_true_to_dial(codec, rows):
    steps = [codec.unflatten(row) for row in rows]
    for step in steps:
        (time,), previous = step["now"], step["previous"]
        paid = 10 * previous["action"]["way"] + previous["action"]["turn"][0]
        assert (previous["is_first"], previous["reward"]) == (time == 0, pytest.approx(paid if time else 0))
    assert len({float(step["previous"]["reward"]) for step in steps}) > 3


def assert_true_to_cart_pole(codec, rows, actions, are_first):
    previous = [codec.unflatten(row)["previous"] for row in rows]
    found = [(one["is_first"], one["action"], one["reward"]) for one in previous]
    assert found == [(1, 0, 0) if first else (0, a, 1) for a, first in zip(actions, are_first, strict=True)]
    assert sum(are_first) > 2


@pytest.mark.parametrize("cls", [Collector, BatchedCollector])
def test_tianshous_buffer_has_them(cls):
    envs = pickle.loads(
        cloudpickle.dumps(tianshou_ext.use_spaces(DummyVectorEnv([Dial] * 2), previous=True, validate=True))
    )
    cls(algorithm_for(envs), envs, buffer := VectorReplayBuffer(20, 2)).collect(20, reset_before_collect=True)
    assert_true_to_dial(envs.codec, [*buffer.obs, *buffer.obs_next])
    pool = tianshou_ext.use_spaces(
        EnvPoolVectorEnv.make("CartPole-v1", 2, 0, max_episode_steps=4), previous=True
    )
    cls(algorithm_for(pool), pool, buffer := VectorReplayBuffer(20, 2)).collect(20, reset_before_collect=True)
    before = buffer.prev(rows := np.arange(20))
    assert_true_to_cart_pole(pool.codec, buffer.obs, buffer.act[before], before == rows)
    pool.close()


@pytest.mark.usefixtures("local_ray")
def test_rllibs_episodes_have_them():
    def episodes_of(config):
        config = rllib_ext.use_spaces(config.env_runners(num_envs_per_env_runner=2), previous=True)
        runner = rllib_ext.BatchedEnvRunner(config=config)
        episodes, codec = (
            runner.sample(num_timesteps=24),
            rllib_ext.get_codec(runner.module.observation_space),
        )
        runner.stop()
        return codec, episodes, [row for one in episodes for row in one.get_observations()]

    codec, _, rows = episodes_of(PPOConfig().environment(Dial))
    assert_true_to_dial(codec, rows)
    codec, episodes, rows = episodes_of(
        rllib_ext.use_envpool(PPOConfig(), "CartPole-v1", num_envs=2, max_episode_steps=4)
    )
    actions = [action for one in episodes for action in (None, *one.get_actions())]
    assert_true_to_cart_pole(codec, rows, actions, [action is None for action in actions])


def play(policy, config, seed=0):
    """Gives the actions of two episodes."""
    env, actions = Counter(config), []
    for episode in range(2):
        (obs, info), reward, is_over = env.reset(seed=seed + episode), None, False
        policy.reset()
        while not is_over:
            actions.append(int(policy(obs, info, reward)))
            obs, reward, is_over, _, info = env.step(actions[-1])
    return actions


@pytest.mark.usefixtures("local_ray")
def test_an_lstm_with_a_mask_is_served_and_exported_as_it_was_trained(tmp_path):
    env_config, keywords = CASES["a function for Rows"]
    config = config_for(PPOConfig, None, use_lstm=True, lstm_cell_size=4, max_seq_len=3)
    config.env, config.env_config = Counter, env_config
    config.evaluation(evaluation_interval=9, evaluation_config={"explore": False})
    with built(rllib_ext.use_spaces(config, **keywords, previous=True, normalize=True)) as algorithm:
        algorithm.train()
        shaken(algorithm.learner_group._learner.module["default_policy"], 1)
        checkpoint = algorithm.save_to_path(str(tmp_path / "checkpoint"))
    rllib_ext.export_policy(checkpoint, tmp_path / "policy")
    live, exported = (
        rllib_ext.load_policy(checkpoint),
        ExportedPolicy(tmp_path / "policy", action_mask=keywords["action_mask"]),
    )
    for n in (6, 12):
        assert play(live, {"n": n}) == play(exported, {"n": n})
    obs, info = Counter({}).reset(seed=0)
    for policy in live, exported:
        with pytest.raises(SpaceError, match=r"Call policy\(obs, info, reward\)"):
            policy(obs, info)
        with pytest.raises(ValueError, match="holds the actions of 1 episodes, but got 2"):
            policy.batch([obs] * 2, [info] * 2, [0, 0])
        assert policy(obs, info, 1.0) in info["legal"]


def test_what_cannot_have_them_is_named():
    class Painter(Dial):
        observation_space, action_space = Sequence(Discrete(2)), Sequence(Discrete(2))

    with pytest.raises(SpaceError, match="needs an action of one shape"):
        tianshou_ext.use_spaces(
            DummyVectorEnv([Painter]), previous=True, action_roles=PerItem(""), action_mask=False
        )
    with pytest.raises(SpaceError, match="is for one agent"):
        tianshou_ext.use_spaces(PlayersVectorEnv.make("TicTacToe-v1", 1), previous=True)
    envs = tianshou_ext.use_spaces(DummyVectorEnv([Dial]), previous=True)
    with pytest.raises(SpaceError, match=r"Pass previous=\[\(action, reward\)"):
        envs.bridge.observe([np.zeros(1)])
