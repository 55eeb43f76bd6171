import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text

from rl_bridges import SpaceError, contains
from rl_bridges.wrappers import FlattenObservation, PadAction, PadObservation
from tests.spaces.catalogue import MAX_LEN, RAGGED, SPACES
from tests.spaces.envs import SampledEnv
from tests.spaces.oracle import assert_same, reference_flatten


@pytest.mark.parametrize("name", SPACES)
def test_observations_are_what_the_env_returned(name):
    raw = SampledEnv(SPACES[name])
    padded, flat = PadObservation(raw, MAX_LEN), FlattenObservation(raw, MAX_LEN)
    for observation, *_, info in (padded.reset(seed=0), padded.step(0)):
        assert observation in padded.observation_space
        assert_same(padded.codec.unpad(observation), raw.observed(info["key"]))
    for observation, *_, info in (flat.reset(seed=0), flat.step(0)):
        assert observation in flat.observation_space
        assert observation.tolist() == reference_flatten(raw.observation_space, raw.observed(info["key"]))


def test_text_and_lists_cross_shared_memory():
    space = Dict(say=Text(5), others=RAGGED["entities"])
    envs = gym.vector.AsyncVectorEnv([lambda: FlattenObservation(SampledEnv(space))] * 2)
    for batch, *_, infos in (envs.reset(seed=0), envs.step(np.zeros(2, int))):
        expected = [reference_flatten(space, SampledEnv(space).observed(key)) for key in infos["key"]]
        assert batch.tolist() == expected
    envs.close()


@pytest.mark.parametrize("name", [name for name in RAGGED if "graph" not in name])
def test_every_padded_action_reaches_the_env_as_a_valid_one(name):
    env = PadAction(SampledEnv(Discrete(2), RAGGED[name]), MAX_LEN)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(20):
        env.step(env.action_space.sample())
    assert all(contains(RAGGED[name], action) for action in env.unwrapped.actions)


def test_the_env_gets_the_items_whose_mask_is_set():
    env = PadAction(SampledEnv(Discrete(2), Sequence(Box(1, 9, ()))), 3)
    env.reset()
    env.step({"mask": [1, 0, 1], "values": [4, 5, 6]})
    env.step(env.codec.pad([7]))
    assert env.unwrapped.actions == [(4, 6), (7,)]


def test_a_graph_action_is_refused():
    with pytest.raises(SpaceError, match="Graph cannot be part of a padded action"):
        PadAction(SampledEnv(Discrete(2), RAGGED["graph"]), 3)
