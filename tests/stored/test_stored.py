"""Files that each release wrote open whole. Never write a release's folder again: migrate instead."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import ray
import tianshou.data
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from rl_bridges import Codec, SpaceError
from rl_bridges.upgrade import load_state
from rllib_ext import get_codec, load_policy
from tests.spaces.oracle import assert_same
from tests.stored.contents import SIZES
from tests.stored.opening import RELEASES, load, torch_load, upgraded
from tianshou_ext import SpaceNet, VectorReplayBuffer

of_format_1 = pytest.mark.parametrize("folder", ["0.1.0"], indirect=True)


@pytest.fixture(params=RELEASES)
def folder(request):
    return Path(__file__).parent / request.param


def test_the_codec_keeps_its_layout_without_an_upgrade(folder):
    codec, expected = pickle.loads((folder / "codec.pkl").read_bytes()), load(folder / "expected.pkl")
    assert_same(codec.flatten_batch(expected["observations"]), expected["flat"])
    assert_same([codec.unflatten(row) for row in expected["flat"]], expected["observations"])


def test_a_codec_from_a_later_release_is_refused():
    with pytest.raises(SpaceError, match="newer rl-bridges"):
        Codec.__new__(Codec).__setstate__({"version": 10**6})


def test_weights_and_whole_nets_give_the_same_features(folder):
    codec, expected = load(folder / "codec.pkl"), load(folder / "expected.pkl")
    rebuilt = SpaceNet(codec, "attention", hidden_sizes=[4], **SIZES)
    load_state(rebuilt, torch.load(folder / "weights.pt"))
    for net in (rebuilt, torch_load(folder / "net.pt")):
        np.testing.assert_allclose(net(expected["flat"])[0].detach(), expected["features"], atol=1e-5)


def test_buffers_hold_every_transition_and_take_more(folder):
    codec, expected = load(folder / "codec.pkl"), load(folder / "expected.pkl")
    buffers = [load(folder / "buffer.pkl"), load(folder / "prioritized.pkl")]
    buffers += [
        cls.load_hdf5(str(folder / "buffer.h5"))
        for cls in (VectorReplayBuffer, tianshou.data.VectorReplayBuffer)
    ]
    for buffer in buffers:
        batch, _ = buffer.sample(0)
        assert (list(batch.act), list(batch.done)) == ([0, 1, 2, 3, 4], [0, 0, 1, 0, 0])
        np.testing.assert_equal(batch.obs.to_dict(), codec.pad_batch(expected["observations"]))
    for buffer in buffers[:-1]:
        assert not buffer.hasnull()
        batch.rew[0] = np.nan
        buffer.add(batch[:1], buffer_ids=[0])
        assert buffer.hasnull()


def test_the_checkpoint_serves_the_same_actions_and_trains_on(folder):
    expected, policy = load(folder / "expected.pkl"), load_policy(folder / "checkpoint")
    assert_same(get_codec(folder / "checkpoint").flatten_batch(expected["observations"]), expected["flat"])
    assert any(map(len, expected["actions"]))
    for observation, action in zip(expected["observations"], expected["actions"], strict=True):
        np.testing.assert_allclose(policy(observation), action, rtol=1e-5)
    ray.shutdown()
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    try:
        assert (
            Algorithm.from_checkpoint(str(upgraded(folder / "checkpoint"))).train()["training_iteration"] == 2
        )
    finally:
        ray.shutdown()
