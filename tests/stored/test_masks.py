"""What 0.2 trained without a mask, or with one that is ambiguous today, acts and trains on as it did."""

from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.algorithm import PPO
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges.upgrade import load_state
from tests.export.actions import assert_same_actions
from tests.export.support import tianshou_actions
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.stored import choosing, masks
from tests.stored.opening import load, torch_load, upgraded, with_the_old_encoder
from tests.stored.test_choosing import update

FOLDER = Path(__file__).parent / "0.2.0" / "masks"
UPGRADE_STEPS = {"ignored": False, "joint": "obs.action_mask:joint"}


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("name", masks.RUNS)
@pytest.mark.parametrize("how", ["from_checkpoint", "the script and its upgrade step"])
def test_a_checkpoint_keeps_its_reading(name, how, tmp_path):
    if how == "from_checkpoint":
        algorithm = Algorithm.from_checkpoint(str(upgraded(FOLDER / name)))
    else:
        config = with_the_old_encoder(masks.rllib_config(name), action_mask=UPGRADE_STEPS[name])
        algorithm = config.build_algo()
        algorithm.restore_from_path(str(FOLDER / name))
    try:
        for checkpoint in (FOLDER / name, algorithm.save_to_path(str(tmp_path))):
            actions = rllib_ext.load_policy(checkpoint).batch(*masks.starts(name))
            assert_same_actions(actions, load(FOLDER / "expected.pkl")[name])
        assert algorithm.train()["training_iteration"] == 2
    finally:
        algorithm.stop()


def test_a_bridge_keeps_its_reading():
    state, bridge = torch_load(FOLDER / "tianshou.pt")
    envs = tianshou_ext.use_spaces(DummyVectorEnv([masks.Grid] * 2), like=bridge)
    algorithm = choosing.tianshou_algorithm(PPO, envs)
    load_state(algorithm, state)
    actions = tianshou_actions(algorithm.policy, bridge, *masks.starts("joint"))
    assert_same_actions(actions, load(FOLDER / "expected.pkl")["tianshou"])
    update(algorithm, envs)
