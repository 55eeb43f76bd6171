"""The scripts behind what releases store since 0.2: masks, roles, replay and exports. They never change."""

from ray.rllib.algorithms.dqn import DQNConfig
from tianshou.algorithm import DQN, PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from tests.masked import keywords_for, strict_env
from tests.rllib_ext.spaces.support import small

SIZES = {"width": 4, "hidden_sizes": [4]}
# The case of tests/masked.py, and the mask's source.
RLLIB = {"lstm": ("per item", "info"), "dqn": ("pointer among other choices", "obs")}
TIANSHOU = {PPO: ("in a Dict", "env"), DQN: ("pointer to a node", "obs")}


def rllib_config(name):
    case, source = RLLIB[name]
    config = DQNConfig() if name == "dqn" else None
    config = small(config, env=strict_env, case=case, source=source)
    if name == "dqn":
        config.training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=8)
        config.env_runners(rollout_fragment_length=24).rl_module(model_config={"head_fcnet_hiddens": [4]})
    else:
        config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4})
    rllib_ext.use_spaces(config, normalize=True, encoder_kwargs=SIZES, **keywords_for(case, source))
    return rllib_ext.use_batching(config)


def tianshou_envs(cls, **keywords):
    case, source = TIANSHOU[cls]
    envs = DummyVectorEnv([lambda: strict_env({"case": case, "source": source})] * 2)
    envs.seed(0)
    return tianshou_ext.use_spaces(envs, **keywords or {"normalize": True, **keywords_for(case, source)})


def tianshou_algorithm(cls, envs):
    return tianshou_ext.make_algorithm(cls, envs, encoder_kwargs=SIZES)
