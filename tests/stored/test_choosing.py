"""The checkpoints, algorithms and replay buffer of `make_choosing.py` open whole."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from tianshou.algorithm import PPO
from tianshou.utils.torch_utils import policy_within_training_step

from rl_bridges.upgrade import load_state
from rllib_ext import load_policy
from tests.export.actions import assert_same_actions
from tests.export.support import tianshou_actions
from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401
from tests.rllib_ext.spaces.support import built
from tests.stored import choosing
from tests.stored.opening import RELEASES, load, torch_load, upgraded, with_the_old_encoder
from tianshou_ext import BatchedCollector, VectorReplayBuffer


@pytest.fixture(params=RELEASES[1:])
def folder(request):
    return Path(__file__).parent / request.param / "choosing"


@pytest.fixture
def expected(folder):
    return load(folder.parent / "exports" / "expected.pkl")


def replayed(buffer, size=64):
    twin = copy.deepcopy(buffer)
    twin.rng = np.random.default_rng(0)
    return twin.train_batch(size, n_step=2, gamma=0.9, beta=0.5)


def distinct_rows(batch):
    """Without the weights, which depend on what else can be drawn."""
    columns = [batch[key] for key in sorted(batch) if key != "weights"]
    return set(map(tuple, np.column_stack(columns).tolist()))


def update(algorithm, envs):
    collector = BatchedCollector(algorithm, envs, VectorReplayBuffer(16, 2))
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=16, reset_before_collect=True)
        sizes = {"batch_size": 8, "repeat": 1} if isinstance(algorithm, PPO) else {"sample_size": 8}
        algorithm.update(buffer=collector.buffer, **sizes)


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("name", choosing.RLLIB)
@pytest.mark.parametrize("how", ["from_checkpoint", "the same script"])
def test_a_checkpoint_serves_restores_and_trains_on(name, how, folder, expected, tmp_path):
    if how == "from_checkpoint":
        algorithm = Algorithm.from_checkpoint(str(upgraded(folder / name)))
    else:
        algorithm = with_the_old_encoder(choosing.rllib_config(name), folder.parent.name).build_algo()
        algorithm.restore_from_path(str(folder / name))
    try:
        observations, infos, actions = expected[name]
        for checkpoint in (folder / name, algorithm.save_to_path(str(tmp_path))):
            assert_same_actions(load_policy(checkpoint).batch(observations, infos), actions)
        assert algorithm.train()["training_iteration"] == 2
    finally:
        algorithm.stop()


@pytest.mark.usefixtures("local_ray")
def test_a_replay_buffer_gives_the_same_rows_and_takes_more(folder):
    state, rows = load(folder / "replay.pkl")
    with built(choosing.rllib_config("dqn")) as algorithm:
        (buffer := algorithm.local_replay_buffer).set_state(state)
        np.testing.assert_equal(buffer.get_state()["priorities"], state["priorities"])
        # Release 0.2 never drew an episode's last steps.
        assert distinct_rows(replayed(buffer, 4096)) >= distinct_rows(rows)
        before = buffer.get_num_timesteps()
        algorithm.train()
        assert buffer.get_num_timesteps() > before > 0


@pytest.mark.parametrize("cls", choosing.TIANSHOU)
def test_an_algorithm_and_its_state_act_alike_and_train_on(cls, folder, expected):
    name = f"tianshou_{cls.__name__.lower()}"
    pickled, state, bridge = torch_load(folder / f"{name}.pt")
    envs, (observations, infos, actions) = choosing.tianshou_envs(cls, like=bridge), expected[name]
    rebuilt = choosing.tianshou_algorithm(cls, envs)
    load_state(rebuilt, state)
    for algorithm in (pickled, rebuilt):
        assert_same_actions(tianshou_actions(algorithm.policy, bridge, observations, infos), actions)
        before = copy.deepcopy(list(algorithm.policy.parameters()))
        update(algorithm, envs)
        assert not all(map(torch.equal, before, algorithm.policy.parameters()))
