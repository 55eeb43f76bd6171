import copy
import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from tianshou import data as stock
from tianshou.data import Batch

import tianshou_ext as ours
from tests.tianshou_ext.support import HashPolicy, assert_same, buffer_state

OPTIONS = {"VectorReplayBuffer": {}, "PrioritizedVectorReplayBuffer": {"alpha": 0.6, "beta": 0.4}}


def pair(name, size=12):
    return getattr(ours, name)(size, 3, **OPTIONS[name]), getattr(stock, name)(size, 3, **OPTIONS[name])


def transitions(random, count, poison=None):
    batch = Batch(
        obs=Batch(position=random.random((count, 2))),
        act=random.integers(2, size=count),
        rew=random.random(count),
        terminated=random.random(count) < 0.2,
        truncated=np.zeros(count, bool),
        obs_next=Batch(position=random.random((count, 2))),
        info=Batch(name=np.array(["a"] * count, object)),
        policy=Batch(state=torch.zeros(count, 2)),
    )
    if poison == "name":
        batch.info.name[-1] = None
    elif poison is not None:
        {"obs": batch.obs.position, "rew": batch.rew, "state": batch.policy.state}[poison][-1] = np.nan
    return batch


def has_null(buffer):
    """By Tianshou's own isnull, on arrays, because it cannot read tensors."""
    stored = buffer[buffer.sample_indices(0)].to_numpy()
    return bool(stored.hasnull())


@pytest.mark.parametrize("name", OPTIONS)
def test_hasnull_agrees_with_a_full_scan(name):
    random = np.random.default_rng(1)
    buffers = pair(name, size=48)
    verdicts = []
    for _ in range(200):
        draw = random.random()
        ids = random.permutation(3)[: random.integers(1, 4)]
        batch = transitions(
            random, len(ids), random.choice(["obs", "rew", "state", "name"]) if draw > 0.95 else None
        )
        for buffer in buffers:
            if draw < 0.06:
                buffer.reset()
            buffer.add(batch, ids)
            row = buffer.last_index[ids[:1]]
            if 0.06 < draw < 0.08:
                buffer.set_array_at_key(np.array([np.nan]), "rew", row)
            elif 0.08 < draw < 0.1:
                buffer.obs_next.position[row] = np.nan
            elif 0.1 < draw < 0.2:
                np.nan_to_num(buffer.rew, copy=False)
        if random.random() < 0.6:
            verdicts.append(buffers[0].hasnull())
            assert verdicts[-1] == has_null(buffers[1])
            assert_same(buffers[0].unfinished_index(), buffers[1].unfinished_index())
    assert 20 < sum(verdicts) < len(verdicts) - 20


def filled(name="VectorReplayBuffer"):
    buffer = pair(name)[0]
    for seed in range(2):
        buffer.add(transitions(np.random.default_rng(seed), 3))
    assert not buffer.hasnull()
    return buffer


def test_hasnull_sees_new_and_replaced_columns_and_priorities():
    buffer = filled()
    buffer.set_array_at_key(np.array([1.0]), "extra", np.array([0]))
    assert buffer.hasnull()

    buffer = filled()
    replacement = copy.deepcopy(buffer._meta)
    replacement.rew[4] = np.nan
    buffer.set_batch(replacement)
    assert buffer.hasnull()

    buffer = filled("PrioritizedVectorReplayBuffer")
    buffer.update_weight(np.array([1]), np.array([np.nan]))
    assert buffer.hasnull()
    assert not pair("VectorReplayBuffer")[0].hasnull()


def test_hasnull_sees_what_the_collector_writes():
    envs = ours.EnvPoolVectorEnv.make("CartPole-v1", 3, seed=0)
    policy = HashPolicy(envs.action_space[0])
    collector = ours.BatchedCollector(policy, envs, ours.VectorReplayBuffer(300, 3))
    collector.collect(n_step=6, reset_before_collect=True)
    assert not collector.buffer.hasnull()
    policy.register_forward_hook(lambda _, __, out: out.update(policy=Batch(note=np.full(3, np.nan))))
    collector.collect(n_step=3)
    assert collector.buffer.hasnull()


def test_hasnull_reads_only_new_rows():
    buffer = ours.VectorReplayBuffer(30_000, 3000)
    random = np.random.default_rng(0)
    for _ in range(10):
        buffer.add(transitions(random, 3000))
    assert not buffer.hasnull()
    buffer.add(transitions(random, 1), [0])
    # What every update reads must not count as written.
    buffer.sample(8)
    tracemalloc.start()
    assert not buffer.hasnull()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


@pytest.mark.parametrize("name", OPTIONS)
def test_files_are_tianshous_own(name, tmp_path):
    random = np.random.default_rng(0)
    buffers = pair(name)
    for poison in ("rew", None):
        batch = transitions(random, 3, poison)
        for buffer in buffers:
            buffer.add(batch)
    assert buffers[0].hasnull()
    paths = [str(tmp_path / "ours.h5"), str(tmp_path / "stock.h5")]
    for buffer, path in zip(buffers, paths, strict=True):
        buffer.save_hdf5(path)
    with h5py.File(paths[0]) as found, h5py.File(paths[1]) as expected:
        assert ({*found}, {*found.attrs}) == ({*expected}, {*expected.attrs})
    assert b"tianshou_ext" not in (tmp_path / "ours.h5").read_bytes()
    assert_same(buffer_state(type(buffers[1]).load_hdf5(paths[0])), buffer_state(buffers[1]))

    batch = transitions(random, 3)
    batch.terminated[:] = True
    buffers[1].add(batch)
    for loaded in (type(buffers[0]).load_hdf5(paths[1]), pickle.loads(pickle.dumps(buffers[0]))):
        assert type(loaded) is type(buffers[0])
        assert loaded.hasnull()
        loaded.add(batch)
        assert_same(buffer_state(loaded), buffer_state(buffers[1]))
        assert loaded.buffers[0].done[2]
