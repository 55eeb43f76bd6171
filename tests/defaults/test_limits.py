"""What cannot be honoured is refused at once, by name."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from tianshou.algorithm import DQN, PPO, SAC

import rllib_ext
from rl_bridges import SpaceError
from rl_bridges.roles import Ignore, IndexOf, Rows, Tokens
from tests.defaults.support import Scripted, scripted_envs
from tests.rllib_ext.spaces.support import small
from tianshou_ext import SpaceNet, make_algorithm

pytestmark = pytest.mark.usefixtures("local_ray")

HUGE = {
    "integers": ({"actions": Box(0, 65535, (1000,), np.int32)}, None, "65,536,000"),
    "one choice": ({"actions": Discrete(10**9)}, None, "1,000,000,000"),
    "one choice with a mask": ({"actions": Discrete(10**9)}, "info.open", "1,000,000,000"),
    "joint": (
        {"actions": MultiDiscrete([10] * 7), "observations": Dict(open=MultiBinary([10] * 7))},
        "obs.open",
        "10,000,000",
    ),
}


@pytest.mark.parametrize("name", HUGE)
def test_too_many_logits_are_refused(name):
    config, mask, count = HUGE[name]
    with pytest.raises(SpaceError, match=f"needs {count} logits, and the limit is"):
        make_algorithm(PPO, scripted_envs(config, action_mask=mask))
    with pytest.raises(SpaceError, match=f"needs {count} logits, and the limit is"):
        rllib_ext.use_spaces(small(env=Scripted, **config), action_mask=mask).build_algo()


def test_components_that_are_filled_up_beside_a_pointer_have_a_limit():
    config = {"actions": MultiDiscrete([2] * 5000 + [5000]), "observations": Dict(x=Box(0, 1, (5000, 1)))}
    with pytest.raises(SpaceError, match="needs 25,005,000 logits, and the limit is"):
        scripted_envs(config, roles={"all": Rows("x")}, action_roles={5000: IndexOf("all")})


@pytest.mark.parametrize("name", ["normalize", "validate"])
def test_a_flag_must_be_true_or_false(name):
    for use in (
        lambda **flags: rllib_ext.use_spaces(small(), **flags),
        lambda **flags: scripted_envs({}, **flags),
    ):
        with pytest.raises(TypeError, match=f"{name}: expected True or False, found 'false'"):
            use(**{name: "false"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_sizes", 64),
        ("hidden_sizes", [6.5]),
        ("activation", "relu"),
        ("activation", torch.nn.ReLU()),
        ("activation", torch.relu),
        ("conv_activation", "tanh"),
        ("layer_norm", "no"),
        ("width", "64"),
        ("initializer", "orthogonal"),
        ("conv_filters", 16),
        ("hidden_size", [64]),
    ],
)
def test_a_wrong_keyword_of_the_encoder_is_named(name, value):
    envs = scripted_envs({})
    for call in (
        lambda: rllib_ext.use_spaces(small(), encoder_kwargs={name: value}),
        lambda: make_algorithm(PPO, envs, encoder_kwargs={name: value}),
        lambda: make_algorithm(PPO, envs, encoder=None, encoder_kwargs={name: value}),
        lambda: SpaceNet(envs.codec, **{name: value}),
    ):
        with pytest.raises((TypeError, SpaceError), match=name):
            call()


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (PPO, {"optim": 1e-3}),
        (SAC, {"critic_optim": torch.optim.Adam}),
        (PPO, {"value_clip": "False"}),
        (PPO, {"policy_kwargs": 0.1}),
    ],
)
def test_a_wrong_keyword_of_the_algorithm_is_named(cls, keywords):
    with pytest.raises(TypeError, match=f"^{next(iter(keywords))}: expected"):
        make_algorithm(cls, scripted_envs({}), **keywords)


@pytest.mark.parametrize(("role", "normalize"), [(Ignore(), True), (Tokens(), False)])
def test_a_role_that_nothing_would_follow_is_refused(role, normalize):
    config, keywords = (
        {"observations": Dict(a=Discrete(2), b=Discrete(2))},
        {"roles": {"a": role}, "normalize": normalize},
    )
    with pytest.raises(SpaceError, match=r"roles\['a'\].*needs an encoder"):
        rllib_ext.use_spaces(small(env=Scripted, **config), encoder=None, **keywords)
    with pytest.raises(SpaceError, match=r"roles\['a'\].*needs an encoder"):
        make_algorithm(
            PPO, scripted_envs(config | {"observe": lambda _: {"a": 0, "b": 0}}, **keywords), encoder=None
        )


def test_recorded_episodes_cannot_be_normalised(tmp_path):
    with pytest.raises(ValueError, match="do not hold the statistics"):
        rllib_ext.use_spaces(small(), normalize=True).offline_data(output=str(tmp_path))
    with pytest.raises(ValueError, match="do not hold the statistics"):
        rllib_ext.use_spaces(BCConfig().offline_data(input_=[str(tmp_path)]), normalize=True)


def test_an_error_does_not_print_a_whole_space():
    config = {"actions": MultiDiscrete(np.arange(2, 900))}
    for call in (
        lambda: make_algorithm(DQN, scripted_envs(config)),
        lambda: rllib_ext.use_spaces(small(DQNConfig(), Scripted, **config)).build_algo(),
    ):
        with pytest.raises(SpaceError, match="DQN cannot") as caught:
            call()
        assert len(str(caught.value)) < 300
