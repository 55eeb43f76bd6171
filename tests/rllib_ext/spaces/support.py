"""Envs whose observations prove their own correctness, and a spy on what reaches a module."""

from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Tuple
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.models.base import Encoder
from ray.rllib.utils.spaces.repeated import Repeated

from rl_bridges.nests import map_arrays
from tests.spaces.catalogue import ENTITY, sample
from tests.spaces.oracle import assert_same, leaves, reference_flatten

LISTS = Dict(ids=Sequence(Discrete(5)), others=Repeated(ENTITY, 3))
WITH_IMAGE = Dict(ids=Sequence(Discrete(5)), view=Box(0, 255, (6, 8, 3), np.uint8))
EPISODE_LENGTH = 6
KEYS = 2**24  # a key divided by this is exact in float32, and small enough to learn from


def keyed(body):
    return Dict(body=body, key=Box(0, 1, ()))


def observation_for(space, key):
    return {
        "body": sample(space["body"], np.random.default_rng(int(key))),
        "key": np.array(key / KEYS, np.float32),
    }


class KeyedEnv(gym.Env):
    """An observation's body follows from its key, which counts up in an episode. The reward is key % 3."""

    def __init__(self, config=None):
        config = config or {}
        self.observation_space = keyed(config.get("body", LISTS))
        self.action_space = config.get("actions", Discrete(2))
        self.fails_after, self.received = config.get("fails_after"), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.key = 100 * int(self.np_random.integers(1, 2**16))
        return observation_for(self.observation_space, self.key), {}

    def step(self, action):
        self.received.append(action)
        if len(self.received) == self.fails_after:
            raise ConnectionError("the simulator died")
        reward = float(self.key % 3)
        self.key += 1
        return (
            observation_for(self.observation_space, self.key),
            reward,
            self.key % 100 == EPISODE_LENGTH,
            False,
            {},
        )


class RaggedCartPole(gym.ObservationWrapper):
    """CartPole's state in nested parts, beside lists that follow from it."""

    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = Dict(
            cart=Dict(side=Discrete(2), x=Box(-5, 5, ())),
            rates=Tuple([Box(-np.inf, np.inf, (1,)), Box(-np.inf, np.inf, (2,))]),
            repeated=Repeated(Box(-np.inf, np.inf, (1,)), 2),
            sequence=Sequence(Discrete(5)),
        )

    @staticmethod
    def observation(state):
        rng = np.random.default_rng(state.view(np.uint32))
        return {
            "sequence": tuple(rng.integers(5, size=rng.integers(5))),
            "cart": {"side": np.int64(state[0] > 0), "x": np.array(state[0])},
            "rates": (state[1:2], state[2:]),
            "repeated": [state[i : i + 1] for i in range(rng.integers(3))],
        }


def small(config=None, env=KeyedEnv, **env_config):
    config = config or PPOConfig().training(train_batch_size_per_learner=48, minibatch_size=24, num_epochs=1)
    config.environment(env, env_config=env_config).env_runners(num_env_runners=0).debugging(seed=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    return config.rl_module(model_config={"fcnet_hiddens": [16]})


@contextmanager
def built(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


class Spy:
    """Keeps every observation that an encoder in this process is given, by whether it is for learning."""

    hook = None
    acting, learning = [], []

    @classmethod
    def start(cls, **_):
        cls.acting, cls.learning = [], []
        cls.hook = cls.hook or torch.nn.modules.module.register_module_forward_pre_hook(cls.record)

    @classmethod
    def stop(cls):
        cls.hook.remove()
        cls.hook = None

    @classmethod
    def record(cls, module, inputs):
        if isinstance(module, Encoder) and "obs" in inputs[0]:
            batch = map_arrays(lambda tensor: tensor.numpy().copy(), inputs[0]["obs"])
            (cls.learning if torch.is_grad_enabled() else cls.acting).extend(rows(batch))


def rows(batch):
    if isinstance(batch, np.ndarray):
        return list(batch.reshape(-1, batch.shape[-1]))
    return [map_arrays(lambda array, i=i: array[i], batch) for i in range(len(leaves(batch)[0]))]


def keys_of(observations, codec):
    """Check that each encoded observation is the one that its key stands for, and return the keys."""
    assert len(observations)
    keys = []
    for encoded in observations:
        if isinstance(encoded, dict):
            keys.append(float(encoded["key"]) * KEYS)
            assert_same(codec.unpad(encoded), observation_for(codec.space, keys[-1]))
        else:
            keys.append(float(encoded[-1]) * KEYS)
            assert encoded.tolist() == reference_flatten(codec.space, observation_for(codec.space, keys[-1]))
    return np.array(keys)


def check_episodes(episodes, codec):
    assert episodes
    for episode in episodes:
        keys = keys_of([episode.get_observations(t) for t in range(len(episode) + 1)], codec)
        assert (np.diff(keys) == 1).all()
        assert list(episode.get_rewards()) == list(keys[:-1] % 3)
