"""VectorEnvNormObs over encoded observations, and over numbers that are not finite."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from tianshou import env as stock

from rl_bridges import SpaceError
from rl_bridges.wrappers import FlattenObservation, PadObservation
from tests.life_cycle import Reference, flat_rows
from tests.spaces.catalogue import MAX_LEN
from tests.spaces.envs import SampledEnv
from tests.stored.contents import Yard
from tianshou_ext import SpaceNet, VectorEnvNormObs
from tianshou_ext._columns import from_rows, take

SPACE = Yard().observation_space


def wrapped(wrapper):
    return gym.wrappers.TimeLimit(wrapper(SampledEnv(SPACE), MAX_LEN), 99)


@pytest.mark.parametrize("vector_env", [stock.DummyVectorEnv, stock.SubprocVectorEnv])
@pytest.mark.parametrize("wrapper", [FlattenObservation, PadObservation])
def test_only_real_items_are_standardised_and_masks_stay_exact(wrapper, vector_env):
    envs, reference = VectorEnvNormObs(vector_env([lambda: wrapped(wrapper)] * 4)), Reference(SPACE, True)
    envs.seed(0)
    for _ in range(6):
        obs, infos = envs.reset()
        raw = [SampledEnv(SPACE).observed(info["key"]) for info in infos]
        np.testing.assert_allclose(
            flat_rows(SPACE, from_rows(obs)), reference.running_inputs([raw]), atol=1e-4
        )
    envs.close()
    statistics, encode = pickle.loads(pickle.dumps(envs.get_obs_rms())), wrapped(wrapper).env.observation
    np.testing.assert_equal(statistics.norm(encode(raw[0])), take(from_rows(obs), 0))
    masses = np.mean(reference.shown["crates", "mass"], 0)
    np.testing.assert_allclose(statistics["crates"]["values"]["mass"].mean, masses, rtol=1e-5)


def test_mean_and_var_of_the_flat_layout_can_be_copied_by_hand():
    training, test = (
        VectorEnvNormObs(
            stock.DummyVectorEnv([lambda: wrapped(FlattenObservation)] * 8), update_obs_rms=update
        )
        for update in (True, False)
    )
    expected = training.reset(seed=3)[0]
    test.obs_rms.mean, test.obs_rms.var = training.obs_rms.mean, training.obs_rms.var
    np.testing.assert_allclose(test.reset(seed=3)[0], expected, atol=1e-5)


def test_the_encoder_refuses_what_tianshous_own_wrapper_makes_of_masks():
    envs = stock.VectorEnvNormObs(stock.DummyVectorEnv([lambda: wrapped(FlattenObservation)] * 8))
    envs.seed(0)
    with pytest.raises(SpaceError, match="mask of zeros and ones"):
        SpaceNet(wrapped(FlattenObservation).env.codec)(envs.reset()[0])


def test_an_infinity_leaves_the_numbers_beside_it_standardised():
    statistics = VectorEnvNormObs(stock.DummyVectorEnv([lambda: gym.make("CartPole-v1")])).get_obs_rms()
    for batch in ([[400, np.inf], [600, np.inf]], [[400, 2], [600, 4]]):
        statistics.update(np.float32(batch))
    np.testing.assert_allclose(
        statistics.norm(np.float32([[500, np.inf], [700, 1]])), [[0, 10], [2, -2]], atol=1e-5
    )
