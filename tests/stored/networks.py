"""The scripts behind the stored networks. Later releases run them unchanged, and then load."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, OneOf, Sequence, Text
from ray.rllib.algorithms.tqc import TQCConfig
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.discrete import DiscreteActor
from tianshou.utils.torch_utils import policy_within_training_step
from torch.nn import Tanh

from rl_bridges import Codec
from rl_bridges.nn import SpaceEncoder
from rl_bridges.wrappers import FlattenObservation
from rllib_ext import use_spaces
from tests.rllib_ext.spaces.support import small
from tests.spaces.catalogue import sample
from tests.stored.contents import MAX_LEN, SIZES
from tianshou_ext import SpaceNet

PLACE, GRID = Box(-90, 90, (2,)), Box(0, 30, (5, 6, 2))
SPACES = {
    "lists": Dict(
        me=PLACE, foes=Sequence(Dict(at=PLACE, bag=Sequence(Discrete(3)))), keys=Sequence(Discrete(3))
    ),
    "numbers": Dict(far=Box(900, 1100, (2,)), bytes=Box(0, 255, (3,), np.uint8), flags=MultiBinary(2)),
    "grids": Dict(board=GRID, depth=Box(0, 5000, (16, 16, 1), np.uint16), seen=Sequence(GRID)),
    "large discrete": Dict(clock=Discrete(4100), grid=GRID),
    "others": Dict(
        map=Graph(PLACE, Box(0, 50, (1,))), say=Text(3, charset="ab"), either=OneOf([PLACE, Sequence(PLACE)])
    ),
}
# By name: the space, the kind and the hidden sizes.
ENCODERS = {name: (name, "set", [2]) for name in SPACES} | {
    "attention": ("lists", "attention", [3, 2]),
    "no mlp": ("lists", "set", []),
}


def encoder(name):
    space, kind, hidden_sizes = ENCODERS[name]
    return SpaceEncoder(
        Codec(SPACES[space], MAX_LEN), kind, hidden_sizes=hidden_sizes, activation=Tanh, **SIZES
    )


def observations(space):
    values = [sample(SPACES[space], np.random.default_rng(seed)) for seed in range(4)]
    return Codec(SPACES[space], MAX_LEN).flatten_batch(values)


class Sampled(gym.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = (
            SPACES[config["space"]],
            config.get("actions", Discrete(2)),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return sample(self.observation_space, self.np_random), {}

    def step(self, action):
        return self.reset()[0], float(np.sum(action)), self.np_random.random() < 0.2, False, {}


def tianshou_dqn():
    net = SpaceNet(Codec(SPACES["grids"], MAX_LEN), hidden_sizes=[2], activation=Tanh, **SIZES)
    model = DiscreteActor(preprocess_net=net, action_shape=2, softmax_output=False)
    policy = DiscreteQLearningPolicy(model=model, action_space=Discrete(2))
    return DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-4), target_update_freq=1)


def update(algorithm):
    envs = DummyVectorEnv([lambda: FlattenObservation(Sampled({"space": "grids"}), MAX_LEN)])
    collector = Collector(algorithm, envs, VectorReplayBuffer(16, 1))
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=8, reset_before_collect=True)
        algorithm.update(buffer=collector.buffer, sample_size=8)


def rllib_run(space, config=None, actions=None, **model):
    config = small(config, env=Sampled, space=space, actions=actions or Discrete(2))
    return config.rl_module(model_config={"fcnet_hiddens": [3, 2], **model})


def mlp_with_layer_norm():
    return use_spaces(rllib_run("numbers", fcnet_use_layernorm=True))


def linear_mlp():
    return use_spaces(rllib_run("numbers", fcnet_activation="linear"))


def mlp_on_one_hots():
    return use_spaces(rllib_run("large discrete", fcnet_hiddens=[2]))


def ignored_layer_norm():
    config = rllib_run("lists", fcnet_use_layernorm=True)
    return use_spaces(config, max_len=MAX_LEN, encoder="attention", encoder_kwargs=SIZES)


def tqc(**keywords):
    config = TQCConfig().training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=4)
    config = rllib_run("lists", config, Box(-1, 1, (1,)), fusionnet_hiddens=[2], head_fcnet_hiddens=[])
    return use_spaces(config.env_runners(rollout_fragment_length=8), max_len=MAX_LEN, **keywords)


RUNS = {
    run.__name__: run for run in (mlp_with_layer_norm, linear_mlp, mlp_on_one_hots, ignored_layer_norm, tqc)
}
# Since 0.2 these get the encoder at its default sizes, which other runs store in far fewer bytes.
RUNS_OF_FORMAT_1 = ("mlp_on_one_hots", "tqc")
