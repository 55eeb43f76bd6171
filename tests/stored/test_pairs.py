"""Pointers that only summed their scores, and a network that did not read a list, act as they did in 0.2."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.algorithm import PPO
from tianshou.data import Batch
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges.upgrade import load_state
from tests.export.support import tianshou_actions
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built, small
from tests.stored import pairs
from tests.stored.opening import torch_load, upgraded
from tests.stored.test_choosing import update

FOLDER = Path(__file__).parent / "0.2.0" / "pairs"
EXPECTED = pickle.loads((FOLDER / "expected.pkl").read_bytes())
EXPECTED_OF_LOTS = pickle.loads((FOLDER / "expected_lots.pkl").read_bytes())
SUMMED = pairs.KEYWORDS | {"action_mask": "obs.fits:table"}


@pytest.mark.usefixtures("local_ray")
def test_a_checkpoint_restores_and_trains_on(tmp_path):
    def script(keywords):
        return built(
            rllib_ext.use_spaces(small(env=pairs.Shop), **keywords, encoder="set", encoder_kwargs=pairs.SIZES)
        )

    with script(pairs.KEYWORDS) as algorithm, pytest.raises(ValueError, match=":table"):
        algorithm.restore_from_path(str(FOLDER / "rllib"))
    with script(SUMMED) as algorithm:
        algorithm.restore_from_path(str(FOLDER / "rllib"))
        algorithm.save_to_path(str(tmp_path))
    for checkpoint in FOLDER / "rllib", tmp_path:
        np.testing.assert_array_equal(
            rllib_ext.load_policy(checkpoint).batch(pairs.starts()), EXPECTED["rllib"]
        )
    algorithm = Algorithm.from_checkpoint(str(upgraded(FOLDER / "rllib")))
    try:
        assert algorithm.train()["training_iteration"] == 2
    finally:
        algorithm.stop()


@pytest.mark.usefixtures("local_ray")
def test_a_checkpoint_that_hid_a_list_restores_and_trains_on(tmp_path):
    algorithm = Algorithm.from_checkpoint(str(upgraded(FOLDER / "lots")))
    try:
        policy = rllib_ext.load_policy(algorithm.save_to_path(str(tmp_path)))
        assert policy.batch(pairs.starts(pairs.Lots)) == EXPECTED_OF_LOTS
        assert algorithm.train()["training_iteration"] == 2
    finally:
        algorithm.stop()


def test_a_new_network_reads_the_list_that_holds_its_mask():
    envs = tianshou_ext.use_spaces(DummyVectorEnv([pairs.Lots]), **pairs.OF_LOTS)
    obs = pairs.starts(pairs.Lots)[0]
    dearer = obs | {"lots": [lot | {"price": 1.0} for lot in obs["lots"]]}
    first, second = tianshou_ext.make_algorithm(PPO, envs).critic(Batch(envs.bridge.observe([obs, dearer])))
    assert first != second


@pytest.mark.parametrize("how", ["load_state", "pickle"])
def test_an_algorithm_of_tianshous_trains_on(how):
    envs, others = (
        tianshou_ext.use_spaces(DummyVectorEnv([pairs.Shop] * 2), **one) for one in (SUMMED, pairs.KEYWORDS)
    )
    if how == "pickle":
        algorithm = torch_load(FOLDER / "algorithm.pt")
    else:
        algorithm, other = (
            tianshou_ext.make_algorithm(PPO, one, encoder_kwargs=pairs.SIZES) for one in (envs, others)
        )
        state = torch.load(FOLDER / "state.pt", weights_only=False)
        with pytest.raises(ValueError, match=":table"):
            load_state(other, state)
        load_state(algorithm, state)
    np.testing.assert_array_equal(
        tianshou_actions(algorithm.policy, envs.bridge, pairs.starts()), EXPECTED["tianshou"]
    )
    update(algorithm, envs)
