"""The checkpoints, statistics and pools of `make_runs.py` open whole."""

import pickle

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.env import DummyVectorEnv

from rl_bridges import SpaceError
from rllib_ext import get_codec, load_policy, use_spaces
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built
from tests.rllib_ext.test_life_cycle import record_inputs
from tests.stored.contents import flat_yard, padded_yard
from tests.stored.opening import OLD_RELEASES, load, upgraded, with_the_old_encoder
from tests.stored.runs import RUNS
from tests.stored.test_stored import folder  # noqa: F401
from tests.tianshou_ext.support import assert_episodes_are_chained
from tianshou_ext import EnvPoolVectorEnv, SpaceNet, VectorEnvNormObs


@pytest.fixture
def runs(folder):  # noqa: F811
    return folder / "runs"


@pytest.fixture
def expected(runs):
    return load(runs / "expected.pkl")


def outputs_of(module, inputs):
    outputs = module.forward_inference({"obs": torch.as_tensor(inputs)})
    return outputs.get("action_dist_inputs", outputs.get("actions")).detach().numpy()


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_serves_raw_observations(name, runs, expected):
    policy, stored = load_policy(runs / name), expected[name]
    inputs = record_inputs(policy.module)
    actions = policy.batch(stored["observations"])
    np.testing.assert_allclose(inputs[0][1], stored["inputs"], atol=1e-6)
    if name == "pool_choices":
        assert np.array(actions).dtype == np.int32
        if runs.parent.name in OLD_RELEASES:
            best = stored["outputs"].reshape(4, 2, 10).argmax(-1)
        else:  # its joint mask is followed
            best = np.transpose(np.divmod(stored["outputs"].argmax(-1), 10))
    else:
        best = stored["outputs"] if name == "dqn" else stored["outputs"].argmax(-1)
    np.testing.assert_array_equal(actions, best)


def test_frames_that_were_converted_by_hand_are_served_as_they_were(runs, expected):
    stored = expected["pool_frames"]
    assert load_policy(runs / "pool_frames").batch(stored["inputs"]) == list(stored["outputs"].argmax(-1))
    assert get_codec(runs / "pool_frames").space.shape == stored["inputs"].shape[1:]


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("how", ["from_checkpoint", "the same script"])
def test_a_checkpoint_restores_and_trains_on(name, how, runs, expected, tmp_path):
    if how == "from_checkpoint":
        algorithm = Algorithm.from_checkpoint(str(upgraded(runs / name)))
    else:
        release = runs.parent.name
        config = with_the_old_encoder(RUNS[name]().env_runners(num_env_runners=0), release)
        if name == "pool_choices" and release in OLD_RELEASES:
            use_spaces(config, action_mask=False)  # the changelog's step for weights that knew no mask
        algorithm = config.build_algo()
        algorithm.restore_from_path(str(runs / name))
    try:
        stored = expected[name]
        np.testing.assert_allclose(
            outputs_of(algorithm.get_module(), stored["inputs"]), stored["outputs"], atol=1e-6
        )
        algorithm.save_to_path(str(tmp_path))
        assert algorithm.train()["training_iteration"] == 2
        if name == "flat":  # it has the evaluation of this release
            assert algorithm.eval_env_runner._env_to_module.connectors[0].frozen
    finally:
        algorithm.stop()
    policy = load_policy(tmp_path)
    inputs = record_inputs(policy.module)
    policy.batch(stored["observations"])
    np.testing.assert_allclose(inputs[0][1], stored["inputs"], atol=1e-6)


@pytest.mark.usefixtures("local_ray")
def test_a_pickled_config_trains(runs):
    with built(load(runs / "config.pkl").env_runners(num_env_runners=0)) as algorithm:
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 48


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("array", lambda: EnvPoolVectorEnv.make("Pendulum-v1", 2, seed=0)),
        ("goals", lambda: EnvPoolVectorEnv.make("FetchReach-v4", 2, seed=0)),
        ("flat", lambda: DummyVectorEnv([flat_yard] * 2)),
        ("padded", lambda: DummyVectorEnv([padded_yard] * 2)),
    ],
)
def test_statistics_give_the_inputs_that_their_weights_know(name, make, runs, expected):
    envs = VectorEnvNormObs(make(), update_obs_rms=False)
    envs.set_obs_rms(load(runs / "statistics.pkl")[name])
    obs = envs.reset(seed=20)[0]
    np.testing.assert_equal(list(obs), list(expected[f"statistics of {name}"]))
    if (name, runs.parent.name) == ("flat", "0.1.0"):
        with pytest.raises(SpaceError, match="mask of zeros and ones"):
            SpaceNet(flat_yard().codec)(obs)


def test_pools_start_from_their_seeds(runs, expected):
    for name, pool in load(runs / "pools.pkl").items():
        np.testing.assert_equal(list(pool.reset()[0]), list(expected["pools"][name]))


def test_a_collector_collects_on(runs):
    collector = load(runs / "collector.pkl")
    assert collector.collect(n_step=10).n_collected_steps == 10
    assert len(collector.buffer) == 20
    assert_episodes_are_chained(pickle.loads(pickle.dumps(collector.buffer)))
