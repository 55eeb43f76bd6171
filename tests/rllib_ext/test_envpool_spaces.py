"""use_envpool and BatchedEnvRunner together with use_spaces."""

import copy

import envpool
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

from rl_bridges import Codec
from rllib_ext import (
    BatchedEnvRunner,
    FlattenObservations,
    ValidateObservations,
    get_codec,
    use_envpool,
    use_spaces,
)
from tests.rllib_ext.runner.support import Wander, assert_same_as_stock, small_config
from tests.rllib_ext.spaces.support import built

DICT_TASKS = ["MiniGrid-Empty-5x5-v0", "FetchReach-v4", "CartpoleBalance-v1"]
SAMPLES = [{"num_timesteps": 30}, {"num_timesteps": 1}, {"num_timesteps": 30}, {"num_episodes": 2}]


def composed(task, pool_first, pool_options=(), **space_options):
    config = small_config(env=None)
    steps = [
        lambda: use_envpool(config, task, num_envs=2, max_episode_steps=12, **dict(pool_options)),
        lambda: use_spaces(config, **space_options),
    ]
    for step in steps if pool_first else reversed(steps):
        step()
    return config


@pytest.mark.parametrize("pool_first", [True, False])
@pytest.mark.parametrize("task", [*DICT_TASKS, "FrozenLake-v1"])
def test_tasks_train_in_either_order(local_ray, task, pool_first):
    config = composed(task, pool_first, normalize=True)
    algorithm = config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1).build_algo()
    result = algorithm.train()
    assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
    assert result["env_runners"]["episode_len_max"] <= 12
    assert algorithm.env_runner.stock_loop_reason is None
    algorithm.stop()


@pytest.mark.parametrize("task", [*DICT_TASKS, "Jumanji/Tetris-v0"])
def test_episodes_hold_what_a_raw_pool_returns(task):
    runner = BatchedEnvRunner(config=composed(task, pool_first=False, layout="padded", validate=True))
    chunk = runner.sample(num_timesteps=10)[0]
    seed = runner.env.unwrapped.seeds[chunk.get_infos(0)["env_id"]]
    raw = envpool.make_gymnasium(task, num_envs=1, seed=seed, max_episode_steps=12)
    expected = [raw.reset()[0]]
    for action in chunk.get_actions():
        space = raw.action_space
        if isinstance(chunk.action_space, spaces.MultiDiscrete):
            action = space.low + action
        elif isinstance(space, spaces.Box):
            action = np.clip(
                space.low + (action + 1.0) * (space.high - space.low) / 2.0, space.low, space.high
            )
        expected.append(raw.step(action[None])[0])
    assert chunk.get_observations().keys() == expected[0].keys()
    for key, values in chunk.get_observations().items():
        np.testing.assert_array_equal(values, [step[key][0] for step in expected])


@pytest.mark.parametrize("task", DICT_TASKS)
def test_episodes_equal_the_stock_runners(task):
    assert_same_as_stock(composed(task, pool_first=True, normalize=True), SAMPLES)


@pytest.mark.parametrize("pool_first", [True, False])
def test_atari_stays_a_lone_image(pool_first):
    frames = []
    size = {"img_height": 42, "img_width": 42}
    alone = use_envpool(small_config(), "Pong-v5", num_envs=2, max_episode_steps=12, **size)
    for config in (alone, composed("Pong-v5", pool_first, size)):
        runner = BatchedEnvRunner(config=config)
        assert runner.stock_loop_reason is None
        runner.sample(num_timesteps=2)
        frames.append(runner.sample(num_timesteps=2, force_reset=True)[0].get_observations(0))
    assert frames[1].shape == (42, 42, 4)
    np.testing.assert_array_equal(*frames)


@pytest.mark.parametrize("config_class", [PPOConfig, DQNConfig])
def test_a_network_learns_from_bytes_as_it_would_from_floats(local_ray, config_class):
    """A connector of the user's gets floats."""
    weights = []
    for connector in (None, lambda *_: ValidateObservations()):
        config = use_envpool(config_class(), "Pong-v5", num_envs=2, img_height=24, img_width=24)
        config.env_runners(num_env_runners=0, rollout_fragment_length=8).debugging(seed=0)
        config.rl_module(model_config={"conv_filters": [[2, 8, 8]], "head_fcnet_hiddens": [], "epsilon": 0.5})
        config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
        config.training(train_batch_size_per_learner=16, minibatch_size=16, num_epochs=1)
        config.num_steps_sampled_before_learning_starts = 0
        if connector:
            config.env_runners(env_to_module_connector=connector)
        with built(config) as algorithm:
            before = copy.deepcopy(algorithm.get_module().get_state())
            algorithm.train()
            weights.append(algorithm.get_module().get_state())
            frame = algorithm.env_runner.sample(num_timesteps=2)[0].get_observations(0)
        assert frame.dtype == (np.float32 if connector else np.uint8)
        assert any((before[name] != weight).any() for name, weight in weights[-1].items())
    for name, weight in weights[0].items():
        np.testing.assert_allclose(weight, weights[1][name], atol=1e-6)


def test_a_checkpoint_keeps_pool_and_codec(local_ray, tmp_path):
    config = composed("FetchReach-v4", pool_first=True, normalize=True)
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    algorithm = config.evaluation(evaluation_interval=1, evaluation_duration=2).build_algo()
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    algorithm.stop()
    restored = Algorithm.from_checkpoint(str(tmp_path))
    assert restored.train()["evaluation"]["env_runners"]["episode_len_max"] == 12
    assert set(get_codec(restored).space) == {"achieved_goal", "desired_goal", "observation"}
    restored.stop()


class Crowd(gym.Env):
    """Observations and actions of varying length. Each info holds the observation as it was made."""

    item = spaces.Dict(kind=spaces.Discrete(3), place=spaces.Box(-1, 1, (2,)))
    observation_space = spaces.Dict(clock=spaces.Box(0, 9, (1,)), others=spaces.Sequence(item))
    action_space = spaces.Sequence(spaces.Discrete(4))

    def __init__(self, config=None):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        observation, info = self.observe()
        return observation, float(sum(action)), self.np_random.random() < 0.1, self.steps == 9, info

    def observe(self):
        random = self.np_random
        others = tuple(
            {"kind": random.integers(3), "place": random.uniform(-1, 1, 2).astype(np.float32)}
            for _ in range(random.integers(6))
        )
        return {"clock": np.float32([self.steps]), "others": others}, {"made": others}


@pytest.mark.parametrize(
    "options", [{}, {"layout": "padded", "normalize": True}, {"normalize": True, "validate": True}]
)
def test_a_variable_length_env_equals_the_stock_runner(options):
    assert_same_as_stock(use_spaces(small_config(Crowd), max_len=5, action_max_len=3, **options), SAMPLES)


def test_variable_length_observations_arrive_whole():
    config = use_spaces(small_config(Crowd), max_len=5, action_max_len=3)
    codec = Codec(Crowd.observation_space, max_len=5)
    for chunk in BatchedEnvRunner(config=config).sample(num_timesteps=80):
        for flat, info in zip(chunk.get_observations(), chunk.get_infos(), strict=True):
            np.testing.assert_equal(list(codec.unflatten(flat)["others"]), list(info["made"]))


def test_our_connectors_alone_run_batched():
    config = small_config(
        Wander, env_to_module_connector=lambda *_: [ValidateObservations(), FlattenObservations()]
    )
    assert_same_as_stock(config, SAMPLES)
