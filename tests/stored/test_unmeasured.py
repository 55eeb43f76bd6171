"""Statistics are stored in a row, so each part must count, or not count, as it did in 0.2."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.env import DummyVectorEnv

import rllib_ext
import tianshou_ext
from rl_bridges import ExportedPolicy
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.stored import scripts, unmeasured
from tests.stored.opening import upgraded
from tests.stored.test_scripts import assert_close

FOLDER = Path(__file__).parent / "0.2.0" / "unmeasured"
EXPECTED = pickle.loads((FOLDER / "expected.pkl").read_bytes())


def test_a_checkpoint_serves_the_same_inputs_logits_and_actions():
    assert_close(scripts.served(rllib_ext.load_policy(FOLDER / "rllib"), unmeasured.starts()), EXPECTED)


@pytest.mark.usefixtures("local_ray")
def test_a_checkpoint_exports_and_trains_on(tmp_path):
    rllib_ext.export_policy(FOLDER / "rllib", tmp_path)
    assert ExportedPolicy(tmp_path).batch(unmeasured.starts()) == EXPECTED["actions"]
    algorithm = Algorithm.from_checkpoint(str(upgraded(FOLDER / "rllib")))
    try:
        assert algorithm.train()["training_iteration"] == 2
    finally:
        algorithm.stop()


@pytest.mark.parametrize("layout", ["flat", "padded", "packed"])
def test_new_statistics_have_the_same_parts(layout):
    keywords = {key: value for key, value in unmeasured.KEYWORDS.items() if key != "encoder_kwargs"}
    envs = tianshou_ext.use_spaces(DummyVectorEnv([unmeasured.Market] * 8), layout=layout, **keywords)
    envs.seed(0)
    envs.reset()
    means = [moments.mean for moments in envs.bridge.normalizer.own]
    assert [mean.size for mean in means] == [0, 2, 1]
    np.testing.assert_allclose(np.concatenate(means), [150, 150, 15], rtol=0.2)
