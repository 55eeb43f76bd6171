from functools import partial

import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import tianshou_ext
from tests.export.support import SMALL, shaken
from tests.packed.cases import Shop


def envs_of(make, n=6, count=2, **keywords):
    raw = DummyVectorEnv([partial(Shop, {"make": make, "n": n})] * count)
    raw.seed(0)
    return tianshou_ext.use_spaces(raw, **keywords)


def algorithm_for(envs, cls=PPO, **keywords):
    """Equal networks get equal weights."""
    torch.manual_seed(0)
    algorithm = tianshou_ext.make_algorithm(cls, envs, encoder_kwargs=SMALL, **keywords)
    return shaken(algorithm)


def assert_same_actions(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same_actions(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same_actions(*pair)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-4, strict=True)


def assert_same_update(found, expected):
    """Adam's first steps magnify the rounding of a gradient that is nearly zero."""
    assert expected.abs().max() > 2e-4
    assert ((found - expected).abs() > 2e-5).float().mean() < 0.01


def config_for(cls, make, n=6, **model):
    config = cls().environment(Shop, env_config={"make": make, "n": n}).debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=2, rollout_fragment_length=16)
    config.rl_module(model_config={"fcnet_hiddens": [16], "head_fcnet_hiddens": [], **model})
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    if hasattr(config, "replay_buffer_config"):
        return config.training(
            train_batch_size_per_learner=24, num_steps_sampled_before_learning_starts=0, lr=config.lr and 1e-3
        )
    return config.training(train_batch_size_per_learner=32, minibatch_size=16, num_epochs=1, lr=1e-3)
