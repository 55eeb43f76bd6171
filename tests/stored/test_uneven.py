"""A head that 0.2 filled up to the widest component acts as it did, and keeps its optimiser's state."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges.upgrade import load_state
from tests.export.support import tianshou_actions
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.stored import uneven
from tests.stored.opening import torch_load, upgraded
from tests.stored.test_choosing import update

FOLDER = Path(__file__).parent / "0.2.0" / "uneven"
EXPECTED = pickle.loads((FOLDER / "expected.pkl").read_bytes())
REAL_ROWS = [
    200 * component + choice for component, width in enumerate(uneven.WIDTHS) for choice in range(width)
]


def assert_as_stored(name, actions, optimiser):
    np.testing.assert_array_equal(actions, EXPECTED[name][0])
    moments = [
        optimiser.state[one]["exp_avg"] for one in optimiser.param_groups[0]["params"] if len(one) == 207
    ]
    for found, stored in zip(moments, EXPECTED[name][1], strict=True):
        np.testing.assert_array_equal(found, stored[REAL_ROWS])
    assert len(moments) == 2


@pytest.mark.usefixtures("local_ray")
def test_a_checkpoint_restores_and_trains_on():
    algorithm = Algorithm.from_checkpoint(str(upgraded(FOLDER / "rllib")))
    try:
        (optimiser,) = algorithm.learner_group._learner._named_optimizers.values()
        assert_as_stored("rllib", rllib_ext.load_policy(FOLDER / "rllib").batch(uneven.starts()), optimiser)
        assert algorithm.train()["training_iteration"] == 2
    finally:
        algorithm.stop()


@pytest.mark.parametrize("how", ["load_state", "pickle"])
def test_an_algorithm_of_tianshous_trains_on(how):
    envs = tianshou_ext.use_spaces(DummyVectorEnv([uneven.Dials] * 2))
    if how == "pickle":
        algorithm = torch_load(FOLDER / "algorithm.pt")
    else:
        algorithm = tianshou_ext.make_algorithm(PPO, envs, encoder=None, encoder_kwargs={"hidden_sizes": [4]})
        state = torch.load(FOLDER / "state.pt", weights_only=False)
        with pytest.raises(RuntimeError, match="load_state"):
            algorithm.load_state_dict(dict(state))
        load_state(algorithm, state)
    assert_as_stored(
        "tianshou", tianshou_actions(algorithm.policy, envs.bridge, uneven.starts()), algorithm.optim._optim
    )
    update(algorithm, envs)
