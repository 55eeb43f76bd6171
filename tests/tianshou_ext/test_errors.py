"""A newcomer's mistakes get a message that names the fix."""

import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor

from rl_bridges import Codec, SpaceError
from rl_bridges.wrappers import PadObservation
from tests.auction import Auction
from tests.masked import keywords_for, strict_env
from tianshou_ext import BatchedCollector, EnvPoolVectorEnv, SpaceNet, use_spaces


def make_env():
    return strict_env({"case": "pointer"})


def collect(model, envs):
    policy = DiscreteQLearningPolicy(model=model, action_space=envs.action_space[0])
    BatchedCollector(policy, envs).collect(n_step=2, reset_before_collect=True)


def test_a_dict_pool_without_use_spaces():
    with pytest.raises(Exception, match="use_spaces"):
        collect(Net(state_shape=4, action_shape=4), EnvPoolVectorEnv.make("Snake-v1", 2))


@pytest.mark.parametrize("make", [Auction, lambda: DummyVectorEnv([Auction])])
def test_a_raw_petting_zoo_env(make):
    with pytest.raises(TypeError, match="PlayersVectorEnv"):
        use_spaces(make())


@pytest.mark.parametrize("arguments", [(), (8,)])
def test_a_name_in_place_of_a_pool(arguments):
    with pytest.raises(TypeError, match=r"EnvPoolVectorEnv\.make\("):
        EnvPoolVectorEnv("CartPole-v1", *arguments)


def test_space_net_without_its_wrapper():
    envs = DummyVectorEnv([make_env] * 2)
    net = SpaceNet(Codec(envs.observation_space[0], max_len=4))
    with pytest.raises(SpaceError, match="use_spaces"):
        collect(DiscreteActor(preprocess_net=net, action_shape=4), envs)


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_space_net_with_an_action_shape_as_a_model(layout):
    envs = use_spaces(DummyVectorEnv([make_env] * 2), layout=layout, **keywords_for("pointer"))
    with pytest.raises(SpaceError, match=r"make_algorithm\(DQN"):
        collect(SpaceNet(envs.codec, action_shape=4), envs)


@pytest.mark.parametrize("options", [{"layout": "flat"}, {"layout": "padded", "normalize": True}, None])
def test_space_net_from_an_encoded_space(options):
    if options is None:
        space = PadObservation(make_env(), max_len=4).observation_space
    else:
        space = use_spaces(
            DummyVectorEnv([make_env]), **keywords_for("pointer"), **options
        ).observation_space[0]
    with pytest.warns(UserWarning, match=r"envs\.codec"):
        SpaceNet(Codec(space))


@pytest.mark.filterwarnings("error")
def test_no_warning_where_no_list_is_hidden():
    SpaceNet(Codec(use_spaces(EnvPoolVectorEnv.make("CartPole-v1", 1)).observation_space[0]))
    SpaceNet(Codec(Dict(mask=Box(0, 1, (3,)), values=Sequence(Discrete(2))), max_len=2))
